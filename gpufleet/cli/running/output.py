"""Copies the output of a job's attempts from their agents to our own standard output and error.

What an agent cannot give comes from the tail that the fleet has stored.
"""

import asyncio
import base64
import contextlib
import io
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import Unreachable
from gpufleet.console.job_words import size_of
from gpufleet.console.outlet import Outlet
from gpufleet.console.tables import Document
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.units import format_size
from gpufleet.schemas.wire import ENDED

STREAMS = {"stdout": 1, "stderr": 2}
FROM_THE_START = {"offset": 0, "stderr_offset": 0}
WAIT_S = 2.0  # short, because a request that a dying agent took is missed only when this runs out
RETRY_PAUSE_S = 0.1
MAX_OPEN_REQUESTS = 128
MAX_OPEN_TAIL_REQUESTS = 8
# With more attempts than this, none holds a request open: they take turns to ask.
MAX_WAITING_ATTEMPTS = 64
POLLS_PER_S = 200
DOUBT_AFTER_S = 1.0  # how long an agent has to answer before the leader is asked about its machine


@dataclass
class _Attempt:
    instance: str
    number: int
    machine: str
    started: bool
    over: asyncio.Event = field(default_factory=asyncio.Event)  # take what is there, and wait for no more
    earlier: bool = False  # so its machine may have dropped its output, as it does when a service restarts
    label: bytes = b""
    tail: int | None = None
    copy: asyncio.Task[None] | None = None


def _attempts_of(instance: Document, labelled: bool, tail: int | None) -> list[_Attempt]:
    """Those that may have output, oldest first. The last lines are those of the last that started."""
    found = [_Attempt(instance["id"], e["attempt"], e["machine"], True) for e in instance["earlier"]]
    for attempt in found:
        attempt.earlier = True
        attempt.over.set()
    started, ended = instance["started_at"] is not None, instance["state"] in ENDED
    if instance["machine"] is not None and (started or not ended):
        found.append(_Attempt(instance["id"], instance["attempt"], instance["machine"], started))
        if ended:
            found[-1].over.set()
    for attempt in found:
        attempt.label, attempt.tail = f"[{instance['id']}] ".encode() if labelled else b"", tail
    last_started = max((at for at, attempt in enumerate(found) if attempt.started), default=0)
    return found if tail is None else found[last_started:]


async def print_output(
    fleet: Requester, instances: list[Document], tail: int | None, *, previous: bool = False
) -> list[FleetError]:
    """What has been written so far, one attempt after another. Returns why any of it is missing."""
    copier = _Copier(fleet)
    for instance in instances:
        shown = instance | {"machine": None, "earlier": instance["earlier"][-1:]} if previous else instance
        attempts = _attempts_of(shown, len(instances) > 1, tail)
        for attempt in attempts:
            if len(attempts) > 1:
                say(f"attempt {attempt.number} of {attempt.instance}:")
            attempt.over.set()
            await copier.copy(attempt)
    return list(copier.gaps.values())


async def follow_output(
    fleet: Requester, views: AsyncIterator[Document], tail: int | None = None, *, labels: bool = True
) -> list[FleetError]:
    """All output of the attempts in these views of a job, as it comes. Returns why any of it is missing."""
    copier = _Copier(fleet)
    latest: dict[str, _Attempt] = {}
    try:
        async with asyncio.TaskGroup() as group:
            async for job in views:
                labelled = labels and (size_of(job) > 1 or job["kind"] == "service")
                for instance in job["instances"]:
                    if known := latest.get(instance["id"]):
                        _update(known, instance)
                    for attempt in _attempts_of(instance, labelled, tail):
                        if known is None or attempt.number > known.number:
                            attempt.copy = group.create_task(
                                copier.copy(attempt, known.copy if known else None)
                            )
                            known = latest[instance["id"]] = attempt
                tail = None  # an attempt that starts from now on is shown whole
            for attempt in latest.values():
                attempt.over.set()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return list(copier.gaps.values())


def by_stream(chunk: Document) -> dict[str, Document]:
    """The two parts of an agent's answer about both streams."""
    return {"stdout": chunk, "stderr": chunk["stderr"]}


