"""The arithmetic of `gpufleet report`: who held which GPU when, how busy it was, and what it drew. No I/O.

Time without a reading is booked, but neither used nor idle.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct

from gpufleet.schemas.messages.views import ENDED, InstanceUsage, InstanceView, JobView, MachineView, Series

MINUTE_S, HOUR_S = 60.0, 3600.0
JOULES_PER_KWH = 3.6e6

Grouping = Literal["user", "job", "pool", "model", "model-id"]
KEYS: dict[Grouping, tuple[str, ...]] = {
    "user": ("user",),
    "job": ("job", "name", "user"),
    "pool": ("pool",),
    "model": ("model",),
    "model-id": ("model_id",),
}


class TimeSpan(NamedTuple):
    start: float
    end: float


class Step(NamedTuple):
    """A point of a series, with the time that it stands for."""

    start: float
    end: float
    value: float | None


class Holding(Struct, kw_only=True):
    """One instance's hold on one GPU. Amounts are in GPU-seconds, so a quarter of a card counts a quarter."""

    job: str
    name: str
    user: str
    model_id: str | None
    machine: str
    index: int | None  # None if it is not known which card an earlier attempt had
    pool: str | None
    model: str | None
    simulated: bool
    share: float
    spans: list[TimeSpan]
    booked_s: float
    measured_s: float  # the part of `booked_s` that has a reading of utilization
    used_s: float
    metered_s: float = 0.0  # the part that has a reading of power
    joules: float = 0.0


class Figures(Struct, kw_only=True):
    """A figure with no readings at all is null. `utilization` is a percentage of the measured time."""

    booked_gpu_hours: float
    used_gpu_hours: float | None
    idle_gpu_hours: float | None
    unmeasured_gpu_hours: float
    utilization: float | None
    energy_kwh: float | None
    unmetered_gpu_hours: float
    simulated: bool


class Row(NamedTuple):
    key: dict[str, str | None]
    figures: Figures


