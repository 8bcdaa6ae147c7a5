"""Slurm through `srun`: a munged, a slurmctld and a slurmd of its own, with no cgroups and no accounting."""

import contextlib
import os
import socket
import subprocess
import time

from benchmarks.common import scratch
from benchmarks.peers.hosting import ON_LOOPBACK, daemon, need_packages
from tests.support.waiting import until

HOST = socket.gethostname().partition(".")[0]
_SETTINGS = """
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
{machines}
PartitionName=main Nodes=ALL Default=YES
"""


def install():
    need_packages("slurmctld", "slurmctld", "slurmd", "slurm-client", "munge")


def version():
    return subprocess.check_output(["slurmd", "-V"], text=True).split()[-1]


@contextlib.contextmanager
def running(slots):
    machine = f"NodeName={HOST} NodeAddr=127.0.0.1 CPUs={slots} RealMemory=8000"
    with scratch() as folder, cluster(folder, [HOST], machine) as slurm:
        yield slurm


@contextlib.contextmanager
def cluster(folder, names, machines):
    """A slurmd for each of `names`. `machines` are the lines of slurm.conf that describe them."""
    with contextlib.ExitStack() as stack:
        (folder / "slurm.conf").write_text(_SETTINGS.format(host=HOST, folder=folder, machines=machines))
        (folder / "state").mkdir()
        slurm = Slurm(os.environ | {"SLURM_CONF": str(folder / "slurm.conf")})
        subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
        munged = ["munged", "--foreground", "--origin=127.0.0.1", f"--socket={folder}/munge.sock"]
        munged += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(daemon(munged, folder / "munged.log"))
        until((folder / "munge.sock").exists, what="munged to start")
        for command in (["slurmctld", "-D"], *(["slurmd", "-D", f"-N{name}"] for name in names)):
            stack.enter_context(daemon(command, folder / f"{''.join(command)}.log", env=slurm.environment))
        until(slurm.is_idle, what="Slurm to start")
        yield slurm


class Slurm:
    def __init__(self, environment):
        self.environment = environment

    def is_idle(self):
        states = subprocess.run(["sinfo", "-h", "-o", "%T"], env=self.environment, capture_output=True)
        return states.stdout.split() == [b"idle"]

    def submit(self, command):
        began_ns = time.time_ns()
        srun = ["srun", "--ntasks=1", "--export=PATH", *command]
        subprocess.run(srun, env=self.environment | ON_LOOPBACK, stdin=subprocess.DEVNULL, check=True)
        return began_ns

    def settle(self):
        until(self.is_idle)

    def check(self):
        """`submit` has seen each task succeed."""
