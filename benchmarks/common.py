"""What the benchmarks share: a temporary fleet, meters, percentiles and verdicts."""

import contextlib
import math
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.fleet import Fleet
from tests.support.waiting import until

SLOTS = 8


@contextlib.contextmanager
def scratch(mode=0o755):
    with tempfile.TemporaryDirectory(prefix="gpufleet-bench-") as folder:
        Path(folder).chmod(mode)
        yield Path(folder)


@contextlib.contextmanager
def temporary_fleet(*arguments, **options):
    with scratch(0o700) as folder, Fleet(folder, *arguments, **options) as fleet:
        yield fleet


def summary(samples, digits=2):
    """Nearest-rank percentiles, so below 100 samples p99 is the maximum."""
    ordered = sorted(samples)
    figures = {
        "min": ordered[0],
        "p50": statistics.median(ordered),
        "p99": ordered[math.ceil(0.99 * len(ordered)) - 1],
    }
    return {"n": len(ordered)} | {name: round(value, digits) for name, value in figures.items()}


class Stamp:
    """A task whose first action is to write the time. Any account can write in `folder`."""

    def __init__(self, folder):
        self._file = folder / str(time.time_ns())
        self.command = ["/bin/sh", "-c", f"date +%s%N > {self._file}"]

    def seconds_since(self, began_ns):
        written = until(lambda: self._file.exists() and self._file.read_text(), 300, "a task to start")
        return (int(written) - began_ns) / 1e9


def cpu_seconds(roles):
    """What each role's processes have used, without their children. /proc would count in steps of 10 ms."""
    return {
        role: sum(time.clock_gettime(~process.pid << 3 | 2) for process in group)  # as clock_getcpuclockid
        for role, group in roles.items()
    }


def pss_mib(roles):
    return {role: sum(p.memory_full_info().pss for p in group) / 2**20 for role, group in roles.items()}


def growth(before, after, scale=1):
    return {role: (after[role] - before[role]) * scale for role in before}


def medians(rounds, digits=2):
    """Of each key, over the rounds."""
    return {key: round(statistics.median(each[key] for each in rounds), digits) for key in rounds[0]}


def in_turn(names, round_number):
    """Every other round goes backwards, so that a drift of the machine favours nobody."""
    return list(names)[:: -1 if round_number % 2 else 1]


def verdict(figures, *, at_least=-math.inf, at_most=math.inf):
    """Judges the median of the rounds' figures."""
    median = statistics.median(figures)
    return {
        "median": round(median, 3),
        "rounds": [round(figure, 3) for figure in figures],
        "target": f"at most {at_most}" if at_most < math.inf else f"at least {at_least}",
        "holds": at_least <= median <= at_most,
    }


def ratios(ours, theirs):
    return [mine / other for mine, other in zip(ours, theirs, strict=True)]
