"""Answers Prometheus's scrapes from the watcher's picture, so that a scrape costs the leader nothing."""

import asyncio
import time
from collections.abc import Callable

from aiohttp import web

from gpufleet.client.watcher import Picture
from gpufleet.exporter.metrics import exposition
from gpufleet.http_server import Address, host_in

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


def application(picture: Callable[[], Picture], address: Address) -> web.Application:
    turn = asyncio.Lock()

    async def metrics(request: web.Request) -> web.Response:
        # Against DNS rebinding, in which a web page points its own host name at a loopback address.
        if address.is_loopback and not Address(host_in(request.host), 0).is_loopback:
            raise web.HTTPForbidden(text="this exporter answers only to localhost and loopback addresses\n")
        async with turn:  # in a thread, as a large fleet takes seconds, and telemetry keeps coming
            body = await asyncio.to_thread(exposition, picture(), time.time())
        response = web.Response(body=body, headers={"Content-Type": TEXT_FORMAT})
        response.enable_compression()
        return response

    async def index(_request: web.Request) -> web.Response:
        return web.Response(text="gpufleet's metrics are at /metrics\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/", index)])
    return app
