"""Keeps up with a job until it ends, through any outage of the leader or the bus."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from nats.aio.msg import Msg

from gpufleet.bus import subjects
from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import Unreachable
from gpufleet.console.job_words import size_of
from gpufleet.console.tables import Document
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.wire import ENDED

POLL_S = 1.0  # events can be lost, and a change of reason has none
# A large job has events all the time, and each look at it costs the leader more.
PAUSE_S_PER_INSTANCE = 0.002
MAX_PAUSE_S = 0.5
WAIT_S = 2.0  # short, because a frozen leader shows only as a missing answer


async def watch(fleet: Requester, job: Document) -> AsyncIterator[Document]:
    """Like `glimpses`, but each view has all the instances that may have changed since the one before."""
    roll = Roll()
    async for view in glimpses(fleet, job):
        yield await _patiently(fleet, roll.refresh, view)


async def glimpses(fleet: Requester, job: Document) -> AsyncIterator[Document]:
    """The job as given, then after events or a poll, and last as it ended."""
    changed = asyncio.Event()

    async def on_event(_message: Msg) -> None:
        changed.set()

    await fleet.client.subscribe(subjects.event("job", job["id"], "*"), cb=on_event)
    changed.set()  # for whatever happened before the subscription
    while True:
        yield job
        if job["state"] in ENDED:
            return
        await asyncio.sleep(min(size_of(job) * PAUSE_S_PER_INSTANCE, MAX_PAUSE_S))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                await changed.wait()
        changed.clear()
        job = await _patiently(fleet, _fetch, job)


async def until_ended(fleet: Requester, reference: str) -> Document:
    job: Document = await fleet.call("job", {"job": reference})
    while job["state"] not in ENDED:
        job = await _patiently(fleet, _wait, job)
    return job


class Roll:
    """Reads a large job's instances, leaving out the pages that have ended and those not yet begun.

    It gives a service's ended instances too, or nothing would tell that one has ended.
    """

    def __init__(self) -> None:
        self._finished: dict[str | None, str] = {}  # a page's cursor, to that of the next

    async def refresh(self, fleet: Requester, job: Document) -> Document:
        is_service = job["kind"] == "service"
        if not is_service and size_of(job) <= len(job["instances"]):
            return job
        # `retry` can wake an instance on a finished page, so the last look skips none.
        finished = {} if job["state"] in ENDED else dict(self._finished)
        instances: list[Document] = []
        cursor = None
        while True:
            while cursor in finished:
                cursor = finished[cursor]
            page = await fleet.call("instances", {"job": job["id"], "cursor": cursor, "all": is_service})
            instances += page["items"]
            # Elements are first placed in the order of their indexes.
            if page["next"] is None or (not is_service and all(map(_never_placed, page["items"]))):
                break
            if all(each["state"] in ENDED for each in page["items"]):
                finished[cursor] = page["next"]
            cursor = page["next"]
        self._finished = finished  # only now, since an error above loses the pages that were read
        return job | {"instances": instances}


def _never_placed(instance: Document) -> bool:
    return instance["machine"] is None and instance["attempt"] <= 1 and not instance["earlier"]


def _fetch(fleet: Requester, job: Document) -> Awaitable[Document]:
    return fleet.call("job", {"job": job["id"]})


def _wait(fleet: Requester, job: Document) -> Awaitable[Document]:
    return fleet.call("wait", {"job": job["id"], "timeout": WAIT_S}, takes_s=WAIT_S)


async def _patiently(
    fleet: Requester, ask: Callable[[Requester, Document], Awaitable[Document]], job: Document
) -> Document:
    """Asks for as long as it takes: a task outlives any outage, so its caller must too."""
    told = False
    while True:
        try:
            return await ask(fleet, job)
        except Unreachable as error:
            if fleet.client.is_closed:
                remedy = f"NATS closed the connection for good; see `gpufleet job {job['id']}`"
                raise FleetError("unavailable", remedy) from None
            if not told:
                say(f"{error.message}; still waiting for job {job['id']}")
            told = True
