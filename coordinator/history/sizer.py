"""The leader's chore that makes the streams, keeps them at the sizes that they need, and sets warnings."""

import asyncio
import shutil
import time

import structlog
from nats.aio.client import Client
from nats.js.errors import APIError

from gpufleet.bus.streams import ARCHIVE_STREAM, CLEAR_ARCHIVE_STREAM, ensure_streams, streams_of
from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.coordinator.history import needs, sizes
from gpufleet.coordinator.history.fill import read_fill
from gpufleet.coordinator.history.sizes import Claim, Sizes
from gpufleet.coordinator.history.warnings import warning_of

log = structlog.get_logger()

INTERVAL_S = 60
NO_ROOM = "insufficient storage"  # in the refusals of a server, of an account and of a cluster


class Sizer:
    def __init__(self, client: Client, fleet: LiveFleet) -> None:
        self._client = client
        self._fleet = fleet
        self._limits = fleet.settings.streams
        self._due_at = 0.0
        self._machines = 0
        self._disk_problem: str | None = None

    async def step(self) -> None:
        """Call it every few seconds. It acts once a minute, and whenever the number of machines changes."""
        machines = len(self._fleet.state.machines)
        if time.monotonic() >= self._due_at or machines != self._machines:
            await self.resize()
            self._due_at, self._machines = time.monotonic() + INTERVAL_S, machines

    async def resize(self) -> None:
        streams, free = streams_of(self._limits), await self._free_disk()
        fills = await asyncio.gather(*(read_fill(self._client, stream.name) for stream in streams))
        state, now = self._fleet.state, time.time()
        census = needs.census_of(
            (len(machine.inventory.gpus), len(state.booked_on(name)))
            for name, machine in state.machines.items()
        )
        claims = [
            sizes.claim_of(stream, self._limits, census, fill, now)
            for stream, fill in zip(streams, fills, strict=True)
        ]
        if (old := await read_fill(self._client, CLEAR_ARCHIVE_STREAM)).messages:
            claims = [
                sizes.taking_over(each, old, now) if each.stream.name == ARCHIVE_STREAM else each
                for each in claims
            ]
        chosen = sizes.choose(claims, None if free is None else sizes.room_on_disk(claims, free))
        given = await self._reserve(claims, chosen, now)
        found = (warning_of(each, chosen[each.stream.name], given[each.stream.name], now) for each in claims)
        warnings = {each.stream: each for each in found if each and each.stream}
        for name in warnings.keys() - self._fleet.history_warnings.keys():
            log.warning(warnings[name].message, remedy=warnings[name].remedy)
        self._fleet.history_warnings = warnings

    async def _reserve(self, claims: list[Claim], chosen: Sizes, now: float) -> Sizes:
        """JetStream does not say how much room its store has, so this asks for less until it agrees."""
        metadata = {each.stream.name: each.fill.next_notes(now).metadata() for each in claims}
        asked = chosen
        while True:
            try:
                await ensure_streams(self._client, self._limits, asked, metadata)
                break
            except APIError as error:
                if (less := sizes.halved(claims, asked)) == asked:
                    less = sizes.halved(claims, asked, last_resort=True)
                if NO_ROOM not in (error.description or "") or less == asked:
                    raise
                asked = less
        if asked != chosen:  # the store is tight, so leave half of it to the upload buckets
            asked = sizes.halved(claims, asked)
            await ensure_streams(self._client, self._limits, asked, metadata)
        return asked

    async def _free_disk(self) -> int | None:
        if (path := self._fleet.settings.nats_dir) is None:
            return None
        try:
            return (await asyncio.to_thread(shutil.disk_usage, path)).free
        except OSError as error:
            if str(error) != self._disk_problem:
                log.warning("cannot measure the disk of nats_dir, so streams may fill it", cause=str(error))
            self._disk_problem = str(error)
            return None
