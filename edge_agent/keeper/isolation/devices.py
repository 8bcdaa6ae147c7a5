"""Denies access to device nodes on cgroup v2, which needs a BPF program for that instead of a file."""

import contextlib
import ctypes
import errno
import os
import struct
from collections.abc import Sequence

_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_ALLOW_MULTI = 2  # the programs of ancestor and child cgroups also apply
_CHARACTER_DEVICE = 2
_LOAD_WORD, _AND, _SET, _SKIP_IF_EQUAL, _SKIP_UNLESS_EQUAL, _EXIT = 0x61, 0x57, 0xB7, 0x15, 0x55, 0x95
_LIBC = ctypes.CDLL(None, use_errno=True)


def deny(cgroup: str, major: int, minors: Sequence[int]) -> None:
    """Denies these character devices to the cgroup's processes, for as long as the cgroup exists."""
    code = _program(major, minors)
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"")
    addresses = ctypes.addressof(text), ctypes.addressof(licence)
    program = _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses))
    with contextlib.ExitStack() as files:
        files.callback(os.close, program)
        files.callback(os.close, target := os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY))
        _bpf(_PROG_ATTACH, struct.pack("IIII", target, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))


def _program(major: int, minors: Sequence[int]) -> bytes:
    """BPF code. On entry, register 1 points at three words: access and device type, major, and minor."""
    count = len(minors)
    steps = [  # operation, register, source register, offset, constant
        (_LOAD_WORD, 2, 1, 0, 0),
        (_AND, 2, 0, 0, 0xFFFF),
        (_LOAD_WORD, 3, 1, 4, 0),
        (_LOAD_WORD, 4, 1, 8, 0),
        (_SKIP_UNLESS_EQUAL, 2, 0, count + 1, _CHARACTER_DEVICE),
        (_SKIP_UNLESS_EQUAL, 3, 0, count, major),
        *((_SKIP_IF_EQUAL, 4, 0, count - place + 1, minor) for place, minor in enumerate(minors)),
        (_SET, 0, 0, 0, 1),  # allowed
        (_EXIT, 0, 0, 0, 0),
        (_SET, 0, 0, 0, 0),  # denied
        (_EXIT, 0, 0, 0, 0),
    ]
    return b"".join(struct.pack("<BBhi", op, to | source << 4, *rest) for op, to, source, *rest in steps)


def _bpf(command: int, attributes: bytes) -> int:
    if (number := _SYSCALLS.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"BPF is not supported on {os.uname().machine}")
    buffer = ctypes.create_string_buffer(attributes, 128)
    result: int = _LIBC.syscall(ctypes.c_long(number), ctypes.c_long(command), buffer, ctypes.c_long(128))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"BPF: {os.strerror(ctypes.get_errno())}")
    return result
