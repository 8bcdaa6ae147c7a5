"""How much one machine may add to a stream that all machines share.

JetStream has no quota for a subject, and a full stream drops everybody's oldest. So any machine may use the
first half of a stream. Beyond that, a machine may add only its share in the time that the stream must keep.
"""

from collections import Counter
from typing import NamedTuple

from gpufleet.bus.streams import Stream
from gpufleet.coordinator.history.fill import DAY_S, Fill

MAX_SHARES = 10  # a tenth of the default 35 days leaves 30
PERIODS = 10  # a share is handed out in this many parts
LARGE_BYTES = 4096  # a smaller message is not remembered, which bounds the memory that a flood takes


class Members(NamedTuple):
    """How many a fleet has. The defaults stand in while etcd cannot be read."""

    machines: int = MAX_SHARES
    coordinators: int = 1


class Allowance:
    """One coordinator's count for one stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._period = 0.0
        self._held = self._limit = 0
        self._added: Counter[str] = Counter()  # bytes in this period, by machine
        self._sizes: dict[str, int] = {}  # by subject: this period's messages that the next one replaces

    def measured(self, fill: Fill) -> None:
        self._held, self._limit = fill.held, fill.limit

    def admit(self, machine: str, subject: str, size: int, now: float, members: Members) -> bool:
        """Counts the message if it may be stored."""
        if members.machines == 1:
            return True
        if (period := now * PERIODS // (self._stream.age_s or DAY_S)) != self._period:
            self._period, self._added, self._sizes = period, Counter(), {}
        earlier = self._sizes.get(subject, 0)
        added = max(size - earlier, 0) * members.coordinators  # each of the others is offered as much
        is_half_full = self._held + added > self._limit / 2
        if added and is_half_full and self._added[machine] + added > self._share(members) / PERIODS:
            return False
        self._held += added
        self._added[machine] += added
        if self._stream.per_subject == 1 and size >= LARGE_BYTES:
            self._sizes[subject] = max(size, earlier)
        return True

    def _share(self, members: Members) -> float:
        """A stream that is too small for ordinary machines should drop its oldest, and not their newest."""
        return max(self._limit / min(members.machines, MAX_SHARES), self._stream.first_size / MAX_SHARES)
