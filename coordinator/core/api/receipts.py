"""Receipts: answers that are stored by `request_id`, so that a repeated request gets its first answer.

They are deleted when they are old, or when a user has too many.
"""

from collections import Counter, defaultdict, deque

import msgspec

from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.records import Receipt

MAX_EXPIRED_PER_TICK = 100
OVERHEAD_BYTES = 256


def reuse_of(receipt: Receipt) -> FleetError:
    """The error for a different request that uses this receipt's `request_id`."""
    job = msgspec.json.decode(receipt.answer).get("id")
    used_for = f"another request ({receipt.verb}{f' of job {job}' if job else ''})"
    return FleetError(
        "already_exists",
        f"the request_id {receipt.request_id!r} was used for {used_for}; give this one a new id",
    )


class Receipts:
    def __init__(self, fleet: LiveFleet) -> None:
        self._fleet = fleet
        self._by_user: dict[str, deque[Receipt]] = defaultdict(deque)  # oldest first
        self._bytes: Counter[str] = Counter()
        stored = (record for record in fleet.state.records.values() if isinstance(record, Receipt))
        for receipt in sorted(stored, key=lambda receipt: receipt.at):
            self._note(receipt)

    def add(self, receipt: Receipt) -> None:
        self._fleet.put(receipt)
        self._note(receipt)
        user, allowed = receipt.user, self._fleet.settings.limits.answers_per_user
        while self._bytes[user] > allowed and len(self._by_user[user]) > 1:
            self._forget_oldest(user)

    def expire(self) -> None:
        before = self._fleet.now.wall - self._fleet.settings.request_id_age
        left = MAX_EXPIRED_PER_TICK
        for user, receipts in self._by_user.items():
            while left and receipts and receipts[0].at <= before:
                self._forget_oldest(user)
                left -= 1

    def _note(self, receipt: Receipt) -> None:
        self._by_user[receipt.user].append(receipt)
        self._bytes[receipt.user] += len(receipt.answer) + OVERHEAD_BYTES

    def _forget_oldest(self, user: str) -> None:
        self._fleet.delete(receipt := self._by_user[user].popleft())
        self._bytes[user] -= len(receipt.answer) + OVERHEAD_BYTES
