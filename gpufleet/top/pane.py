"""The part of the screen that scrolls."""

from collections.abc import Callable
from typing import NamedTuple

from gpufleet.top.lines import Line


class Pane(NamedTuple):
    """`draw` is called only for the visible rows."""

    heading: Line
    rows: int
    draw: Callable[[int], Line]
    when_empty: str
    draw_first: Callable[[int], Line] | None = None  # when scrolled, draws the top row's machine title
