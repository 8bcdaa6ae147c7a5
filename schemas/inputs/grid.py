"""The values of a grid, as people write them: `0.1,0.01`, `[64,64],[128,128]`, `"a, b",c` and `0..9`."""

import re
from collections.abc import Iterator
from typing import Any

from gpufleet.schemas.inputs.reader import Text

MAX_RANGE_VALUES = 10_000  # for one key. They are stored one by one, and must fit in a request

_CLOSERS = {"[": "]", "(": ")", "{": "}"}
# A quote opens a string only at the start of a value or of a part of one, so `it's` needs no quoting.
_TOKEN = re.compile(r"""(?<![^\s,:=\[({])("[^"]*"|'[^']*'|["'])|[][(){},]""")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})")
_NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?"
_LIKE_A_RANGE = re.compile(rf"{_NUMBER}( *\.\.+ *{_NUMBER})+")


def parse_values(value: Any) -> list[Any]:
    """One key's values. Numbers become text, as they will in the command.

    A list on the wire is taken as it is, so that reading a stored request again changes nothing.
    """
    if value is None:
        raise ValueError("it has no values; give some, such as [0.1, 0.01] or 0..9")
    values: list[Any] = []
    if isinstance(value, str):
        for item in _split(value) if value.strip() else ():
            values += [item[1:-1]] if _QUOTED.fullmatch(item) else _expanded(item, len(values))
        return values
    for item in value if isinstance(value, list | tuple) else [value]:
        values += _expanded(item, len(values)) if isinstance(item, Text) else [_as_text(item)]
    return values


def check_ranges(grid: Any, limit: int) -> Any:
    """Refuses ranges that multiply past the limit, before all of them are spelt out."""
    elements = 1
    for value in grid.values() if isinstance(grid, dict) else ():
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, str) and _RANGE.search(item) for item in items):
            try:
                elements *= max(len(parse_values(value)), 1)
            except ValueError:
                break  # reading that key will say so, and name it
        if elements > limit:
            raise ValueError(f"its ranges multiply to more than the limit of {limit} elements")
    return grid


def _split(text: str) -> Iterator[str]:
    """Splits at the commas that are outside brackets and quotes."""
    start, awaited = 0, []
    for token in _TOKEN.finditer(text):
        if (mark := token[0]) in _CLOSERS:
            awaited.append(_CLOSERS[mark])
        elif awaited[-1:] == [mark]:
            awaited.pop()
        elif mark == "," and not awaited:
            yield text[start : token.start()].strip()
            start = token.end()
        elif mark in ("]", ")", "}", '"', "'"):
            raise ValueError(f"a {mark} has no partner; if that is meant, put the value in other quotes")
    if awaited:
        raise ValueError(f"a {awaited[-1]} is missing; if that is meant, put the value in quotes")
    yield text[start:].strip()


def _expanded(item: str, before: int) -> list[str]:
    """Expands a range, with zero padding if an end is written like `01`. Other items are kept."""
    if not (found := _RANGE.fullmatch(item)):
        if _LIKE_A_RANGE.fullmatch(item):
            raise ValueError(f"{item!r} is not a range of whole numbers, such as 0..9; list the values")
        return [item]
    first, last = int(found[1]), int(found[2])
    if first > last:
        raise ValueError(f"{item} runs backwards; write {found[2]}..{found[1]}")
    if before + last - first >= MAX_RANGE_VALUES:
        raise ValueError(f"{item} makes more than {MAX_RANGE_VALUES} values; use an array and {{index}}")
    width = max((len(end) for end in found.groups() if re.match(r"-?0.", end)), default=0)
    return [str(number).zfill(width) for number in range(first, last + 1)]


def _as_text(item: Any) -> Any:
    if type(item) in (int, float, bool):
        return str(item).lower()
    if isinstance(item, list) and all(type(part) in (int, float, Text) for part in item):
        text = ",".join(map(str, item))
        return f"[{text}]" if re.fullmatch(rf"({_NUMBER}(,|$))*", text) else item
    return item