def position_after(chunk: Document) -> Document:
    return {"offset": chunk["next"], "stderr_offset": chunk["stderr"]["next"]}


def in_order(chunk: Document) -> list[bytes]:
    """Its bytes as they were written: a piece of stdout, one of stderr, and so on."""
    streams = [io.BytesIO(base64.b64decode(part["data"])) for part in by_stream(chunk).values()]
    return [streams[at % 2].read(length) for at, length in enumerate(chunk["turns"])]


def say_losses(chunk: Document, instance: str) -> None:
    """Tells of what an agent's answer leaves out."""
    for stream, part in by_stream(chunk).items():
        if part["dropped"]:
            amount = format_size(part["dropped"])
            say(f"dropped {amount} of the {stream} of {instance} here, to save its machine's disk")


def _last_lines(data: bytes, count: int) -> bytes:
    lines = io.BytesIO(data).readlines()
    return b"".join(lines[max(len(lines) - count, 0) :])


def _update(attempt: _Attempt, instance: Document) -> None:
    current = instance["attempt"] == attempt.number and instance["machine"] is not None
    ran = [earlier["attempt"] for earlier in instance["earlier"]]
    attempt.started |= attempt.number in ran or (current and instance["started_at"] is not None)
    if not current or instance["state"] in ENDED:
        attempt.over.set()
        if attempt.copy and not attempt.started:
            attempt.copy.cancel()


