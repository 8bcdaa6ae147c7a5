"""Lets messages gather in the socket, for a client to which waking costs more than a message does."""

import asyncio
from typing import Any

from nats.aio.client import DEFAULT_BUFFER_SIZE, Client
from nats.protocol.parser import Parser


class PacedParser(Parser):
    """After a read that left nothing waiting, the next comes `pause_s` later. A backlog is not held up."""

    pause_s = 0.0

    async def parse(self, data: bytes = b"") -> Any:
        await super().parse(data)
        if self.pause_s and len(data) < DEFAULT_BUFFER_SIZE:
            writer = getattr(self.nc._transport, "_bare_io_writer", None)
            if writer is not None and writer.transport.is_reading():
                writer.transport.pause_reading()
                asyncio.get_running_loop().call_later(self.pause_s, writer.transport.resume_reading)


def pace(client: Client, pause_s: float) -> None:
    assert isinstance(client._ps, PacedParser)
    client._ps.pause_s = pause_s
