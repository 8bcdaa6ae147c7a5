"""`gpufleet forward`."""

import asyncio
import re
import signal
import sys
from typing import Annotated

from gpufleet.cli.connection import ContextFlag, InstanceFlag, JobOrInstance, JsonFlag, connected
from gpufleet.cli.parameters import Argument, Exit
from gpufleet.client.waits import unless
from gpufleet.console import exits
from gpufleet.console.tables import print_json
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage


async def forward(
    reference: JobOrInstance,
    ports: Annotated[
        str | None,
        Argument(
            metavar="PORT|LOCAL:PORT",
            help="The job's port, by default the one that it booked. LOCAL is the port here, or 0 for any.",
        ),
    ] = None,
    instance: InstanceFlag = None,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Put a port of a job on this computer, as for Jupyter or TensorBoard.

    It prints the local address, and goes on until the job ends or you press Ctrl-C.
    """
    local_port, port = (None, None) if ports is None else _parse_ports(ports)
    async with (
        connected(context) as fleet,
        fleet.forward(reference, port, local_port=local_port, instance=instance) as forwarded,
    ):
        leaving: asyncio.Queue[Exit] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            leave = Exit(exits.SIGNALLED + number)
            asyncio.get_running_loop().add_signal_handler(number, leaving.put_nowait, leave)
        if as_json:
            print_json({"address": forwarded.address, "port": forwarded.port})
        else:
            print(forwarded.address)
        sys.stdout.flush()
        say(await unless(forwarded.wait(), leaving.get()))


def _parse_ports(text: str) -> tuple[int | None, int]:
    if not (given := re.fullmatch("(?:([0-9]{1,9}):)?([0-9]{1,9})", text)):
        raise BadUsage(f"{text!r} is not PORT or LOCAL:PORT, such as 8888 or 9000:8888")
    return int(given[1]) if given[1] else None, int(given[2])
