"""Serves a subject that many senders share, so that none of them can crowd out the rest or stall the loop.

A message is served at once while there is time. Otherwise it waits, and the sender who has had the least
time goes next. Past a sender's limits it is refused. Whoever sends on faster than even refusals can be
given is throttled: NATS is asked for the other senders by name, and for a mere ration of the flood.
"""

import asyncio
import contextlib
import heapq
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

import nats.errors
import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from bus import subjects
from bus.serving import answer, caller_of
from schemas.errors import FleetError
from schemas.units import MIB, format_size

log = structlog.get_logger()

BURST_S = 2.0  # a sender may use this much of their rate at once
MAX_WAIT_S = 10.0
MAX_WAITING_BYTES = 64 * MIB
MAX_REFUSED_BYTES_PER_S = 8 * MIB
OVERHEAD_BYTES = 1024  # what a message counts for beyond its body
MAX_LAG_S = 2  # behind NATS
HEAVY_BYTES = 4 * MIB  # in RECENT_S: whoever sent less is not blamed for a lag or a lost link
RECENT_S = 5.0
RATION_BYTES = 2 * MIB
RATION_S = 2.0  # less than it takes a machine to count as silent
HANDOVER_S = 0.4
RETRY_AFTER_S = 0.5
# nats-py runs a subscription's backlog without yielding, which would starve the lease.
MAX_BUSY_S = 0.005
# A renewal or a commit needs several turns of the loop, so slow work is followed by a real pause.
SLOW_S = 0.02
PAUSE_SHARE = 0.25
_REVIEW_S = 0.1

Serve = Callable[[Msg], Awaitable[None]]


@dataclass(slots=True, eq=False)
class _Sender:
    name: str  # as it is written in subjects
    spent_until: float = 0.0  # how far ahead their rate is used up
    used_s: float = 0.0
    waiting: deque[tuple[float, Msg]] = field(default_factory=deque)
    waiting_bytes: int = 0
    refused_since: float = 0.0
    refused_bytes: int = 0
    recent_since: float = 0.0
    recent_bytes: int = 0
    last_size: int = OVERHEAD_BYTES
    is_ignored: bool = False  # from when they are found to flood until their first ration


