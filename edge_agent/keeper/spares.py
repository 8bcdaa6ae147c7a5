"""Hands an ended attempt's cgroup to the next one with the same limits, on cgroup v1.

There a cgroup is a directory for each controller, and to make and remove those costs more than the process
does. Cgroup v2 has one directory, and could neither rename it nor reset its counters.
"""

import contextlib
import os
import time
from collections import deque
from typing import NamedTuple

from edge_agent.keeper import cgroups
from edge_agent.keeper.cgroups import UNIFIED, Group
from edge_agent.keeper.protocol import Limits, Task

KEPT_S = 0.5
MAX_SPARES = 64
MAX_RESIDUE_BYTES = 2**20  # what the last attempt may have left charged to it, such as cached files


class _Spare(NamedTuple):
    group: Group
    limits: Limits | None
    cores: set[int]
    until: float


class Spares:
    def __init__(self) -> None:
        self._spares: deque[_Spare] = deque()

    def __len__(self) -> int:
        return len(self._spares)

    def keep(self, task: Task, cores: set[int]) -> bool:
        """Whether it took the cgroup. The caller knows that no process is left in it."""
        if len(self._spares) < MAX_SPARES and _is_as_new(task.cgroup):
            self._spares.append(_Spare(task.cgroup, task.limits, cores, time.monotonic() + KEPT_S))
            return True
        return False

    def give(self, task: Task, cores: set[int]) -> bool:
        """Whether the task's cgroup now exists, with its limits."""
        for spare in self._spares:
            if (spare.limits, spare.cores, spare.group.keys()) == (task.limits, cores, task.cgroup.keys()):
                self._spares.remove(spare)
                try:
                    cgroups.reset(spare.group)
                    cgroups.rename(spare.group, task.cgroup)
                except OSError:
                    cgroups.remove(spare.group)
                    cgroups.remove(task.cgroup)
                    return False
                return True
        return False

    def expire(self, now: float) -> None:
        while self._spares and self._spares[0].until <= now:
            cgroups.remove(self._spares.popleft().group)


def _is_as_new(group: Group) -> bool:
    """The count of kills cannot be reset, and a container leaves cgroups of its own below."""
    if UNIFIED in group or "memory" not in group:
        return False
    with contextlib.suppress(OSError, ValueError):
        return (
            all(os.stat(directory).st_nlink == 2 for directory in group.values())
            and not cgroups.read(f"{group['memory']}/cgroup.procs")
            and int(cgroups.read(f"{group['memory']}/memory.usage_in_bytes")) <= MAX_RESIDUE_BYTES
            and "oom_kill 0\n" in cgroups.read(f"{group['memory']}/memory.oom_control")
        )
    return False
