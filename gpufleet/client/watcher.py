"""Keeps a picture of the fleet up to date, from the API's listings and the agents' telemetry."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from nats.aio.msg import Msg

from gpufleet.bus import subjects
from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import subscribed
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.telemetry import Sample
from gpufleet.schemas.messages.views import JobView, MachineView, StatusView, WarningView

INTERVAL_S = 2.0
REST_PER_WORK = 10  # so that a view of a large fleet takes little of the leader's time
STALE_AFTER_S = 30.0
MAX_JOBS = 5000
PAGE = 1000

T = TypeVar("T")


class Picture(Struct, kw_only=True):
    """With a `problem`, the lists are the last that could be had, from `listed_at`."""

    status: StatusView | None = None
    machines: list[MachineView] = []
    jobs: list[JobView] = []  # the live ones, oldest first
    more_jobs: bool = False  # than MAX_JOBS
    warnings: list[WarningView] = []
    samples: dict[str, Sample] = {}  # by machine: the latest, unless it is stale
    listed_at: float | None = None
    problem: str | None = None


class Watcher:
    def __init__(self, fleet: Requester, interval_s: float = INTERVAL_S) -> None:
        self._fleet = fleet
        self._interval_s = interval_s
        self._listed = Picture()
        self._heard: dict[str, tuple[float, bytes]] = {}  # by subject; decoded only for a picture

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Watcher"]:
        """Raises if the caller may not list the fleet. That no coordinator leads is only a `problem`."""
        async with subscribed(self._fleet.client, f"{subjects.TELEMETRY}.*", self._on_sample):
            await self._refresh(first=True)
            refreshing = asyncio.create_task(self._keep_refreshing())
            try:
                yield self
            finally:
                refreshing.cancel()
                await asyncio.gather(refreshing, return_exceptions=True)

    def picture(self) -> Picture:
        since = time.monotonic() - STALE_AFTER_S
        self._heard = {subject: heard for subject, heard in self._heard.items() if heard[0] > since}
        samples = {}
        for subject, (_, data) in self._heard.items():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                sample = msgspec.msgpack.decode(data, type=Sample)
                if subject == subjects.telemetry(sample.machine):
                    samples[sample.machine] = sample
        return msgspec.structs.replace(self._listed, samples=samples)

    async def _on_sample(self, message: Msg) -> None:
        self._heard[message.subject] = time.monotonic(), message.data

    async def _keep_refreshing(self) -> None:
        took_s = 0.0
        while True:
            await asyncio.sleep(max(self._interval_s, REST_PER_WORK * took_s))
            began = time.monotonic()
            await self._refresh()
            took_s = 0.0 if self._listed.problem else min(time.monotonic() - began, 2.0)

    async def _refresh(self, *, first: bool = False) -> None:
        status = None
        try:
            status = _read(await self._fleet.call("status"), StatusView)
            if status.leader is None:
                raise FleetError("unavailable", status.problem or "no coordinator leads the fleet")
            machines, _ = await self._list("machines", MachineView)
            jobs, more = await self._list("jobs", JobView, MAX_JOBS)
            warnings, _ = await self._list("warnings", WarningView)
        except FleetError as error:
            if first and error.code != "unavailable":
                raise
            self._listed = msgspec.structs.replace(self._listed, status=status, problem=error.message)
            return
        self._listed = Picture(
            status=status,
            machines=machines,
            jobs=jobs,
            more_jobs=more,
            warnings=warnings,
            listed_at=time.time(),
        )

    async def _list(self, verb: str, kind: type[T], most: int | None = None) -> tuple[list[T], bool]:
        """Also gives whether more follow."""
        items: list[T] = []
        page: dict[str, Any] = {"next": None}
        while True:
            page = await self._fleet.call(verb, {"cursor": page["next"], "limit": PAGE})
            items += [_read(item, kind) for item in page["items"]]
            if page["next"] is None or (most is not None and len(items) >= most):
                return items, page["next"] is not None


def _read(document: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        problem = f"this gpufleet cannot read the leader's answer, and may be too old: {error}"
        raise FleetError("internal", problem) from None
