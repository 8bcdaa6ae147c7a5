"""Answers one usage query: from stored minutes, then stored samples, then telemetry for what is newest."""

import asyncio
import contextlib
import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpufleet.bus.streams import SAMPLES_AGE_S, TELEMETRY_AGE_S
from gpufleet.coordinator.usage import series
from gpufleet.coordinator.usage.series import SeriesPlan
from gpufleet.coordinator.usage.stored import StoredUsage
from gpufleet.schemas.messages.history import (
    MINUTE_MS,
    MINUTES,
    SAMPLES,
    Row,
    Table,
    Tier,
    UsageQuery,
    milliseconds,
    readings_of,
    row_of,
)
from gpufleet.schemas.messages.telemetry import Sample
from gpufleet.schemas.messages.views import UsageView

LONG_RANGE_S = 40 * 86400  # a longer range is first cut to what JetStream still keeps
LATEST_CHUNK_S = 7 * 86400  # a chunk's age counts from its arrival, which may be this late


@dataclass
class _MachineRows:
    """One series' rows from one machine."""

    machine: str
    plan: SeriesPlan
    minutes: Table = field(default_factory=Table)
    samples: Table = field(default_factory=Table)
    newest: dict[int, Row] = field(default_factory=dict)  # by time; from telemetry, as no chunk has them yet

    def newest_table(self) -> Table:
        times_ms = sorted(self.newest)
        names = {name for row in self.newest.values() for name in row}
        return Table(times_ms, {name: [self.newest[at].get(name) for at in times_ms] for name in names})

    @property
    def open_from_ms(self) -> int:
        """The first time that the chunks read so far do not cover."""
        ends_ms = [self.plan.start_ms]
        ends_ms += [time_ms + MINUTE_MS for time_ms in self.minutes.times_ms[-1:]]
        ends_ms += [time_ms + 1 for time_ms in self.samples.times_ms[-1:]]
        return max(ends_ms)


async def read_usage(stored: StoredUsage, query: UsageQuery, max_bytes: int, now: float) -> UsageView:
    of_minutes, of_samples = await asyncio.gather(stored.fill(MINUTES), stored.fill(SAMPLES))
    cut_at = _if_missed(query, of_minutes.whole_from(now))
    samples_cut_at = _if_missed(query, of_samples.cut_at)
    if samples_cut_at is not None and samples_cut_at < now - SAMPLES_AGE_S:
        samples_cut_at = None  # they would have expired by now
    if now - query.since > LONG_RANGE_S:
        kept_from = now - of_minutes.age_s - LATEST_CHUNK_S
        query = replace(query, since=min(max(query.since, kept_from), query.until))
    plans = series.plans(query, max_bytes)
    parts = [[_MachineRows(machine, plan) for machine in dict.fromkeys(plan.machines)] for plan in plans]
    by_machine: dict[str, list[_MachineRows]] = {}
    for part in (part for own in parts for part in own if part.plan.start_ms < part.plan.stop_ms):
        by_machine.setdefault(part.machine, []).append(part)
    await asyncio.gather(*(_read_machine(stored, own, now) for own in by_machine.values()))

    shaped = []
    for plan, own in zip(plans, parts, strict=True):
        minutes = series.merge(part.minutes for part in own)
        samples = series.merge(table for part in own for table in (part.samples, part.newest_table()))
        shaped.append(series.shape(plan, minutes, samples))
    return replace(series.view(query, shaped), cut_at=cut_at, samples_cut_at=samples_cut_at)


def _if_missed(query: UsageQuery, cut_at: float | None) -> float | None:
    """The time of a cut, if the query asks for anything from before it."""
    starts = [each.started_at for each in query.instances if each.started_at is not None]
    first = query.since if query.machines or query.gpus else max(query.since, min(starts, default=math.inf))
    return cut_at if cut_at is not None and first < cut_at else None


async def _read_machine(stored: StoredUsage, parts: list[_MachineRows], now: float) -> None:
    # Read chunks before telemetry, which then still has the samples of a chunk that is stored in between.
    await asyncio.gather(*(_read_chunks(stored, part, now) for part in parts))
    kept_from_ms = milliseconds(now - TELEMETRY_AGE_S)
    starts_ms = {part.plan.series: max(part.open_from_ms, kept_from_ms) for part in parts}
    wanting = {part.plan.series: part for part in parts if starts_ms[part.plan.series] < part.plan.stop_ms}

    def take(sample: Sample) -> None:
        if sample.own_clock:  # stamped by the machine's own clock; its chunk will have the corrected time
            return
        with contextlib.suppress(ValueError, OverflowError):  # a reading that is not a finite number
            time_ms = milliseconds(sample.time)
            for name, reading in readings_of(sample):
                if name in wanting and time_ms >= starts_ms[name]:
                    wanting[name].newest[time_ms] = row_of(reading, wanting[name].plan.columns)

    if wanting:
        start_ms = min(starts_ms[name] for name in wanting)
        stop_ms = max(part.plan.stop_ms for part in wanting.values())
        await stored.replay(parts[0].machine, start_ms, stop_ms, take)


async def _read_chunks(stored: StoredUsage, part: _MachineRows, now: float) -> None:
    plan = part.plan

    async def read(tier: Tier, start_ms: int, stop_ms: int) -> Table:
        columns = series.stored_columns(plan, tier)
        tables = await stored.chunks(tier, part.machine, plan.series, columns, start_ms, stop_ms)
        return series.merge(tables)

    async def read_minutes(stop_ms: int) -> None:
        minutes = await read(MINUTES, plan.start_ms, stop_ms)
        part.minutes = minutes.between(plan.start_ms - MINUTE_MS + 1, stop_ms)

    if plan.minutes_suffice:
        await read_minutes(plan.stop_ms)
    start_ms = part.open_from_ms
    kept_from_ms = milliseconds(now - SAMPLES_AGE_S) - SAMPLES.window_ms
    samples = await read(SAMPLES, max(start_ms, kept_from_ms), plan.stop_ms)
    part.samples = samples.between(start_ms, plan.stop_ms)
    if not plan.minutes_suffice:
        # Minutes stand in for the samples that have expired.
        times_ms = part.samples.times_ms
        first_ms = times_ms[0] // MINUTE_MS * MINUTE_MS if times_ms else plan.stop_ms
        if first_ms > plan.start_ms:
            await read_minutes(first_ms)
