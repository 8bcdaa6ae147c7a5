"""How much one machine may add to a stream that all machines share.

JetStream has no quota for a subject, and a full stream drops everybody's oldest. So any machine may use the
first half of a stream. Beyond that, a machine may add only its share in the time that the stream must keep.
Tails have no age limit, so their stream fills in the end. It refuses none while it holds over a day.
"""

from collections import Counter
from typing import NamedTuple

from gpufleet.bus.streams import Stream
from gpufleet.coordinator.history.fill import DAY_S, Fill

MAX_SHARES = 10  # a tenth of the default 35 days leaves 30
PERIODS = 10  # a share is handed out in this many parts
SPARE_PARTS = 100  # so small a part of old tails may be pushed out before the stream is measured again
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
        self._free = self._limit = 0  # `_free` bytes may be added whatever the shares
        self._added: Counter[str] = Counter()  # bytes in this period, by machine
        self._sizes: dict[str, int] = {}  # by subject: this period's messages that the next one replaces

    def measured(self, fill: Fill, wall: float) -> None:
        self._free, self._limit = fill.limit // 2 - fill.held, fill.limit
        if not self._stream.age_s and 0 < fill.first_at < wall - DAY_S:
            self._free = max(self._free, fill.limit // SPARE_PARTS)

    def admit(self, machine: str, subject: str, size: int, now: float, members: Members) -> bool:
        """Counts the message if it may be stored."""
        if members.machines == 1:
            return True
        if (period := now * PERIODS // (self._stream.age_s or DAY_S)) != self._period:
            self._period, self._added, self._sizes = period, Counter(), {}
        earlier = self._sizes.get(subject, 0)
        added = max(size - earlier, 0) * members.coordinators  # it may offer each of the others as much
        is_within_share = self._added[machine] + added <= self._share(members) / PERIODS
        if added and added > self._free and not is_within_share:
            return False
        self._free -= added
        self._added[machine] += added
        # Only within the share, or it could shrink its tails to make room, and then grow them all for free.
        if self._stream.per_subject == 1 and size >= LARGE_BYTES and is_within_share:
            self._sizes[subject] = max(size, earlier)
        return True

    def _share(self, members: Members) -> float:
        """A stream that is too small for ordinary machines should drop its oldest, and not their newest."""
        return max(self._limit / min(members.machines, MAX_SHARES), self._stream.first_size / MAX_SHARES)
