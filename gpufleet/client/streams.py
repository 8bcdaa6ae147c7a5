"""A TCP connection to a port of a running instance, through the bus and its agent. It needs no leader.

Each direction has one request open at a time, and a request names its offset, so any can be repeated.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

from gpufleet.bus.background import in_background
from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import Unreachable
from gpufleet.client.agent import AsyncAgent
from gpufleet.client.values import new_request_id
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.agent_api import STREAM_PATIENCE_S, InputTaken

T = TypeVar("T")

WRITE_BYTES = 128 * 1024  # in base64, this fits a request
SMALL_BYTES = 1024  # a write of this size does not queue behind uploads
MAX_UPLOADS = 2
WAIT_S = 3.0  # short, because a request that was lost is only repeated after its wait
CLOSE_S = 1.0
# An agent drops a user's requests beyond 1,000 a second, and the user's other commands need some.
REQUESTS_PER_S = 600
BURST_S = 0.5


class Streams:
    """Opens streams to the instances on one machine, and keeps their requests within its agent's limits."""

    def __init__(self, fleet: Requester, machine: str) -> None:
        self.agent = AsyncAgent(fleet, machine)
        self.uploads = asyncio.Semaphore(MAX_UPLOADS)
        self._fleet = fleet
        self._spent_until = 0.0

    @contextlib.asynccontextmanager
    async def open(self, instance: str, port: int) -> AsyncIterator["Stream"]:
        """Leaving the block resets the connection, unless both directions have ended."""
        await self._pace()
        opened = await self.agent.stream_open(instance=instance, port=port, request_id=new_request_id())
        stream = Stream(self, opened.stream)
        try:
            async with in_background(stream.keep_open()):
                yield stream
        finally:
            with contextlib.suppress(FleetError, TimeoutError):  # then the agent closes it later
                await self._pace()
                async with asyncio.timeout(CLOSE_S):
                    await self.agent.stream_close(stream=opened.stream)

    async def ask(self, request: Callable[[], Awaitable[T]]) -> T:
        """Repeats the request for as long as the agent would keep its stream."""
        deadline = time.monotonic() + STREAM_PATIENCE_S
        while True:
            await self._pace()
            try:
                return await request()
            except Unreachable:
                if self._fleet.client.is_closed or time.monotonic() > deadline:
                    raise

    async def _pace(self) -> None:
        now = time.monotonic()
        self._spent_until = max(self._spent_until, now) + 1 / REQUESTS_PER_S
        if (early_s := self._spent_until - now - BURST_S) > 0:
            await asyncio.sleep(early_s)


class Stream:
    """One task may read while another writes. A FleetError means that the connection is lost."""

    def __init__(self, streams: Streams, name: str) -> None:
        self._streams = streams
        self._read = partial(streams.agent.stream_read, stream=name, wait=WAIT_S)
        self._write = partial(streams.agent.stream_write, stream=name)
        self._received = self._sent = 0

    async def read(self) -> bytes:
        """The next bytes. Empty once the instance has closed its side."""
        while True:
            chunk = await self._streams.ask(partial(self._read, offset=self._received))
            self._received = chunk.next
            if chunk.data or chunk.ended:
                return chunk.data

    async def write(self, data: bytes) -> bool:
        """Returns once the machine has taken all of it, or with False if the instance accepts no more."""
        start = self._sent
        while part := data[self._sent - start :][:WRITE_BYTES]:
            end = self._sent + len(part)
            async with self._streams.uploads if len(part) > SMALL_BYTES else contextlib.nullcontext():
                taken = await self._send(part)
            if taken.closed:
                return False
            self._sent = taken.next
            if self._sent < end:  # wait with no data, so that other streams can upload meanwhile
                await self._send(wait_s=WAIT_S)
        return True

    async def end_writing(self) -> None:
        await self._send(last=True)

    async def keep_open(self) -> None:
        """A caller that is slow to read sends no requests, and the agent would think that it has gone."""
        while True:
            await asyncio.sleep(STREAM_PATIENCE_S / 4)
            await self._send()

    async def _send(self, data: bytes = b"", *, last: bool = False, wait_s: float = 0) -> InputTaken:
        request = partial(self._write, offset=self._sent, data=data, last=last, wait=wait_s)
        return await self._streams.ask(request)
