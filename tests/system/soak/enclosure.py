"""Runs the soak with a network, mounts and process ids of its own.

Nothing in there has a name or a route outside, and the kernel removes it all when the first process ends.
"""

import ctypes
import os
import signal
import subprocess
import sys
import traceback

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CLONE_NEWNS, _CLONE_NEWPID, _CLONE_NEWNET = 0x20000, 0x20000000, 0x40000000
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


def run_enclosed(work):
    """Gives the exit code that `work` returns. This process can start no other afterwards."""
    _unshare(_CLONE_NEWPID)
    return _in_child(lambda: _be_init(work))


def _be_init(work):
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _unshare(_CLONE_NEWNS | _CLONE_NEWNET)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "proc", "proc", "/proc"], check=True)
    os.setsid()  # so that Ctrl-C reaches only the soak itself, passed on by its parents
    return _in_child(work)


def _in_child(work):
    """Passes stop signals on, and collects orphans while it waits."""
    if (child := os.fork()) == 0:
        code = 2
        try:
            code = work()
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(code)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
    while (ended := os.wait())[0] != child:
        pass
    return abs(os.waitstatus_to_exitcode(ended[1]))


def _unshare(flags):
    if _libc.unshare(flags):
        raise OSError(ctypes.get_errno(), f"cannot make namespaces: {os.strerror(ctypes.get_errno())}")
