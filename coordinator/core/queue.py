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

    def set(self, job: int, lane: Lane | None) -> None:
        if (old := self.lane_of.get(job)) == lane:
            return
        if old is not None:
            del self.lane_of[job]
            self.lanes[old].remove(job)
            if not self.lanes[old]:
                del self.lanes[old]
        if lane is not None:
            self.lane_of[job] = lane
            if lane not in self.lanes:
                self.lanes[lane] = SortedList()
            self.lanes[lane].add(job)

    def heads(self) -> list[Contender]:
        return [Contender(jobs[0], lane) for lane, jobs in self.lanes.items()]

    def position(self, contender: Contender) -> int:
        """How many jobs of its own lane come before it."""
        return self.lanes[contender.lane].index(contender.job)