def steps_of(series: Series, step_s: float) -> list[Step]:
    """Steps are aligned to the Unix epoch, though the first point may carry the range's start time.

    Where a full stream has dropped the samples, there is a point for each minute, whatever the step.
    """
    times = [at for at, _ in series]
    steps = []
    for (at, value), following in zip_longest(series, times[1:]):
        is_minute = at % MINUTE_S == 0 and following == at + MINUTE_S
        steps.append(Step(at, following if is_minute else (at // step_s + 1) * step_s, value))
    return steps


def integrate(steps: Sequence[Step], spans: Iterable[TimeSpan]) -> tuple[float, float]:
    """The seconds of the spans that have a reading, and the sum of reading times seconds."""
    seconds = total = 0.0
    for span in spans:
        for at in range(bisect_right(steps, span.start, key=attrgetter("end")), len(steps)):
            start, end, value = steps[at]
            if start >= span.end:
                break
            if value is not None:
                overlap_s = min(end, span.end) - max(start, span.start)
                seconds, total = seconds + overlap_s, total + overlap_s * value
    return seconds, total


def within(period: TimeSpan, start: float | None, end: float | None) -> list[TimeSpan]:
    """The part of the period from `start` to `end`, if there is one. With no `end`, it still goes on."""
    if start is None:
        return []
    span = TimeSpan(max(start, period.start), period.end if end is None else min(end, period.end))
    return [span] if span.start < span.end else []


def earlier_spans(steps: Sequence[Step], period: TimeSpan, latest_start: float | None) -> list[TimeSpan]:
    """When the earlier attempts ran. The API lacks their times, so samples stand in."""
    before = period.end if latest_start is None else latest_start
    spans: list[TimeSpan] = []
    for start, end, _ in steps:
        if start >= before:
            break
        if spans and spans[-1].end == start:
            spans[-1] = TimeSpan(spans[-1].start, min(end, before))
        elif latest_start is None or end <= before:  # else the samples may all be the latest attempt's
            spans.append(TimeSpan(start, end))
    return [part for span in spans for part in within(period, *span)]


def holdings_of(
    job: JobView,
    instance: InstanceView,
    usage: InstanceUsage | None,
    machines: Mapping[str, MachineView],
    period: TimeSpan,
) -> list[Holding]:
    steps = steps_of(usage.gpu_utilization, usage.step) if usage and usage.step else []
    stays: list[tuple[str, Sequence[int | None], list[TimeSpan]]] = []
    if instance.machine is not None:
        ended_at = instance.ended_at if instance.state in ENDED else None
        stays.append((instance.machine, instance.gpus, within(period, instance.started_at, ended_at)))
    if instance.earlier:
        end = TimeSpan(period.start, min(period.end, instance.ended_at or period.end))
        spans = earlier_spans(steps, end, instance.started_at)
        stays.append((instance.earlier[-1].machine, _earlier_gpus(job, instance), spans))

    holdings = []
    for name, indexes, spans in stays:
        machine = machines.get(name)
        held_s = sum(end - start for start, end in spans)
        measured_s, percent_s = integrate(steps, spans)
        for index in indexes if spans else ():
            model, share = _card(machine, index, job.request.vram)
            # A per-process reading is already relative to the whole card, so only a card's is scaled.
            weight = share if usage and usage.gpu_device_wide else 1.0
            holding = Holding(
                job=job.id,
                name=job.name,
                user=job.user,
                model_id=job.model_id,
                machine=name,
                index=index,
                pool=machine.pool if machine else job.request.pool,
                model=model,
                simulated=machine.simulated if machine else instance.simulated,
                share=share,
                spans=spans,
                booked_s=held_s * share,
                measured_s=measured_s * share,
                used_s=percent_s / 100 * weight,
            )
            holdings.append(holding)
    return holdings


def _earlier_gpus(job: JobView, instance: InstanceView) -> Sequence[int | None]:
    """A service restarts on the cards that it has. A task's retry is placed anew."""
    if job.kind == "service" and all(each.machine == instance.machine for each in instance.earlier):
        return instance.gpus
    asked = sum(ask.count for ask in job.request.gpus) or int(job.request.vram is not None)
    if job.request.span:
        asked = round(asked / max(job.totals.instances, 1))
    return [None] * (len(instance.gpus) or asked)


def _card(machine: MachineView | None, index: int | None, vram: int | None) -> tuple[str | None, float]:
    """Its model, and the part of it that is booked: the whole, if the card's size is not known."""
    kinds = {(g.model, g.memory_total) for g in machine.gpus if index in (None, g.index)} if machine else ()
    if machine is None or len(kinds) != 1:
        return None, 1.0
    [(model, memory)] = kinds
    return model, min(vram / (memory or machine.memory), 1.0) if vram else 1.0


def meter(holding: Holding, power: Sequence[Step]) -> None:
    """Adds to the holding its share of the energy that the card drew while it was held."""
    seconds, joules = integrate(power, holding.spans)
    holding.metered_s, holding.joules = seconds * holding.share, joules * holding.share


def figures_of(holdings: Sequence[Holding]) -> Figures:
    def total(name: str) -> float:
        return float(sum(map(attrgetter(name), holdings)))

    def hours(seconds: float) -> float:
        return round(max(seconds, 0.0) / HOUR_S, 6)

    booked_s, measured_s, used_s, metered_s = map(total, ("booked_s", "measured_s", "used_s", "metered_s"))
    idle_s = sum(max(each.measured_s - each.used_s, 0.0) for each in holdings)
    return Figures(
        booked_gpu_hours=hours(booked_s),
        used_gpu_hours=hours(used_s) if measured_s else None,
        idle_gpu_hours=hours(idle_s) if measured_s else None,
        unmeasured_gpu_hours=hours(booked_s - measured_s),
        utilization=round(100 * used_s / measured_s, 1) if measured_s else None,
        energy_kwh=round(total("joules") / JOULES_PER_KWH, 6) if metered_s else None,
        unmetered_gpu_hours=hours(booked_s - metered_s),
        simulated=any(each.simulated for each in holdings),
    )


def rows_of(holdings: Iterable[Holding], by: Grouping, most: str = "booked_gpu_hours") -> list[Row]:
    """One row for each group, with the largest of the figure named `most` first."""
    groups: dict[tuple[str | None, ...], list[Holding]] = {}
    for holding in holdings:
        groups.setdefault(tuple(getattr(holding, name) for name in KEYS[by]), []).append(holding)
    rows = [Row(dict(zip(KEYS[by], key, strict=True)), figures_of(own)) for key, own in groups.items()]
    return sorted(rows, key=lambda row: (-(getattr(row.figures, most) or 0), *map(str, row.key.values())))


def idle_holders(holdings: Iterable[Holding], count: int) -> list[Row]:
    return [row for row in rows_of(holdings, "job", "idle_gpu_hours")[:count] if row.figures.idle_gpu_hours]
