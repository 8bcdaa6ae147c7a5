"""Where the peers are kept, and the namespaces in which they run."""

import contextlib
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from gpufleet.local.binaries import cache_dir
from gpufleet.local.processes import log_tail

CACHE = cache_dir().with_name("peers")
_LOOPBACK_BIND = CACHE / "loopback_bind.so"
# For programs that have no option to say where they listen.
ON_LOOPBACK = {"LD_PRELOAD": str(_LOOPBACK_BIND)}


def set_up(*command):
    print("Setting up the peers:", *command, file=sys.stderr)
    subprocess.run(command, check=True, stdout=sys.stderr)


def need_packages(program, *packages):
    if not shutil.which(program):
        set_up("apt-get", "update", "-qq")
        set_up("apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages)


def run_apart(command):
    """Runs it where there is only loopback, and where whatever it starts ends with it. Gives its status."""
    need_packages("ip", "iproute2")
    if not _LOOPBACK_BIND.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        set_up(
            "cc", "-O2", "-shared", "-fPIC", "-o", _LOOPBACK_BIND, Path(__file__).with_name("loopback_bind.c")
        )
    namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The shell stays, to collect orphans. getaddrinfo(AI_ADDRCONFIG) wants an address besides 127.0.0.1.
    init = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && "$@"; exit $?'
    with subprocess.Popen([*namespaces, "bash", "-c", init, "init", *command]) as process:
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command gets Ctrl-C too, and tidies up
        try:
            return process.wait()
        finally:
            signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def daemon(command, log, **options):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("a peer runs only where there is no network but loopback; use `./run bench`")
    with log.open("ab") as output:
        process = psutil.Popen(
            command, cwd=log.parent, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    try:
        yield process
    except Exception as error:
        error.add_note(f"The end of {log}:\n{log_tail(log, 5)}")
        raise
    finally:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
