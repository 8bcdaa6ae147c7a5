"""`gpufleet web`."""

import json
import secrets
import socket
from typing import Annotated

from gpufleet.cli.connection import ContextFlag, JsonFlag, connected
from gpufleet.cli.parameters import Option
from gpufleet.console.terminal import say

ListenFlag = Annotated[
    str, Option(metavar="HOST:PORT", help="Where to serve it. Port 0 is any that is free.")
]


async def web(
    listen: ListenFlag = "127.0.0.1:0", context: ContextFlag = None, as_json: JsonFlag = False
) -> None:
    """Serve a read-only dashboard, and print its address.

    The address holds a token. Whoever has it and reaches the port can read what you can, your logs included.
    This machine's other accounts are refused even so.
    """
    # Here, because `gpufleet --help` imports this module too, and aiohttp is slow to import.
    from gpufleet.client.watcher import Watcher
    from gpufleet.http_server import Address, parse_listen, serving, stop_signals, until_stopped
    from gpufleet.web.server import Dashboard

    address, token = parse_listen(listen), secrets.token_urlsafe(32)
    host = socket.gethostname().lower() if address.host in ("0.0.0.0", "::") else address.host
    async with connected(context) as fleet, Watcher(fleet).running() as watcher:
        app = Dashboard(fleet, watcher.picture).application(token, {"localhost", host})
        async with serving(app, address) as bound:
            url = f"http://{bound if bound.is_loopback else Address(host, bound.port)}/?token={token}"
            with stop_signals() as stopped:
                print(json.dumps({"url": url}) if as_json else url, flush=True)
                if not address.is_loopback:
                    say("this is plain HTTP, so the network can read the token; an ssh tunnel is safer")
                say(f"this address shows what {fleet.user} can read, so keep it private; Ctrl-C ends it")
                await until_stopped(stopped, watcher.check_connection)
