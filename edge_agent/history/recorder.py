"""Records samples as history, and sends the spooled chunks to JetStream whenever NATS is reachable."""

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import nats.errors
import structlog
from nats.aio.client import Client
from nats.js.errors import BadRequestError

from gpufleet.bus import subjects
from gpufleet.edge_agent.history.open_chunks import OpenChunks
from gpufleet.edge_agent.history.spool import Message
from gpufleet.schemas.inputs.config import AgentConfig
from gpufleet.schemas.messages.history import SAMPLES, milliseconds
from gpufleet.schemas.messages.telemetry import Sample

T = TypeVar("T")
Connection = tuple[Client, int]  # a client, and how often it has reconnected

ACK_TIMEOUT_S = 10.0
RETRY_PAUSE_S = 1.0
IN_FLIGHT = 16  # few enough that reports still get through on a slow connection

log = structlog.get_logger()


class Recorder:
    """`link` returns the NATS client, or None while nothing may be sent."""

    def __init__(self, config: AgentConfig, folder: Path, link: Callable[[], Client | None]) -> None:
        self._config = config
        self._folder = folder
        self._link = link
        # One thread does all the disk work, in order, so that a slow disk never delays a report.
        self._disk = ThreadPoolExecutor(1, "history")
        self._spooled = asyncio.Event()
        self._released = False
        self._chunk = 0  # the number of the `history_chunk` span that the last sample fell in
        self._last_sent_on: Connection | None = None

    async def add(
        self, sample: Sample, uptime_s: float, booted_at: float | None, sent_on: Connection | None
    ) -> None:
        """`booted_at` is on the fleet's clock, and None until a leader is heard: samples are held till then.

        `sent_on` is where the sample went out as telemetry, if it did.
        """
        if booted_at is None:
            await self._record(lambda journal: journal.hold(sample, uptime_s))
            return
        if not self._released:
            await self._record(lambda journal: journal.release({sample.boot_id: booted_at}))
            self._released = True
        span_ms = milliseconds(self._config.history_chunk)
        before, self._chunk = self._chunk, milliseconds(sample.time) // span_ms
        due = span_ms < SAMPLES.window_ms and self._chunk != before  # a full window is sealed anyway
        # Readers get the newest rows from telemetry, which has a gap after a disconnect. Flush to fill it.
        mended = sent_on is not None and sent_on != self._last_sent_on
        self._last_sent_on = sent_on
        await self._record(lambda journal: journal.add(sample, flush=mended or due))

    async def send_forever(self) -> None:
        while True:
            self._spooled.clear()
            if batch := await self._on_disk(lambda journal: journal.spool.oldest()):
                await self._send_batch(*batch)
            else:
                await self._spooled.wait()

    def close(self) -> None:
        self._disk.shutdown(wait=False)

    @cached_property
    def _journal(self) -> OpenChunks:
        return OpenChunks(self._folder, self._config.name, self._config.simulate is not None)

    async def _record(self, work: Callable[[OpenChunks], bool]) -> None:
        if await self._on_disk(work):
            self._spooled.set()

    async def _on_disk(self, work: Callable[[OpenChunks], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._disk, lambda: work(self._journal))

    async def _send_batch(self, name: str, messages: list[Message]) -> None:
        for first in range(0, len(messages), IN_FLIGHT):
            sending = messages[first : first + IN_FLIGHT]
            while sending:
                done = await asyncio.gather(*(self._send(*message) for message in sending))
                if sending := [message for message, sent in zip(sending, done, strict=True) if not sent]:
                    await asyncio.sleep(RETRY_PAUSE_S)
        await self._on_disk(lambda journal: journal.spool.remove(name))

    async def _send(self, subject: str, body: bytes) -> bool:
        """False means that it should be sent again."""
        if (client := self._link()) is None:
            return False
        if not subject.startswith(f"{subjects.USAGE}.{subjects.token(self._config.name)}."):
            return True  # drop it: the machine was renamed, and may not publish under its old name
        # JetStream drops a repeat of this id, so a lost ack seldom stores a chunk twice.
        headers = {"Nats-Msg-Id": hashlib.blake2b(body, digest_size=12).hexdigest()}
        try:
            await client.jetstream().publish(subject, body, ACK_TIMEOUT_S, headers=headers)
        except (BadRequestError, nats.errors.MaxPayloadError) as error:  # sending it again cannot help
            log.warning("dropped history that JetStream refuses", subject=subject, cause=str(error))
        except (OSError, ValueError, TypeError, nats.errors.Error):  # TypeError: a reply that is no ack
            return False
        return True
