"""The folder that a task works in if it names none."""

import contextlib
import os
import stat
import time
from collections import deque

from edge_agent.disk import remove_tree
from edge_agent.keeper.protocol import Task
from edge_agent.keeper.spares import KEPT_S, MAX_SPARES

_MODE = 0o700


def path_for(task: Task) -> str:
    """The mark is random, so nobody can be there first, and `find` brings it, so no record is needed."""
    parent = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(parent, f"gpufleet-{task.key}-scratch-{task.mark:x}")


class Folders:
    """Removing one waits for the disk, so one that was left empty is kept a moment for the next task."""

    def __init__(self) -> None:
        self._spares: deque[tuple[str, float]] = deque()

    def __len__(self) -> int:
        return len(self._spares)

    def make(self, path: str) -> None:
        if self._spares:
            with contextlib.suppress(OSError):
                os.rename(self._spares.pop()[0], path)
                return
        os.mkdir(path, _MODE)

    def remove(self, path: str | None) -> None:
        if path is not None and len(self._spares) < MAX_SPARES and _is_as_new(path):
            self._spares.append((path, time.monotonic() + KEPT_S))
        elif path is not None:
            _remove(path)

    def expire(self, now: float) -> None:
        while self._spares and self._spares[0][1] <= now:
            _remove(self._spares.popleft()[0])


def _is_as_new(path: str) -> bool:
    """One that was handed to another account is not: that account could swap it for a link."""
    try:
        found = os.lstat(path)
        is_ours = (found.st_uid, found.st_mode) == (os.geteuid(), stat.S_IFDIR | _MODE)
        if not is_ours or os.listxattr(path):
            return False
        with os.scandir(path) as entries:
            return next(entries, None) is None
    except OSError:
        return False


def _remove(path: str) -> None:
    try:
        os.rmdir(path)
    except FileNotFoundError:
        pass
    except OSError:  # it may hold a million files, and other tasks are waiting
        remove_tree(path, wait=False)
