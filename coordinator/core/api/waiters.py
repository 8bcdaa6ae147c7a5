"""The callers of `wait` who have no answer yet."""

from collections import Counter, OrderedDict, deque

from sortedcontainers import SortedList

from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.config import Limits

# Each answer builds a job's view. Answering all waiters in one batch could delay renewing the lease.
MAX_ANSWERS_AT_ONCE = 200
RETRY_AFTER_S = 1.0


class Waiters:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._by_job: dict[int, dict[str, tuple[float, str]]] = {}  # reply subject to deadline and user
        self._by_deadline: SortedList[tuple[float, int, str]] = SortedList()
        self._by_user: Counter[str] = Counter()
        self._ended: deque[int] = deque()  # jobs whose waiters are still being answered

    def add(self, job: int, user: str, reply: str, deadline: float) -> None:
        if self._by_user[user] >= self._limits.waits_per_user:
            raise _too_many(f"{user} already has {self._limits.waits_per_user} waits open")
        if len(self._by_deadline) >= self._limits.waits:
            raise _too_many(f"the fleet already has {self._limits.waits} waits open")
        if reply not in self._by_job.setdefault(job, OrderedDict()):
            self._by_job[job][reply] = deadline, user
            self._by_deadline.add((deadline, job, reply))
            self._by_user[user] += 1

    def take_due(self, ended_jobs: list[int], now: float) -> list[tuple[int, str]]:
        """Removes and returns (job, reply subject) for those who get their answer now.

        If it gives MAX_ANSWERS_AT_ONCE, more may be due.
        """
        due: list[tuple[int, str]] = []
        self._ended.extend(job for job in ended_jobs if job in self._by_job)
        while len(due) < MAX_ANSWERS_AT_ONCE:
            if self._ended and self._ended[0] not in self._by_job:
                self._ended.popleft()
            elif self._ended:
                due.append(self._take(self._ended[0], next(iter(self._by_job[self._ended[0]]))))
            elif self._by_deadline and self._by_deadline[0][0] <= now:
                due.append(self._take(*self._by_deadline[0][1:]))
            else:
                break
        return due

    def _take(self, job: int, reply: str) -> tuple[int, str]:
        deadline, user = self._by_job[job].pop(reply)
        if not self._by_job[job]:
            del self._by_job[job]
        self._by_deadline.remove((deadline, job, reply))
        self._by_user[user] -= 1
        return job, reply


def _too_many(problem: str) -> FleetError:
    return FleetError("unavailable", f"{problem}; try again when one has ended", retry_after=RETRY_AFTER_S)
