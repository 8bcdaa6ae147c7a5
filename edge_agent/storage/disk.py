"""Small file operations: cheap reads, removing a tree, and measuring free space."""

import contextlib
import os
from pathlib import Path


def read_small(path: str) -> bytes:
    """Makes half as many system calls as `open`, which matters for the many reads of /proc and cgroups."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 2**14), b""))
    finally:
        os.close(fd)


def remove_tree(path: str | Path, *, wait: bool = True) -> None:
    """Removes as much as possible of a task's folder. With `wait=False`, the caller must reap the child.

    It runs `rm`, because shutil.rmtree needs a stack frame and an open file for each level of nesting.
    """
    argv = ["/bin/rm", "-rf", "--one-file-system", "--", os.fspath(path)]
    quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    with contextlib.suppress(OSError):
        pid = os.posix_spawn(argv[0], argv, {}, file_actions=quiet)
        if wait:
            os.waitpid(pid, 0)


def shortfall_bytes(path: Path, min_free_bytes: int) -> int:
    """How far the disk's free space is below the minimum. The minimum is capped at a quarter of the disk."""
    disk = os.statvfs(path)
    wanted = min(min_free_bytes, disk.f_blocks * disk.f_frsize // 4)
    return max(wanted - disk.f_bavail * disk.f_frsize, 0)
