"""Answers `attempts` and `ledger` a page at a time, from the batches in etcd and in JetStream.

The caller adds the figures up. The leader only passes batches on, so no report can stall it.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec
import nats.errors
from msgspec import Raw

from gpufleet.coordinator.core.api.verbs.ledger import RUNNING
from gpufleet.coordinator.core.jobs import ledger, old_jobs
from gpufleet.coordinator.core.model.effects import ReadLedger
from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.coordinator.core.views.pages import MAX_PAGE_BYTES, number_in, page
from gpufleet.coordinator.jetstream.ledger import Batch, Label, LedgerStream
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.ledger import Entry, LedgerPage, attempt_view, charges_of
from gpufleet.schemas.messages.views import Page

MAX_BATCHES_PER_PAGE = 200


class _Place(NamedTuple):
    """Where a batch is. Its position stays the same when it moves from etcd to JetStream."""

    position: str
    in_etcd: str | None
    in_stream: Label | None


async def read_ledger(
    fleet: LiveFleet, stream: LedgerStream, asked: ReadLedger
) -> Page[Raw] | LedgerPage[Raw] | FleetError:
    reader, job = _Reader(fleet, stream), asked.scope.job
    try:
        async with stream.turns:
            return await (reader.charges(asked) if job is None else reader.attempts(asked, job))
    except FleetError as error:
        return error
    except (nats.errors.Error, TimeoutError) as error:
        return FleetError("unavailable", f"cannot read the ledger: {error}")


class _Reader:
    def __init__(self, fleet: LiveFleet, stream: LedgerStream) -> None:
        self._fleet = fleet
        self._stream = stream

    async def charges(self, asked: ReadLedger) -> LedgerPage[Raw]:
        def table(entries: list[Entry]) -> bytes:
            return msgspec.json.encode(charges_of([each for each in entries if each.gpu_models], final=False))

        since, until, _ = asked.scope
        incomplete = old_jobs.any_waiting(self._fleet)
        found = LedgerPage[Raw](since=since, until=until, tables=[], next=None, incomplete=incomplete)
        if asked.running:
            found.tables.append(Raw(table(asked.running)))
        if asked.cursor.startswith(RUNNING):
            found.next = asked.cursor
            return found
        size = sum(map(len, found.tables))
        async for position, batch in self._batches(asked, asked.cursor):
            encoded = table(batch) if isinstance(batch, list) else batch.charges_json()
            size += len(encoded)
            if found.tables and (size > MAX_PAGE_BYTES or len(found.tables) == MAX_BATCHES_PER_PAGE):
                found.next = position
                break
            found.tables.append(Raw(encoded))
        return found

    async def attempts(self, asked: ReadLedger, job: int) -> Page[Raw]:
        limit, then, scanned = asked.call.request.limit, None, 0
        found = {each.identity: (f"{RUNNING}{each.index}", each) for each in asked.running}
        start, _, skip = (asked.cursor or ":0").partition(":")
        skipped = number_in(skip)
        async for position, batch in self._batches(asked, start):
            first = skipped if position == start else 0
            if len(found) > limit or (scanned := scanned + 1) > MAX_BATCHES_PER_PAGE:
                then = f"{position}:{first}"
                break
            own = [e for e in batch if e.job == job] if isinstance(batch, list) else batch.entries({job})
            for row, entry in enumerate(own[first:], first):
                cursor, _ = found.get(entry.identity, (f"{position}:{row}", None))
                found[entry.identity] = cursor, entry
        cut = page(((cursor, attempt_view(entry)) for cursor, entry in found.values()), limit, then)
        order = ((entry.index, entry.attempt) for _, entry in found.values())
        items = sorted(zip(order, cut.items, strict=False), key=lambda pair: pair[0])
        return Page([item for _, item in items], cut.next)

    async def _batches(self, asked: ReadLedger, start: str) -> AsyncIterator[tuple[str, Batch | list[Entry]]]:
        """The batches that may be of use, from the position `start` to the oldest."""
        for place in await self._places(asked):
            if start and place.position > start:
                continue
            # Taken first, because it may leave etcd while JetStream is asked.
            entries = ledger.entries_in(self._fleet, place.in_etcd or "")
            label = place.in_stream or (None if entries else await self._filed_since(place))
            batch = await self._stream.read(label) if label else None
            yield place.position, batch or [each for each in entries if each.lacks != "times"]
            await asyncio.sleep(0)

    async def _filed_since(self, place: _Place) -> Label | None:
        """The copy of a batch that has left etcd since the places were listed."""
        return next((each for each in await self._stream.labels() if _position(each) == place.position), None)

    async def _places(self, asked: ReadLedger) -> list[_Place]:
        identity, scope = self._fleet.state.identity, asked.scope
        filed = {
            _position(label): label
            for label in await self._stream.labels()
            if label.may_hold(scope) and (scope.job is None or label.fleet_key == identity.archive_key)
        }
        stored = {
            _position(Label(identity.generation, batch, identity.archive_key, 0, 0, 0, 0)): batch
            for batch in self._fleet.state.ledger
        }
        return [_Place(at, stored.get(at), filed.get(at)) for at in sorted(filed | stored, reverse=True)]


def _position(label: Label) -> str:
    """Users see it in cursors, so it has only a digest of the fleet's secret key."""
    fleet = hashlib.blake2b(label.fleet_key.encode(), digest_size=4).hexdigest()
    return f"{label.generation:010}-{label.batch}-{fleet}"
