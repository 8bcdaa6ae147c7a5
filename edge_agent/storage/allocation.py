"""Reserves disk blocks past the end of a file, and frees those at its start."""

import ctypes

_KEEP_SIZE = 1
_PUNCH_HOLE = 2
_LIBC = ctypes.CDLL(None)
_fallocate = getattr(_LIBC, "fallocate64", None) or _LIBC.fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def reserve(fd: int, offset: int, size_bytes: int) -> bool:
    """Whether writes to that range will now succeed on a full disk. The file's size stays."""
    return not _fallocate(fd, _KEEP_SIZE, offset, size_bytes)


def punch_hole(fd: int, end: int) -> bool:
    """Whether the file's bytes before `end` were freed. The others keep their offsets."""
    return not _fallocate(fd, _KEEP_SIZE | _PUNCH_HOLE, 0, end)
