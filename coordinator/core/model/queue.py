"""The jobs that wait for room. Those that differ only in age share a lane, and only its head is tried.

A job whose instances have several versions may wait in a lane for each.
"""

from typing import NamedTuple

from sortedcontainers import SortedList

from gpufleet.coordinator.core.model.wants import Want


class Lane(NamedTuple):
    priority: int
    user: str
    want: Want


class Contender(NamedTuple):
    job: int
    lane: Lane


class Queue:
    def __init__(self) -> None:
        self.lanes: dict[Lane, SortedList[int]] = {}
        self.lanes_of: dict[int, dict[Lane, int]] = {}  # with the version that waits there, the newest first
        self.lane_of: dict[int, Lane] = {}  # the first of those
        self._heads: dict[Lane, Contender] = {}

    def set(self, job: int, lanes: dict[Lane, int]) -> bool:
        """True if that changes the head of a lane."""
        old = self.lanes_of.pop(job, {})
        self.lane_of.pop(job, None)
        if lanes:
            self.lanes_of[job], self.lane_of[job] = lanes, next(iter(lanes))
        left = [lane for lane in old if lane not in lanes]
        joined = [lane for lane in lanes if lane not in old]
        for lane in left:
            self.lanes[lane].remove(job)
        for lane in joined:
            if lane not in self.lanes:
                self.lanes[lane] = SortedList()
            self.lanes[lane].add(job)
        return True in [self._find_head(lane) for lane in (*left, *joined)]

    def version(self, contender: Contender) -> int:
        """0 for a job that is not in the queue yet."""
        return self.lanes_of.get(contender.job, {}).get(contender.lane, 0)

    def _find_head(self, lane: Lane) -> bool:
        if not (jobs := self.lanes[lane]):
            del self.lanes[lane], self._heads[lane]
            return True
        before, self._heads[lane] = self._heads.get(lane), Contender(jobs[0], lane)
        return before is None or before.job != jobs[0]

    def heads(self) -> list[Contender]:
        return list(self._heads.values())

    def position(self, contender: Contender) -> int:
        """How many jobs of its own lane come before it."""
        return self.lanes[contender.lane].index(contender.job)
