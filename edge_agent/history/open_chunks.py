"""Saves the chunks that are still being filled, and moves sealed ones to the spool. Not thread-safe.

The file holds a snapshot of the open series, followed by every sample since. Replaying it may seal some rows
a second time, which is harmless because readers drop duplicates. Samples are not synced one by one, so they
survive a crash, but a power cut loses those that the kernel had not yet written.

Samples taken before the fleet's time is known are held in a second file, each with the machine's uptime.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import structlog

from gpufleet.atomic_file import write_atomically
from gpufleet.bus import subjects
from gpufleet.edge_agent.history import chunks
from gpufleet.edge_agent.history.spool import Message, Spool
from gpufleet.schemas.messages.history import MINUTES, SAMPLES, SeriesName, chunk_of, milliseconds
from gpufleet.schemas.messages.telemetry import Sample
from gpufleet.schemas.units import MIB

LENGTH_BYTES = 4
MAX_HELD_BYTES = 32 * MIB

log = structlog.get_logger()


class OpenChunks:
    def __init__(self, folder: Path, machine: str, simulated: bool) -> None:
        self.spool = Spool(folder / "spool")
        self._path = folder / "journal"
        self._held = folder / "held"
        self._machine = machine
        self._simulated = simulated
        self._open: chunks.Open = {}
        self._window: int | None = None  # the snapshot's time window; None if a new snapshot is needed
        self._failing = False
        self._replay()
        with contextlib.suppress(OSError):  # rewrite it: a half-written record would hide all later ones
            write_atomically(self._held, b"".join(map(_frame, self._read_held())))

    def hold(self, sample: Sample, uptime_s: float) -> bool:
        """Keeps a sample until `release`. If that file is full or fails, uses the machine's own time."""
        try:
            self._held.parent.mkdir(parents=True, exist_ok=True)
            with self._held.open("ab") as file:
                file.write(_frame((uptime_s, sample)))
                full = file.tell() > MAX_HELD_BYTES
        except OSError:
            return self.release({}) | self.add(sample)
        return full and self.release({})

    def release(self, booted_at: Mapping[str, float]) -> bool:
        """Adds the held samples, re-dated. `booted_at` has each boot's time on the fleet's clock."""
        spooled = False
        with contextlib.suppress(OSError):
            for uptime_s, sample in self._read_held():
                at = booted_at[sample.boot_id] + uptime_s if sample.boot_id in booted_at else sample.time
                if chunks.is_sound(dated := msgspec.structs.replace(sample, time=at)):
                    spooled |= self.add(dated)
            self._held.unlink()
        return spooled

    def _read_held(self) -> Iterator[tuple[float, Sample]]:
        with contextlib.suppress(ValueError):
            for record in _records(self._held.read_bytes()):
                yield msgspec.msgpack.decode(record, type=tuple[float, Sample])

    def add(self, sample: Sample, *, flush: bool = False) -> bool:
        """Returns whether anything went to the spool. `flush` seals all samples up to this one."""
        sealed = chunks.add(self._open, sample) + (chunks.flush(self._open) if flush else [])
        self._store(sealed)  # first, because the next snapshot no longer has these rows
        window = milliseconds(sample.time) // SAMPLES.window_ms
        try:
            if window == self._window:
                with self._path.open("ab") as file:
                    file.write(_frame(sample))
            else:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path, _frame(list(self._open.items())))
            self._window, self._failing = window, False
        except OSError as error:
            if not self._failing:
                log.warning("cannot write history to disk; a restart would lose the latest", cause=str(error))
            self._window, self._failing = None, True
        return bool(sealed)

    def _replay(self) -> None:
        sealed = []
        # A crash can damage only the last record, so keep everything before the damage. There are no
        # checksums, so check the values too: a flipped bit must not crash the agent at every start.
        with contextlib.suppress(OSError, ValueError):
            records = _records(self._path.read_bytes())
            snapshot = next(records, b"")
            saved = msgspec.msgpack.decode(snapshot, type=list[tuple[SeriesName, chunks.OpenSeries]])
            self._open = {name: series for name, series in saved if chunks.is_whole(series)}
            for record in records:
                if chunks.is_sound(sample := msgspec.msgpack.decode(record, type=Sample)):
                    sealed += chunks.add(self._open, sample)
        self._store(sealed)

    def _store(self, sealed: list[chunks.Sealed]) -> None:
        for tier in (SAMPLES, MINUTES):
            if messages := [self._message(part) for part in sealed if part.tier == tier]:
                self.spool.put(tier, messages)

    def _message(self, sealed: chunks.Sealed) -> Message:
        tier, series, table = sealed
        subject = subjects.usage(self._machine, tier.name, series, table.times_ms[0] // tier.period_ms)
        return subject, msgspec.msgpack.encode(chunk_of(table, self._machine, series, self._simulated))


def _frame(record: object) -> bytes:
    body = msgspec.msgpack.encode(record)
    return len(body).to_bytes(LENGTH_BYTES) + body


def _records(data: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(data):
        start = end + LENGTH_BYTES
        end = start + int.from_bytes(data[end:start])
        yield data[start:end]
