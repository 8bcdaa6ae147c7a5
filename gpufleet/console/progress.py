"""Shows how far a copy has come: as a bar on a terminal, and elsewhere as a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from gpufleet.console.terminal import say
from gpufleet.schemas.units import format_size

LINE_INTERVAL_S = 10.0


@contextlib.contextmanager
def byte_progress(doing: str, size: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes each count of bytes that is done."""
    if not sys.stderr.isatty():
        yield _in_lines(doing, size)
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn())
    with progress.Progress(
        doing, progress.BarColumn(), *columns, console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(doing, total=size)
        yield lambda count: bar.advance(task, count)


def _in_lines(doing: str, size: int) -> Callable[[int], None]:
    done, due_at = 0, time.monotonic() + LINE_INTERVAL_S

    def advance(count: int) -> None:
        nonlocal done, due_at
        done += count
        if time.monotonic() >= due_at:
            due_at = time.monotonic() + LINE_INTERVAL_S
            say(f"{doing}: {format_size(done)} of {format_size(size)}")

    return advance