class Intake:
    """The `*` in `pattern` names the sender; without one, all senders count as one.

    `known` gives the names that are still heard while somebody is throttled. With `refuses`, a request to
    the API that is not served is told so; anything else is dropped.
    """

    def __init__(
        self,
        client: Client,
        pattern: str,
        serve: Serve,
        per_s: float,
        known: Callable[[], Iterable[str]] = tuple,
        *,
        refuses: bool = False,
    ) -> None:
        self._refuses = refuses
        self._client = client
        self._pattern = pattern
        self._serve = serve
        self._known = known
        self._per_s = per_s
        self._prefix = pattern.partition("*")[0].removesuffix(">")
        self._is_named = "*" in pattern
        self._senders: dict[str, _Sender] = {}
        self._turns: list[tuple[float, str]] = []  # a heap of those who wait, by the time that they have had
        self._level_s = 0.0  # where a newcomer joins that order
        self._busy_s = 0.0  # since the loop last ran anything else, at most
        self._behind = asyncio.Event()  # messages wait, or the loop is owed a turn
        self._heavy: set[_Sender] = set()
        self._flooders: set[str] = set()
        self._reconnects = client.stats["reconnects"]
        self._closing = False
        # As one queue group, subscriptions that overlap get each message once.
        self._group = secrets.token_hex(8)
        self._subscriptions: dict[str, Subscription] = {}

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator["Intake"]:
        await self._listen_to({self._pattern})
        loops = [asyncio.create_task(self._take_turns()), asyncio.create_task(self._keep_the_door())]
        try:
            yield self
        finally:
            self._closing = True  # in case nats-py swallows the cancellation
            for loop in loops:
                loop.cancel()
            await asyncio.gather(*loops, return_exceptions=True)
            for subscription in self._subscriptions.values():
                await _unsubscribe(subscription)

    async def drain(self) -> None:
        """Takes no more, and returns when all that has arrived is served."""
        self._closing = True
        heard = self._subscriptions.values()
        await asyncio.gather(*(each.drain() for each in heard))  # type: ignore[no-untyped-call]
        while self._behind.is_set():
            await asyncio.sleep(MAX_BUSY_S)

    async def _on_message(self, message: Msg) -> None:
        if not message.subject.startswith(self._prefix):  # JetStream can deliver any subject here
            return
        name = message.subject[len(self._prefix) :].partition(".")[0] if self._is_named else ""
        if (sender := self._senders.get(name)) is None:
            sender = self._senders[name] = _Sender(name)
        if sender.is_ignored:
            return
        now = time.monotonic()
        if now - sender.recent_since > RECENT_S:
            sender.recent_since, sender.recent_bytes = now, 0
        sender.last_size = size = len(message.data) + OVERHEAD_BYTES
        sender.recent_bytes += size
        if sender.recent_bytes > HEAVY_BYTES:
            self._heavy.add(sender)
        if sender.spent_until > now + BURST_S - 0.5 / self._per_s:
            await self._refuse(sender, message, f"sends more than {self._per_s:g} requests a second")
            return
        sender.spent_until = max(sender.spent_until, now) + 1 / self._per_s
        if not self._behind.is_set():
            await self._serve_now(sender, message, now)
        elif sender.waiting_bytes + size > MAX_WAITING_BYTES:
            await self._refuse(sender, message, f"has {format_size(MAX_WAITING_BYTES)} of requests waiting")
        else:
            if not sender.waiting:
                sender.used_s = max(sender.used_s, self._level_s)
                heapq.heappush(self._turns, (sender.used_s, name))
            sender.waiting.append((now, message))
            sender.waiting_bytes += size

    async def _serve_now(self, sender: _Sender, message: Msg, now: float) -> None:
        try:
            await self._serve(message)
        except Exception:
            log.exception("a message could not be served", subject=message.subject)
        took_s = time.monotonic() - now
        self._level_s = max(sender.used_s, self._level_s)
        sender.used_s = self._level_s + took_s
        self._busy_s += took_s
        if self._busy_s >= MAX_BUSY_S:
            self._behind.set()

    async def _take_turns(self) -> NoReturn:
        while True:
            await self._behind.wait()
            await asyncio.sleep(min(self._busy_s * PAUSE_SHARE, _REVIEW_S) if self._busy_s > SLOW_S else 0)
            self._busy_s = 0.0
            while self._turns and self._busy_s < MAX_BUSY_S:
                await self._take_turn()
            if not self._turns and self._busy_s < MAX_BUSY_S:
                self._behind.clear()

    async def _take_turn(self) -> None:
        sender, now = self._senders[heapq.heappop(self._turns)[1]], time.monotonic()
        arrived, message = sender.waiting[0]  # it stays meanwhile, so that the sender gets no second place
        if now - arrived > MAX_WAIT_S:
            await self._tell(message, f"has had requests waiting for {MAX_WAIT_S:g} s")
            self._busy_s += time.monotonic() - now
        else:
            await self._serve_now(sender, message, now)
        sender.waiting.popleft()
        sender.waiting_bytes -= _size(message)
        if sender.waiting:
            heapq.heappush(self._turns, (sender.used_s, sender.name))

    async def _refuse(self, sender: _Sender, message: Msg, problem: str) -> None:
        now = time.monotonic()
        if now - sender.refused_since > 1:
            sender.refused_since, sender.refused_bytes = now, 0
        sender.refused_bytes += _size(message)
        if sender.refused_bytes > MAX_REFUSED_BYTES_PER_S:
            self._note_flood(sender)
        await self._tell(message, problem)

    async def _tell(self, message: Msg, problem: str) -> None:
        if self._refuses and (caller := caller_of(message, subjects.API)):
            text = f"{caller.user} {problem}; send fewer at once, and try again"
            with contextlib.suppress(nats.errors.Error):
                error = FleetError("unavailable", text, retry_after=RETRY_AFTER_S)
                await answer(self._client, caller.reply, error)

    async def _keep_the_door(self) -> None:
        while not self._closing:
            await (self._throttle() if self._flooders else self._watch_the_link())

    async def _watch_the_link(self) -> None:
        """A flood may pile up in NATS, which then drops the link, before it has passed any limit here."""
        await asyncio.sleep(_REVIEW_S)
        since = time.monotonic() - 2 * RECENT_S
        self._heavy = {
            each for each in self._heavy if each.recent_since > since and each.recent_bytes > HEAVY_BYTES
        }
        suspects = [each for each in self._heavy if each.name not in self._flooders]
        was_lost = self._reconnects != self._client.stats["reconnects"] or not self._client.is_connected
        self._reconnects = self._client.stats["reconnects"]
        if suspects and (was_lost or await self._lags()):
            self._note_flood(max(suspects, key=lambda sender: sender.recent_bytes))

    async def _lags(self) -> bool:
        try:
            await self._client.flush(MAX_LAG_S)
        except nats.errors.Error:
            return True
        return False

    def _note_flood(self, sender: _Sender) -> None:
        if sender.name not in self._flooders:
            log.warning("throttling a flood", subject=self._subject_of(sender.name))
            self._flooders.add(sender.name)
            sender.is_ignored = True

    async def _throttle(self) -> None:
        """One round. NATS ends each flooder's subscription at a count, and who stays below it is let off."""
        flooders = set(self._flooders)
        await self._listen_to_all_but(flooders)
        async with contextlib.AsyncExitStack() as stack:
            rations = []
            for name in flooders:
                sender = self._senders[name]
                sender.is_ignored, count = False, max(RATION_BYTES // sender.last_size, 1)
                ration = await self._subscribe(self._subject_of(name))
                stack.push_async_callback(_unsubscribe, ration)
                await ration.unsubscribe(limit=count)
                rations.append((sender, ration, count))
            ends_at, reconnects = time.monotonic() + RATION_S, self._client.stats["reconnects"]
            while time.monotonic() < ends_at:
                await self._watch_the_link()
                if self._closing or self._flooders != flooders:
                    return
            for sender, ration, count in rations:
                if ration.delivered < count and reconnects == self._reconnects:
                    self._flooders.remove(sender.name)
                    sender.recent_bytes = sender.refused_bytes = 0
            if not self._flooders:
                await self._listen_to({self._pattern})

    async def _listen_to_all_but(self, flooders: set[str]) -> None:
        names = {*map(subjects.token, self._known()), *self._senders} - flooders
        await self._listen_to({self._subject_of(name) for name in names if subjects.name_of(name)})

    async def _listen_to(self, wanted: set[str]) -> None:
        for subject in wanted - self._subscriptions.keys():
            self._subscriptions[subject] = await self._subscribe(subject)
        if not (old := [self._subscriptions.pop(subject) for subject in self._subscriptions.keys() - wanted]):
            return
        try:
            # At first only the server is told, so that what is on its way is still served.
            for subscription in old:
                await self._client._send_unsubscribe(subscription._id)
            await asyncio.sleep(HANDOVER_S)
            delivered = sum(each.delivered for each in old)
            await asyncio.sleep(_REVIEW_S)
        finally:
            for subscription in old:
                await _unsubscribe(subscription)
        # The server may hold a million more, with reports and other users' requests behind them.
        if sum(each.delivered for each in old) > delivered and self._client.is_connected:
            log.warning("reconnecting to NATS, to be rid of a flood's backlog")
            await self._client.force_reconnect()

    async def _subscribe(self, subject: str) -> Subscription:
        return await self._client.subscribe(subject, self._group, self._on_message)

    def _subject_of(self, name: str) -> str:
        return self._pattern.replace("*", name)


async def _unsubscribe(subscription: Subscription) -> None:
    with contextlib.suppress(nats.errors.Error):
        await subscription.unsubscribe()


def _size(message: Msg) -> int:
    return len(message.data) + OVERHEAD_BYTES
