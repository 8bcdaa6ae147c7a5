"""`gpufleet exporter`: the fleet's metrics, for Prometheus."""

from typing import Annotated

from gpufleet.cli.connection import ContextFlag, JsonErrorsFlag, connected
from gpufleet.cli.parameters import Option
from gpufleet.console.terminal import say

DEFAULT_LISTEN = "127.0.0.1:9847"


async def exporter(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to serve. Port 0 takes a free one.")
    ] = DEFAULT_LISTEN,
    context: ContextFlag = None,
    as_json: JsonErrorsFlag = False,
) -> None:
    """Serve the fleet's metrics to Prometheus.

    It prints the address of /metrics, and serves until SIGTERM or Ctrl-C. Whoever reaches that address can
    read the names of machines, users and jobs.
    """
    # Here, because `gpufleet --help` imports every command.
    from gpufleet.client.watcher import Watcher
    from gpufleet.exporter.server import application
    from gpufleet.http_server import parse_listen, serving, stop_signals, until_stopped

    wanted = parse_listen(listen)
    async with (
        connected(context) as fleet,
        Watcher(fleet).running() as watcher,
        serving(application(watcher.picture, wanted), wanted) as address,
    ):
        with stop_signals() as stopped:
            print(f"http://{address}/metrics", flush=True)
            if not address.is_loopback:
                say(f"whoever reaches {address} can read the metrics; it asks for no password")
            await until_stopped(stopped, watcher.check_connection)
