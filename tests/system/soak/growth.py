"""Samples what each process holds and etcd's size, and judges whether any of it keeps growing."""

import asyncio
import contextlib
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import psutil

from gpufleet.coordinator.etcd.client import Etcd, EtcdError
from gpufleet.schemas.units import MIB
from tests.system.soak.site import ETCDS

INTERVAL_S = 2.0
WARM_UP_SHARE = 1 / 3  # of the run: the time for every retention to fill
LIFE_WARM_UP_S = 60.0
MIN_SPAN_S = 360.0  # so that each third holds a whole round of compaction


class Series(NamedTuple):
    name: str
    role: str
    life: int  # a restart begins a new series
    measure: str  # memory, files, data (what etcd has in use) or file (what that takes on disk)


class Trend(NamedTuple):
    series: Series
    span_s: float
    thirds: tuple[float, float, float]  # the median of each

    @property
    def grows(self):
        """A leak rises from each third to the next. A single step, or noise, does not."""
        first, middle, last = self.thirds
        return min(middle - first, last - middle) > allowance(self.series, first)


def allowance(series, level):
    if series.measure == "files":
        return 2
    if series.measure == "memory" and series.role not in ("etcd", "nats"):
        return max(MIB / 2, 0.02 * level)
    # Go's collector lets a heap swing to twice its live size, and etcd's data rises and falls with the load.
    return max(MIB / 2, 0.1 * level)


def trends(samples, length_s):
    """Of each series that lasted long enough. Samples are (seconds into the run, value)."""
    found = []
    for series, points in samples.items():
        begin_s = max(length_s * WARM_UP_SHARE, points[0][0] + LIFE_WARM_UP_S)
        span_s = min(points[-1][0], length_s) - begin_s
        if span_s >= MIN_SPAN_S:
            parts = [[v for at_s, v in points if (at_s - begin_s) // (span_s / 3) == n] for n in range(3)]
            found.append(Trend(series, span_s, tuple(map(statistics.median, parts))))
    return found


def can_judge(length_s):
    return length_s * (1 - WARM_UP_SHARE) >= MIN_SPAN_S + 10 * INTERVAL_S


def breaches(samples, length_s):
    found = trends(samples, length_s)
    unjudged = {(s.role, s.measure) for s in samples} - {(t.series.role, t.series.measure) for t in found}
    return [
        *(f"{t.series.name}'s {t.series.measure} keeps growing: {describe(t)}" for t in found if t.grows),
        *(
            f"no {role} lived long enough for its {measure} to be judged"
            for role, measure in sorted(unjudged)
            if can_judge(length_s)
        ),
    ]


def describe(trend):
    if trend.series.measure == "files":
        return " ".join(f"{value:.0f}" for value in trend.thirds)
    return " ".join(f"{value / MIB:.1f}" for value in trend.thirds) + " MiB"


class Sampler:
    def __init__(self, site):
        self.samples = defaultdict(list)
        self._site = site
        self._began = time.monotonic()

    async def run(self):
        await asyncio.gather(self._watch_processes(), *map(self._watch_etcd, ETCDS))

    def table(self):
        rows = ((at_s, *series, value) for series, points in self.samples.items() for at_s, value in points)
        return "".join("\t".join(map(str, row)) + "\n" for row in rows)

    def _add(self, series, value):
        self.samples[series].append((round(time.monotonic() - self._began, 1), value))

    async def _watch_processes(self):
        while True:
            for daemon in [daemon for daemon in self._site.daemons.values() if daemon.runs]:
                with contextlib.suppress(psutil.Error):
                    process, who = (
                        psutil.Process(daemon.process.pid),
                        (daemon.name, daemon.role, daemon.lives),
                    )
                    memory = process.memory_info()
                    self._add(Series(*who, "memory"), memory.rss - memory.shared)  # less the mapped files
                    self._add(Series(*who, "files"), process.num_fds())
            await asyncio.sleep(INTERVAL_S)

    async def _watch_etcd(self, host):
        """A member's data outlasts its restarts, so it makes one series."""
        async with contextlib.aclosing(_sizes(Etcd([self._site.etcd_endpoint(host)]))) as sizes:
            async for state in sizes:
                self._add(Series(host, "etcd", 0, "data"), state.size_in_use)
                self._add(Series(host, "etcd", 0, "file"), state.size)


async def _sizes(etcd):
    try:
        while True:
            with contextlib.suppress(EtcdError):
                yield (await etcd.describe())[0]
            await asyncio.sleep(INTERVAL_S)
    finally:
        await etcd.close()
