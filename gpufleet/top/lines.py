"""Lines of styled text, cut to a width. All text passes through `span`, which escapes control codes."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from gpufleet.console.terminal import plain
from gpufleet.top.styles import FAINT

FULL, EMPTY = "■", "·"
LEVELS = "▁▂▃▄▅"
AS_ASCII = str.maketrans(f"{FULL}{EMPTY}{LEVELS}○─…°↑↓", "#.12345o-~ ^v")


class Span(NamedTuple):
    text: str
    style: str


Line = list[Span]


class Column(NamedTuple):
    """A column of width 0 is hidden."""

    title: str
    width: int
    right: bool = False


class Pane(NamedTuple):
    """The part of the screen that scrolls. `draw` is called only for the visible rows."""

    heading: Line
    rows: int
    draw: Callable[[int], Line]
    when_empty: str
    draw_first: Callable[[int], Line] | None = None  # when scrolled, draws the top row's machine title


def span(text: object, style: str = "") -> Line:
    return [Span(plain(text), style)]


def text_of(line: Line) -> str:
    return "".join(each.text for each in line)


def width_of(line: Line) -> int:
    return sum(cell_len(each.text) for each in line)


def joined(parts: Iterable[Line], gap: str = "  ") -> Line:
    line: Line = []
    for part in filter(None, parts):
        line += span(gap) + part if line else part
    return line


def fit(line: Line, width: int, right: bool = False) -> Line:
    """Exactly `width` cells."""
    if (spare := width - width_of(line)) >= 0:
        return span(" " * spare) + line if right else line + span(" " * spare)
    kept: Line = []
    for text, style in line if width > 0 else ():
        if cell_len(text) >= width:
            return [*kept, Span(set_cell_size(text, width - 1) + "…", style)]
        kept.append(Span(text, style))
        width -= cell_len(text)
    return kept


def ends(left: Line, right: Line, width: int, filler: str = " ") -> Line:
    """The right end is left out if there is no room for both."""
    if width_of(left) + width_of(right) > width:
        right = []
    return fit(left + span(filler * (width - width_of(left) - width_of(right)), FAINT) + right, width)


def bar(part: float | None, whole: float | None, width: int, style: str) -> Line:
    if part is None or not whole:
        return span(" " * width)
    filled = round(width * min(part / whole, 1)) if part > 0 else 0
    return span(FULL * filled, style) + span(EMPTY * (width - filled), FAINT)


def row(columns: Sequence[Column], *cells: Line) -> Line:
    pairs = zip(columns, cells, strict=True)
    return span(" ") + joined(fit(cell, each.width, each.right) for each, cell in pairs if each.width > 0)


def headings(columns: Sequence[Column]) -> Line:
    return row(columns, *(span(each.title, FAINT) for each in columns))


def filling(width: int, *columns: Column) -> list[Column]:
    """The last column takes what the others leave."""
    taken = 1 + sum(each.width + 2 for each in columns[:-1] if each.width > 0)
    return [*columns[:-1], columns[-1]._replace(width=width - taken)]
