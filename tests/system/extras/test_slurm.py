"""The real Slurm leaves the files that tests/system/slurm expects of gpufleet. Use `./run test-slurm`."""

import contextlib
import os
import socket
import subprocess

import pytest

from benchmarks.common import scratch
from benchmarks.peers.hosting import daemon
from benchmarks.peers.slurm import Slurm
from tests.support.slurm import KNOWN, files_of
from tests.support.waiting import until

_SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=64000 Gres=gpu:4
NodeName=gpu1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001
NodeName=gpu2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002
PartitionName=main Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    """Two machines with four stand-ins for GPUs each. `daemon` runs only where there is no network."""
    with scratch() as folder, contextlib.ExitStack() as stack:
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_SETTINGS.format(host=host, folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        for index in range(4):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        slurm = Slurm(os.environ | {"SLURM_CONF": str(folder / "slurm.conf")})
        subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
        munged = ["munged", "--foreground", "--origin=127.0.0.1", f"--socket={folder}/munge.sock"]
        munged += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(daemon(munged, folder / "munged.log"))
        until((folder / "munge.sock").exists, what="munged to start")
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-Ngpu1"], ["slurmd", "-D", "-Ngpu2"]):
            stack.enter_context(daemon(command, folder / f"{''.join(command)}.log", env=slurm.environment))
        until(slurm.is_idle, what="Slurm to start")
        yield slurm


@pytest.mark.parametrize("name", KNOWN)
def test_slurm_leaves_the_known_files(slurm, tmp_path, name):
    def call(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=slurm.environment, text=True).strip()

    script, files = KNOWN[name]
    (tmp_path / "job.sbatch").write_text(script)
    job = call("sbatch", "--parsable", "job.sbatch")
    until(lambda: not call("squeue", "--noheader"), what="the job to end")
    assert files_of(job, tmp_path) == files
