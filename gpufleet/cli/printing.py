"""Tables and JSON on standard output."""

import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from gpufleet.cli.terminal import plain
from schemas.units import format_size

Document = dict[str, Any]

ABSENT = "-"
GAP = "  "
NARROWEST_CUT = 9


class Simulated(str):
    """A cell that names simulated hardware. A table marks it, and explains the mark."""


def hardware(name: str, simulated: bool) -> str:
    return Simulated(name) if simulated else name


def labelled(name: str, simulated: bool) -> str:
    """The name of a machine or GPU, outside a table."""
    return f"{name} (simulated)" if simulated else name


def size(value: float | None) -> str:
    return ABSENT if value is None else format_size(value)


def percent(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.0f}%"


def moment(unix_s: float | None, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return ABSENT if unix_s is None else time.strftime(layout, time.localtime(unix_s))


def print_json(document: object) -> None:
    layout = orjson.OPT_INDENT_2 if sys.stdout.isatty() else 0
    text = orjson.dumps(document, option=layout).decode()
    if not text.isascii():
        import json  # orjson leaves C1 control characters as they are, and some terminals obey them

        text = json.dumps(document, indent=2 if layout else None)
    print(text)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """A label and a value on each line. Empty values are left out."""
    shown = [(label, value) for label, value in fields if value not in (None, "")]
    width = max(len(label) for label, _ in shown)
    for label, value in shown:
        print(f"{label:{width}}{GAP}{plain(value)}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    print(*table(headings, rows, width), sep="\n")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], width: int | None) -> list[str]:
    """Lines of aligned cells. To fit in `width`, the widest columns give way first."""
    rows = [headings, *rows]
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    while width and sum(widths) + len(GAP) * (len(widths) - 1) > width and max(widths) > NARROWEST_CUT:
        widths[widths.index(max(widths))] -= 1
    lines = [GAP.join(map(fit_name, row, widths)).rstrip() for row in cells]
    if any(isinstance(value, Simulated) for row in rows for value in row):
        lines.append("* simulated")
    return lines


def _cell(value: object) -> str:
    if value is None or value == "":
        return ABSENT
    return plain(value) + ("*" if isinstance(value, Simulated) else "")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # here, because few tables need it

    return cell_len(text)


def fit_name(text: str, width: int) -> str:
    """Exactly `width` cells. The middle goes, as names tend to differ at their ends."""
    whole, kept = text, min(len(text), width)
    while _width(text) > width:
        kept -= 1
        text = whole[: kept - kept // 2] + "…" + whole[len(whole) - kept // 2 :]
    return text + " " * (width - _width(text))
