"""Packs a machine's samples into chunks of history. No I/O; the same samples give the same chunks."""

from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct, field

from gpufleet.schemas.messages import history
from gpufleet.schemas.messages.history import MINUTES, SAMPLES, Row, SeriesName, Table, Tier
from gpufleet.schemas.messages.telemetry import Sample

MAX_CHUNK_ROWS = 2000  # keeps a chunk well under NATS's message limit, however short the interval
MAX_VALUE = 2**62  # so that the difference of any two values fits a msgpack integer


class Sealed(NamedTuple):
    """Rows that will not change any more, and are ready to be stored as one chunk."""

    tier: Tier
    series: SeriesName
    table: Table


class OpenSeries(Struct):
    """A series' rows in the current window of each tier."""

    samples: Table = field(default_factory=Table)
    sealed_rows: int = 0  # sealed rows stay in `samples`, so that each minute is summarized once, in full
    minutes: Table = field(default_factory=Table)


Open = dict[SeriesName, OpenSeries]


def add(open_series: Open, sample: Sample) -> list[Sealed]:
    """Adds a sample to `open_series`, and returns what that seals. A series absent from it has ended."""
    time_ms = history.milliseconds(sample.time)
    rows = _rows(sample)
    sealed = []
    for name, series in list(open_series.items()):
        last_ms = series.samples.times_ms[-1]
        # Times must rise within a chunk, so the series starts again if the clock was set back.
        ended = name not in rows or time_ms <= last_ms
        if ended or not _same_window(SAMPLES, last_ms, time_ms):
            sealed += _seal_samples(name, series)
            _roll_up(series)
        if ended or not _same_window(MINUTES, last_ms, time_ms):
            sealed.append(Sealed(MINUTES, name, series.minutes))
            del open_series[name]
    for name, row in rows.items():
        series = open_series.setdefault(name, OpenSeries())
        series.samples.append(time_ms, row)
        if len(series.samples.times_ms) - series.sealed_rows >= MAX_CHUNK_ROWS:
            sealed += _seal_samples(name, series)
    return sealed


def flush(open_series: Open) -> list[Sealed]:
    """Seals the samples so far, without waiting for their window to end."""
    return [sealed for name, series in open_series.items() for sealed in _seal_samples(name, series)]


def is_whole(series: OpenSeries) -> bool:
    """Whether a series that was read from disk is consistent enough to be extended and sealed."""
    samples, minutes = series.samples, series.minutes
    if not samples.times_ms or not 0 <= series.sealed_rows <= len(samples.times_ms):
        return False
    first_minute_ms = samples.times_ms[0] // history.MINUTE_MS * history.MINUTE_MS
    return (
        _rise([*minutes.times_ms, first_minute_ms])
        and _rise(samples.times_ms)
        and all(len(c) == len(table.times_ms) for table in (samples, minutes) for c in table.columns.values())
    )


def is_sound(sample: Sample) -> bool:
    """Whether a sample that was read from disk has numbers that a chunk can hold."""
    try:
        values = [value for row in _rows(sample).values() for value in row.values() if value]
        return all(abs(value) < MAX_VALUE for value in (history.milliseconds(sample.time), *values))
    except (ValueError, OverflowError):  # not a number, or infinite
        return False


def _rise(times_ms: list[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise([-MAX_VALUE, *times_ms, MAX_VALUE]))


def _rows(sample: Sample) -> dict[SeriesName, Row]:
    readings = history.readings_of(sample)
    return {name: history.row_of(reading, history.COLUMNS[name[0]]) for name, reading in readings}


def _same_window(tier: Tier, one_ms: int, other_ms: int) -> bool:
    return one_ms // tier.window_ms == other_ms // tier.window_ms


def _seal_samples(name: SeriesName, series: OpenSeries) -> list[Sealed]:
    fresh = series.samples.rows(series.sealed_rows)
    series.sealed_rows = len(series.samples.times_ms)
    return [Sealed(SAMPLES, name, fresh)] if fresh.times_ms else []


def _roll_up(series: OpenSeries) -> None:
    series.minutes.extend(history.minutes_of(series.samples))
    series.samples, series.sealed_rows = Table(), 0
