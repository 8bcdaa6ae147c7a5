"""Gives an attempt its cgroup and scratch folder: those of a like attempt that has just ended, or new ones.

To remove a folder waits for the disk. A cgroup on v1 is a directory for each controller, and to make and
remove those costs more than the process does. Cgroup v2 could neither rename one nor reset its counters.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from edge_agent.keeper import cgroups, isolation, scratch
from edge_agent.keeper.cgroups import UNIFIED, Group
from edge_agent.keeper.protocol import Task

KEPT_S = 0.5
MAX_SPARES = 64
MAX_RESIDUE_BYTES = 2**20  # what the last attempt may have left charged to it, such as cached files


class _Spare(NamedTuple):
    left_by: Task
    likeness: tuple[object, ...]
    group: Group  # empty if only the folder was kept
    folder: str | None
    until: float


class Spares:
    """Calls `released` with the attempt that left a spare, once that is passed on or removed."""

    def __init__(self, released: Callable[[Task], None]) -> None:
        self.held: dict[int, _Spare] = {}  # by that attempt's mark
        self._released = released

    def keep(self, task: Task, cores: set[int]) -> bool:
        """Whether it took the cgroup and the folder off the caller, who knows that no process is left."""
        if len(self.held) >= MAX_SPARES:
            return False
        group = task.cgroup if _is_as_new(task, cores) else {}
        folder = task.scratch if task.scratch and scratch.is_as_new(task.scratch) else None
        if not group and not (folder and cgroups.remove(task.cgroup)):
            return False
        if not folder:
            scratch.remove(task.scratch)
        self.held[task.mark] = _Spare(task, _likeness(task, cores), group, folder, time.monotonic() + KEPT_S)
        return True

    def provide(self, task: Task, cores: set[int]) -> None:
        """Raises OSError."""
        has_group = has_folder = False
        likeness = _likeness(task, cores)
        if spare := next((each for each in self.held.values() if each.likeness == likeness), None):
            has_group = _pass_group(spare.group, task.cgroup)
            has_folder = _pass_folder(spare.folder, task.scratch)
            self._release(spare)
        if task.limits and not has_group:
            isolation.build(task.cgroup, task.limits, cores)
        if task.scratch and not has_folder:
            scratch.make(task.scratch)

    def expire(self, now: float) -> None:
        for spare in [each for each in self.held.values() if each.until <= now]:
            cgroups.remove(spare.group)
            scratch.remove(spare.folder)
            self._release(spare)

    def _release(self, spare: _Spare) -> None:
        del self.held[spare.left_by.mark]
        self._released(spare.left_by)


def _likeness(task: Task, cores: set[int]) -> tuple[object, ...]:
    """Not every trace can be seen, such as a server that holds the folder open. So none changes hands."""
    assert task.launch is not None
    whose = task.launch["owner"], task.launch["account"]
    return whose, task.limits, cores, task.cgroup.keys(), task.scratch is None


def _is_as_new(task: Task, cores: set[int]) -> bool:
    """The count of kills cannot be reset, a container leaves cgroups below, and root can change limits."""
    group, limits = task.cgroup, task.limits
    if UNIFIED in group or "memory" not in group or limits is None:
        return False
    with contextlib.suppress(OSError, ValueError):
        return (
            all(os.stat(directory).st_nlink == 2 for directory in group.values())
            and not cgroups.read(f"{group['memory']}/cgroup.procs")
            and int(cgroups.read(f"{group['memory']}/memory.usage_in_bytes")) <= MAX_RESIDUE_BYTES
            and {"oom_kill_disable 0", "oom_kill 0"}.issubset(
                cgroups.read(f"{group['memory']}/memory.oom_control").splitlines()
            )
            and cgroups.has_limits(group, limits["memory"], limits["cpus"], cores)
        )
    return False


def _pass_group(old: Group, new: Group) -> bool:
    if not old:
        return False
    try:
        cgroups.reset(old)
        cgroups.rename(old, new)
    except OSError:
        cgroups.remove(old)
        cgroups.remove(new)
        return False
    return True


def _pass_folder(old: str | None, new: str | None) -> bool:
    if old and new:
        with contextlib.suppress(OSError):
            os.rename(old, new)
            return True
    scratch.remove(old)
    return False
