"""`gpufleet web` and `gpufleet exporter`, which serve HTTP until SIGTERM or Ctrl-C.

Each imports its server only when it runs: `gpufleet --help` imports this module, and aiohttp is slow to load.
"""

import json
import secrets
import socket
from typing import Annotated

from gpufleet.cli.connection import ContextFlag, JsonErrorsFlag, JsonFlag, connected
from gpufleet.cli.parameters import Option
from gpufleet.client.watcher import Watcher
from gpufleet.console.terminal import say
from gpufleet.daemon import until_signalled

ListenFlag = Annotated[str, Option(metavar="HOST:PORT", help="Where to serve. Port 0 takes a free one.")]


async def web(
    listen: ListenFlag = "127.0.0.1:0", context: ContextFlag = None, as_json: JsonFlag = False
) -> None:
    """Serve a read-only dashboard, and print its address.

    The address holds a token. Whoever has it and reaches the port can read what you can, your logs included.
    This machine's other accounts are refused even so.
    """
    from gpufleet.http_server import Address, parse_listen, serving
    from gpufleet.web.server import Dashboard

    address, token = parse_listen(listen), secrets.token_urlsafe(32)
    host = socket.gethostname().lower() if address.host in ("0.0.0.0", "::") else address.host

    async def serve() -> None:
        app = Dashboard(fleet, watcher.picture).application(token, {"localhost", host})
        async with serving(app, address) as bound:
            url = f"http://{bound if bound.is_loopback else Address(host, bound.port)}/?token={token}"
            print(json.dumps({"url": url}) if as_json else url, flush=True)
            if not address.is_loopback:
                say("this is plain HTTP, so the network can read the token; an ssh tunnel is safer")
            say(f"this address shows what {fleet.user} can read, so keep it private; Ctrl-C ends it")
            await watcher.until_disconnected()

    async with connected(context) as fleet, Watcher(fleet).running() as watcher:
        await until_signalled(serve())


async def exporter(
    listen: ListenFlag = "127.0.0.1:9847", context: ContextFlag = None, as_json: JsonErrorsFlag = False
) -> None:
    """Serve the fleet's metrics to Prometheus.

    It prints the address of /metrics, and serves until SIGTERM or Ctrl-C. Whoever reaches that address can
    read the names of machines, users and jobs.
    """
    from gpufleet.exporter.server import application
    from gpufleet.http_server import parse_listen, serving

    address = parse_listen(listen)

    async def serve() -> None:
        async with serving(application(watcher.picture, address), address) as bound:
            print(f"http://{bound}/metrics", flush=True)
            if not bound.is_loopback:
                say(f"whoever reaches {bound} can read the metrics; it asks for no password")
            await watcher.until_disconnected()

    async with connected(context) as fleet, Watcher(fleet).running() as watcher:
        await until_signalled(serve())
