"""The part of the screen that scrolls."""

from collections.abc import Callable
from typing import NamedTuple

from gpufleet.top.lines import Line


class Pane(NamedTuple):
    """Only the rows in sight are ever drawn."""

    heading: Line
    rows: int
    draw: Callable[[int], Line]
    when_empty: str
    draw_first: Callable[[int], Line] | None = None  # for the top row, if that shows its group instead
