"""`gpufleet top`: the whole fleet, live, in a terminal."""

import os
import shutil
import sys
import time
from typing import Annotated

from gpufleet.bus.connection import Unreachable
from gpufleet.cli.connection import ContextFlag, JsonErrorsFlag, connected
from gpufleet.cli.parameters import Argument, Exit, Option
from gpufleet.client.watcher import Watcher
from gpufleet.schemas.errors import BadUsage
from gpufleet.top.board import board_of
from gpufleet.top.controls import ORDERS, VIEWS, Controls

PATIENCE_S = 2.0  # short, so that the screen shows an election instead of freezing during it
PIPE_WIDTH = 132


async def top(
    words: Annotated[
        list[str] | None,
        Argument(metavar="WORD", help="Show only what matches: a machine, model, user, job or state."),
    ] = None,
    view: Annotated[
        str | None,
        Option(metavar="|".join(VIEWS), help="Default: gpus, or machines in a large fleet."),
    ] = None,
    sort: Annotated[str, Option(metavar="|".join(ORDERS), help="The order of machines.")] = ORDERS[0],
    once: Annotated[bool, Option("--once", help="Print every row once, as in a pipe.")] = False,
    context: ContextFlag = None,
    as_json: JsonErrorsFlag = False,
) -> None:
    """Watch the machines, the GPUs, their holders and the queue.

    `?` lists the keys, and `q` quits.
    """
    from gpufleet.top import display, frame  # here, because `gpufleet --help` needs no rich

    for flag, given, choices in [("--view", view, VIEWS), ("--sort", sort, ORDERS)]:
        if given is not None and given not in choices:
            raise BadUsage(f"{flag}: {given!r} is not one of {', '.join(choices)}")
    controls = Controls(view=view, filter=" ".join(words or ()), order=sort)
    capable = sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    live = capable and os.isatty(0) and not once
    async with connected(context) as fleet:
        if live:
            fleet.patience_s = PATIENCE_S
        async with Watcher(fleet).running() as watcher:
            if live:
                raise Exit(await display.Display(watcher.picture, controls).run())
            picture = watcher.picture()
    if picture.problem:
        raise Unreachable(picture.problem)
    width = shutil.get_terminal_size((PIPE_WIDTH, 0)).columns
    for line in frame.sheet(board_of(picture, time.time()), controls, width):
        print(display.painted(line) if capable else display.encodable(line.plain).rstrip())