class _Copier:
    def __init__(self, fleet: Requester) -> None:
        self.gaps: dict[str, FleetError] = {}  # by instance
        self._fleet = fleet
        self._outlet = Outlet(*STREAMS.values())
        self._turns = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._tail_turns = asyncio.Semaphore(MAX_OPEN_TAIL_REQUESTS)
        self._no_tails_until = 0.0  # a missing leader costs one wait, and not one for each stream
        self._silent: set[str] = set()
        self._given_up: dict[str, tuple[float, Unreachable]] = {}  # machine, to when and why
        self._followed = 0

    async def copy(self, attempt: _Attempt, after: asyncio.Task[None] | None = None) -> None:
        if after:
            await asyncio.wait([after])
        live = not attempt.over.is_set()
        self._followed += live
        try:
            await self._copy(attempt)
        finally:
            self._followed -= live

    async def _copy(self, attempt: _Attempt) -> None:
        position: Document = FROM_THE_START | {"tail": attempt.tail}
        ends = None
        while True:
            try:
                async with self._turns:
                    # Read before asking: only an answer to a later request is sure to hold the last bytes.
                    last_read = attempt.over.is_set()
                    polls = self._followed > MAX_WAITING_ATTEMPTS
                    if last_read:
                        self._check_hope(attempt.machine)
                    chunk = await self._ask(attempt, position, 0 if last_read or polls else WAIT_S)
                    say_losses(chunk, attempt.instance)
                    await self._outlet.write(attempt.label, *in_order(chunk))
            except FleetError as error:
                if last_read or error.code not in ("unavailable", "not_found"):
                    await self._fall_back(attempt, position, error)
                    return
                self._note_silence(attempt, error)
                await self._pause(attempt)
                continue
            self._silent.discard(attempt.machine)
            self._given_up.pop(attempt.machine, None)
            position, parts = position_after(chunk), by_stream(chunk).values()
            if last_read and ends is None:
                ends = [part["size"] for part in parts]
            caught_up = all(part["next"] >= part["size"] for part in parts)
            at_ends = ends and all(part["next"] >= end for part, end in zip(parts, ends, strict=True))
            if all(part["ended"] for part in parts) or at_ends or (ends and caught_up):
                return
            if polls and caught_up:
                await self._pause(attempt)

    async def _fall_back(self, attempt: _Attempt, position: Document, error: FleetError) -> None:
        if isinstance(error, Unreachable):
            self._given_up.setdefault(attempt.machine, (time.monotonic(), error))
        for stream, key in zip(STREAMS, FROM_THE_START, strict=True):
            if not await self._copy_tail(attempt, stream, position | {"offset": position[key]}, error):
                self._give_up(attempt, stream, error)

    async def _ask(self, attempt: _Attempt, position: Document, wait_s: float) -> Document:
        request = {"instance": attempt.instance, "attempt": attempt.number, "wait": wait_s} | position
        asking = asyncio.create_task(self._fleet.call_agent(attempt.machine, "logs", request, takes_s=wait_s))
        doubting = asyncio.create_task(self._until_gone(attempt))
        try:
            await asyncio.wait([asking, doubting], return_when=asyncio.FIRST_COMPLETED)
            if not asking.done():
                raise Unreachable(doubting.result())
            chunk: Document = asking.result()
            return chunk
        finally:
            asking.cancel()
            doubting.cancel()

    async def _until_gone(self, attempt: _Attempt) -> str:
        """Says why, once there is no more to wait for from an attempt whose machine is out of reach."""
        await attempt.over.wait()
        while True:
            await asyncio.sleep(DOUBT_AFTER_S)
            try:
                state = (await self._fleet.call("machine", {"machine": attempt.machine}))["state"]
            except FleetError as error:
                state = "removed" if error.code == "not_found" else None
            if state == "silent":
                return f"the agent on {attempt.machine} does not answer; see `gpufleet machines`"
            if state == "removed":
                return f"{attempt.machine} was removed from the fleet"

    async def _copy_tail(self, attempt: _Attempt, stream: str, position: Document, error: FleetError) -> bool:
        """Copies what the stored tail adds to `position`. Returns whether the tail stands in for the rest."""
        if error.code not in ("unavailable", "not_found") or not attempt.started:
            return False
        if (tail := await self._stored_tail(attempt, stream)) is None:
            # A stream with no output has no tail, and the other's shows that none was lost.
            other = next(each for each in STREAMS if each != stream)
            return not position.get("offset") and await self._stored_tail(attempt, other) is not None
        data = base64.b64decode(tail["data"])[max(position.get("offset", 0) - tail["offset"], 0) :]
        if not data:
            return bool(tail["ended"])
        if position.get("tail") is not None:
            data = _last_lines(data, position["tail"])
        which = f"attempt {attempt.number} of {attempt.instance}"
        why = (
            f"its log is no longer kept on {attempt.machine}" if error.code == "not_found" else error.message
        )
        more = "" if tail["ended"] else ", and it may have written more"
        say(f"only the stored tail of the {stream} of {which} follows{more}: {why}")
        await self._outlet.write(attempt.label, *(data if each == stream else b"" for each in STREAMS))
        return True

    async def _stored_tail(self, attempt: _Attempt, stream: str) -> Document | None:
        request = {"instance": attempt.instance, "attempt": attempt.number, "stream": stream}
        if time.monotonic() < self._no_tails_until:
            return None
        try:
            async with self._tail_turns:
                tail: Document = await self._fleet.call("log-tail", request)
        except FleetError as error:
            if error.code == "forbidden":
                raise
            if isinstance(error, Unreachable):
                self._no_tails_until = time.monotonic() + self._fleet.patience_s
            return None
        return tail

    async def _pause(self, attempt: _Attempt) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(RETRY_PAUSE_S, self._followed / POLLS_PER_S)):
                await attempt.over.wait()

    def _note_silence(self, attempt: _Attempt, error: FleetError) -> None:
        if isinstance(error, Unreachable) and attempt.machine not in self._silent:
            self._silent.add(attempt.machine)
            say(f"{error.message}; the output will go on when it does")

    def _check_hope(self, machine: str) -> None:
        """An agent that is gone costs one wait, and not one for each of its attempts."""
        if machine in self._given_up:
            since, error = self._given_up[machine]
            if time.monotonic() - since < self._fleet.patience_s:
                raise error
            del self._given_up[machine]

    def _give_up(self, attempt: _Attempt, stream: str, error: FleetError) -> None:
        if error.code == "not_found" and not attempt.started:
            return
        if error.code == "not_found" and attempt.earlier:
            if stream == "stdout":
                say(f"the output of attempt {attempt.number} of {attempt.instance} is no longer kept")
            return
        message = f"output of {attempt.instance} is missing: {error.message}"
        if isinstance(error, Unreachable):
            self.gaps[attempt.instance] = Unreachable(message)
        else:
            self.gaps[attempt.instance] = FleetError(error.code, message)
