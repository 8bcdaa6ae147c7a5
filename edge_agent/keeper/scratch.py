"""The folder that a task works in if it names none."""

import os
import stat

from edge_agent.disk import remove_tree
from edge_agent.keeper.protocol import Task

_MODE = 0o700


def parent() -> str:
    return os.path.abspath(os.environ.get("TMPDIR") or "/tmp")


def path_for(task: Task) -> str:
    """The mark is random, so nobody can be there first, and `find` brings it, so no record is needed."""
    return os.path.join(parent(), f"gpufleet-{task.key}-scratch-{task.mark:x}")


def make(path: str) -> None:
    os.mkdir(path, _MODE)


def is_as_new(path: str) -> bool:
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


def remove(path: str | None) -> None:
    if path is None:
        return
    try:
        os.rmdir(path)
    except FileNotFoundError:
        pass
    except OSError:  # it may hold a million files, and other tasks are waiting
        remove_tree(path, wait=False)
