"""Pidfds: descriptors that refer to one process, and never to a later one that reuses its pid.

Some builds of Python, such as conda-forge's, lack `os.pidfd_open` and `signal.pidfd_send_signal`. So this
makes the two system calls directly. Their numbers are the same on x86, Arm, POWER and RISC-V.
"""

import ctypes
import os

_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_LIBC = ctypes.CDLL(None, use_errno=True)


def open_for(pid: int) -> int:
    """The descriptor becomes readable when the process ends. Raises ProcessLookupError if it is gone."""
    return _system_call(_PIDFD_OPEN, pid, 0)


def send_signal(pidfd: int, number: int) -> None:
    """Raises ProcessLookupError or PermissionError."""
    _system_call(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def _system_call(*arguments: int) -> int:
    result: int = _LIBC.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
