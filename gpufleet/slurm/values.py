"""Parsers for the values of Slurm's options. Each raises ValueError with what was expected."""

import math
import re
import signal
from collections.abc import Mapping
from typing import NamedTuple

from gpufleet.schemas.inputs.array import indexes_in, parse_array

MAX_INDEX = 4_000_000  # Slurm's own limit
_MEGABYTES = {"k": 1 / 1024, "": 1, "m": 1, "g": 1024, "t": 1024**2}
_NUMBER = "[0-9]{1,9}"


def whole(text: str) -> int:
    if not re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def count(text: str) -> int:
    if not (number := whole(text)):
        raise ValueError("it must be at least 1")
    return number


def node_range(text: str) -> tuple[int, int]:
    least, _, most = text.partition("-")
    if count(least) > count(most or least):
        raise ValueError(f"{text!r} ends before it starts")
    return int(least), int(most or least)


def seconds(text: str) -> int | None:
    """A time limit, rounded up to minutes. None means no limit."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return None
    if not (found := re.fullmatch(rf"(?:({_NUMBER})-)?({_NUMBER}(?::{_NUMBER}){{0,2}})", text)):
        raise ValueError(f"{text!r} is not a time, such as 90, 12:00:00 or 3-00")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    total = int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(total / 60) * 60 or None


def megabytes(text: str) -> int:
    if not (found := re.fullmatch(rf"({_NUMBER})(?:([kmgt])b?)?", text.lower())):
        raise ValueError(f"{text!r} is not a size, such as 4000 or 16G")
    return math.ceil(int(found[1]) * _MEGABYTES[found[2] or ""])


def gpus(text: str) -> dict[str, int]:
    """`[MODEL:]N,...` as counts by model."""
    counts: dict[str, int] = {}
    for item in text.split(","):
        if not (found := re.fullmatch(rf"(?:([^:]+):)?({_NUMBER})", item)):
            raise ValueError(f"{item!r} is not N or MODEL:N")
        counts[found[1] or "any"] = counts.get(found[1] or "any", 0) + int(found[2])
    return {model: number for model, number in counts.items() if number}


def gres(text: str) -> dict[str, int]:
    if text.lower() == "none":
        return {}
    items = []
    for item in text.split(","):
        kind, _, rest = item.removeprefix("gres:").removeprefix("gres/").partition(":")
        if kind != "gpu":
            raise ValueError(f"gpufleet books only the resource gpu, and not {kind!r}")
        items.append(rest if re.fullmatch(r"(.*:)?[0-9]+", rest) else f"{rest or 'any'}:1")
    return gpus(",".join(items))


class Array(NamedTuple):
    indexes: str  # as the key `array` takes them
    max_parallel: int | None


def array(text: str) -> Array:
    ranges, percent, limit = text.partition("%")
    ranges = ranges.strip("[]")
    indexes = parse_array(f"{ranges}-{ranges}" if ranges.isdecimal() else ranges)  # one number is no count
    if not isinstance(indexes, str):
        raise ValueError(f"{text!r} is not a list of indexes, such as 0-15, 1,3,8 or 1-9:2%4")
    if indexes_in(indexes).ranges[-1][-1] > MAX_INDEX:
        raise ValueError(f"the highest index is {MAX_INDEX}")
    return Array(indexes, whole(limit) or None if percent else None)


class Signal(NamedTuple):
    name: str
    before_s: int
    to_shell: bool


def signal_before(text: str) -> Signal:
    if not (found := re.fullmatch(r"(?:([BR]{1,2}):)?(?:SIG)?(\w+)(?:@([0-9]{1,5}))?", text.upper())):
        raise ValueError(f"{text!r} is not [B:]SIGNAL[@SECONDS], such as B:USR1@120")
    try:
        number = signal.Signals(int(found[2])) if found[2].isdigit() else signal.Signals[f"SIG{found[2]}"]
    except (KeyError, ValueError):
        raise ValueError(f"{found[2]!r} is not a signal") from None
    return Signal(number.name.removeprefix("SIG"), int(found[3] or 60), "B" in (found[1] or ""))


def dependencies(text: str) -> dict[str, list[str]]:
    """As the keys `after_ok` and `after_any`."""
    if "?" in text:
        raise ValueError("gpufleet waits for all of the jobs, and cannot wait for any one")
    keys: dict[str, list[str]] = {}
    for item in filter(None, text.split(",")):
        kind, *jobs = f"afterany:{item}".split(":") if item.isdigit() else item.split(":")
        if kind not in ("afterok", "afterany"):
            raise ValueError(f"gpufleet has afterok and afterany, and not {kind!r}")
        if not jobs or not all(re.fullmatch(r"[0-9]+", job) for job in jobs):
            raise ValueError(f"{item!r} is not {kind}:JOB[:JOB...], with the ids of whole jobs")
        keys.setdefault(f"after_{kind[5:]}", []).extend(jobs)
    return keys


class Export(NamedTuple):
    everything: bool
    assigned: dict[str, str]
    passed_on: dict[str, str]


def export(text: str, environment: Mapping[str, str]) -> Export:
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
    pairs = [item.split("=", 1) for item in items if "=" in item]
    if any(not name for name, _ in pairs):
        raise ValueError("a variable needs a name before its =")
    return Export(
        any(item.upper() == "ALL" for item in items),
        {name: re.sub(r"""^(["'])(.*)\1$""", r"\2", value) for name, value in pairs},
        {name: environment[name] for name in items if name in environment},
    )


def is_cyclic(distribution: str) -> bool:
    """Only the first level, across machines, decides a task's rank."""
    across = re.split("[:,]", distribution.lower())[0]
    if across not in ("*", "block", "cyclic", "nopack"):
        raise ValueError(f"gpufleet has the distributions block and cyclic, and not {across!r}")
    return across == "cyclic"


def gpus_bound(binding: str) -> int | None:
    """How many GPUs a task sees: a number, 0 for all of its step's, or None for the default."""
    binding = binding.removeprefix("verbose").removeprefix(",")
    if found := re.fullmatch(rf"per_task:({_NUMBER})|single:(1)", binding):
        return count(found[1] or found[2])
    if binding not in ("", "none", "closest"):
        raise ValueError(f"gpufleet has none, closest, single:1 and per_task:N, and not {binding!r}")
    return 0 if binding == "none" else None


def appends(mode: str) -> bool:
    if mode[:1].lower() not in ("a", "t"):
        raise ValueError(f"{mode!r} is neither append nor truncate")
    return mode[:1].lower() == "a"
