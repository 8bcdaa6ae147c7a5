"""The fork server: it forks one parent for each message from its keeper, and ends when that keeper does.

A message is a mark, with the open files that `watch` takes.
"""

import _signal  # type: ignore[import-not-found]  # `signal` without its enums
import _socket
import ctypes
import gc
import os
import struct
import sys
import time

from edge_agent.keeper.parent import notes
from edge_agent.keeper.parent.watch import watch

REQUESTS_FD, BELL_FD = 0, 1
_MAX_FILES = 5
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def serve() -> None:
    os.setsid()
    _shut_out_signals()
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_NAME, b"gpufleet-parent")
    become_subreaper = [ctypes.c_ulong(number) for number in (_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)]
    requests = _socket.socket(fileno=REQUESTS_FD)
    gc.disable()  # a collection would write to every page that the parents share
    while True:
        mark, files, _, _ = requests.recvmsg(
            notes.MARK_BYTES, _socket.CMSG_SPACE(4 * _MAX_FILES), _socket.MSG_CMSG_CLOEXEC
        )
        if not mark:
            return
        fds = [fd for (fd,) in struct.iter_unpack("i", files[0][2])]
        is_parent = False
        try:
            if is_parent := os.fork() == 0:
                prctl(*become_subreaper)
                # Or the keeper would not notice that the server has died.
                os.dup2(os.open(os.devnull, os.O_RDONLY), REQUESTS_FD)
                watch(lambda: notes.ring(BELL_FD, mark), *fds)  # noqa: B023
        except OSError as error:  # there is no room for another process or file
            notes.write(fds[0], "failed", 0, f"cannot start it: {error}")
            notes.write(fds[0], "finished", time.time(), 0)
            notes.ring(BELL_FD, mark)
        except Exception:
            sys.excepthook(*sys.exc_info())
        if is_parent:
            os._exit(0)
        for fd in fds:
            os.close(fd)


def _shut_out_signals() -> None:
    """Only SIGKILL ends a parent. Its task inherits no ignored signal, and unblocks them all."""
    every = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}
    _signal.pthread_sigmask(_signal.SIG_SETMASK, every - {_signal.SIGCHLD})
    for number in every:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # so the kernel reaps the parents
