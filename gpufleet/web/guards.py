"""Who may read through the dashboard, and what a browser may do with its answers.

The token is never a cookie: a browser sends those to every port of a host, and so to other users' servers.
Other accounts on this machine are refused even with the token, because a click on the address puts it on the
browser's command line, which they can read.
"""

import hmac
import ipaddress
import os
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from gpufleet.client.connection.peers import account_at
from gpufleet.http_server import host_in

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_own_host(header: str, names: Collection[str]) -> bool:
    """Against DNS rebinding: accepts any IP address, but only our names. A tunnel may change the port."""
    host = host_in(header)
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host in names
    return True


def guard(token: str, names: Collection[str]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_own_host(request.headers.get("Host", ""), names):
            raise web.HTTPForbidden(text="Use this machine's IP address, or give this name to --listen.\n")
        if _is_from_another_account(request):
            raise web.HTTPForbidden(
                text="This is another account's dashboard. Run `gpufleet web` yourself.\n"
            )
        if not request.path.startswith("/static/") and not hmac.compare_digest(
            _token_in(request).encode(errors="replace"), token.encode()
        ):
            raise web.HTTPForbidden(text="Open the whole address that `gpufleet web` printed.\n")
        return await handler(request)

    return check


def _is_from_another_account(request: web.Request) -> bool:
    """Root can read everything anyway, and often runs what forwards ports."""
    far, near = request.get_extra_info("peername"), request.get_extra_info("sockname")
    return not (far and near) or account_at(far, near) not in (None, 0, os.geteuid())


def _token_in(request: web.Request) -> str:
    """Requests for data must have the token in a header, which no link, form or image can set."""
    if request.path == "/":
        return request.query.get("token", "")
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


async def add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
