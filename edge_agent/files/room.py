"""Whether a disk has the room that new work needs."""

import os
from pathlib import Path


def shortfall_bytes(path: Path, min_free_bytes: int) -> int:
    """How far its free room is below the minimum, which is at most a quarter of a small disk."""
    disk = os.statvfs(path)
    wanted = min(min_free_bytes, disk.f_blocks * disk.f_frsize // 4)
    return max(wanted - disk.f_bavail * disk.f_frsize, 0)


def problem(path: Path) -> str:
    return f"the disk of {path} is nearly full; free some room, as with `gpufleet clean JOB`"
