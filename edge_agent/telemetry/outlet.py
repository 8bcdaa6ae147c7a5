"""Publishes each sample as telemetry, and adds it to history once the fleet's time is known."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import msgspec
import nats.errors
from nats.aio.client import Client

from gpufleet.bus import subjects
from gpufleet.bus.connection import publish
from gpufleet.edge_agent.boot_clock import since_boot_s
from gpufleet.edge_agent.history.recorder import Recorder
from gpufleet.schemas.inputs.config import AgentConfig
from gpufleet.schemas.messages.history import SAMPLES, milliseconds
from gpufleet.schemas.messages.telemetry import Sample


class SampleOutlet:
    """`link` returns the NATS client, or None while nothing may be sent."""

    def __init__(self, config: AgentConfig, history: Path, link: Callable[[], Client | None]) -> None:
        self.recorder = Recorder(history, config.name, config.simulate is not None, link)
        self._link = link
        self._span_ms = milliseconds(config.history_chunk)
        self._released = False
        self._chunk = 0  # the number of the `history_chunk` span that the last sample fell in
        self._last_sent_on: tuple[Client, int] | None = None

    async def send(self, sample: Sample, booted_at: float | None) -> None:
        """`booted_at` is on the fleet's clock, and None until a leader is heard."""
        sent_on, taken_s = None, since_boot_s()
        if client := self._link():
            with contextlib.suppress(OSError, nats.errors.Error):
                await publish(client, subjects.telemetry(sample.machine), msgspec.msgpack.encode(sample))
                sent_on = (client, client.stats["reconnects"])
        if booted_at is None:
            await self.recorder.hold(sample, taken_s)
            return
        if not self._released:
            await self.recorder.release(sample.boot_id, booted_at)
            self._released = True
        before, self._chunk = self._chunk, milliseconds(sample.time) // self._span_ms
        due = self._span_ms < SAMPLES.window_ms and self._chunk != before  # a full window is sealed anyway
        # Readers get the newest rows from telemetry, which has a gap after a disconnect. Flush to fill it.
        mended = sent_on is not None and sent_on != self._last_sent_on
        self._last_sent_on = sent_on
        await self.recorder.add(sample, flush=mended or due)
