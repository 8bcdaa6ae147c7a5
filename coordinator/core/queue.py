"""The jobs that wait for room. Those that differ only in age share a lane, and only its head is tried."""

from typing import NamedTuple

from sortedcontainers import SortedList

from coordinator.core.wants import Want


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
        self.lane_of: dict[int, Lane] = {}
        self._heads: dict[Lane, Contender] = {}

    def set(self, job: int, lane: Lane | None) -> bool:
        """True if that changes the head of a lane."""
        if (old := self.lane_of.get(job)) == lane:
            return False
        if old is not None:
            del self.lane_of[job]
            self.lanes[old].remove(job)
        if lane is not None:
            if lane not in self.lanes:
                self.lanes[lane] = SortedList()
            self.lane_of[job] = lane
            self.lanes[lane].add(job)
        return True in [self._find_head(each) for each in (old, lane) if each is not None]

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
