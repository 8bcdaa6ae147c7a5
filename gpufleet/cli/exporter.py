"""`gpufleet exporter`: the fleet's metrics, for Prometheus."""

import asyncio
from typing import Annotated

import typer

from bus.calling import Fleet
from bus.connection import Unreachable
from gpufleet.cli.connecting import ContextFlag, JsonErrorsFlag, connected
from gpufleet.cli.terminal import say

DEFAULT_LISTEN = "127.0.0.1:9847"
CHECK_S = 1.0


async def exporter(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve. Port 0 takes a free one.")
    ] = DEFAULT_LISTEN,
    context: ContextFlag = None,
    as_json: JsonErrorsFlag = False,
) -> None:
    """Serve the fleet's metrics to Prometheus.

    It prints the address of /metrics, and serves until SIGTERM or Ctrl-C. Whoever reaches that address can
    read the names of machines, users and jobs.
    """
    # Here, because `gpufleet --help` imports every command.
    from gpufleet.live.exporter.server import application
    from gpufleet.live.listening import parse_listen, serving, until_stopped
    from gpufleet.live.watcher import Watcher

    wanted = parse_listen(listen)
    async with (
        connected(context) as fleet,
        Watcher(fleet).running() as watcher,
        serving(application(watcher.picture, wanted), wanted) as address,
    ):
        stopped = asyncio.create_task(until_stopped())
        await asyncio.sleep(0)  # so that the signals are handled once the address is out
        print(f"http://{address}/metrics", flush=True)
        if not address.is_loopback:
            say(f"whoever reaches {address} can read the metrics; it asks for no password")
        await _while_admitted(fleet, stopped)


async def _while_admitted(fleet: Fleet, stopped: asyncio.Task[None]) -> None:
    """A lost link comes back by itself. One that the server has closed never does."""
    while not (await asyncio.wait([stopped], timeout=CHECK_S))[0]:
        if fleet.client.is_closed:
            raise Unreachable(f"NATS closed the connection: {fleet.client.last_error or 'no reason given'}")
