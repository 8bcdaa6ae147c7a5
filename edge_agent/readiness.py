"""Readiness checks: a TCP connect or an HTTP GET on this machine, repeated while an attempt runs."""

import asyncio
import contextlib
import re
import string
from collections.abc import Callable
from urllib.parse import quote

from gpufleet.edge_agent.core.services import Check, record_check
from gpufleet.edge_agent.core.state import AgentState

UNREADY_INTERVAL_S = 0.2
READY_INTERVAL_S = 2.0
TIMEOUT_S = 2.0
_LOOPBACK = ("127.0.0.1", "::1")
_MAX_DRAINED_BYTES = 2**16
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] ([0-9]{3})\s")


async def keep_checking(check: Check, state: AgentState, apply_effects: Callable[[], None]) -> None:
    """Runs until it is cancelled."""
    while True:
        record_check(state, check, await failure(check, state.membership.address))
        apply_effects()
        attempt = state.attempts.get(check.key)
        await asyncio.sleep(READY_INTERVAL_S if attempt and attempt.ready else UNREADY_INTERVAL_S)


async def failure(check: Check, address: str, timeout_s: float = TIMEOUT_S) -> str | None:
    """Why the check fails, or None if it passes. The first address that accepts the connection decides."""
    verdict: str | None = f"port {check.port} does not answer within {timeout_s:g} s"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            for host in dict.fromkeys(filter(None, (*_LOOPBACK, address))):
                try:
                    # Binding to `host` works only for a local address, so a check never leaves the machine.
                    reader, writer = await asyncio.open_connection(host, check.port, local_addr=(host, 0))
                except (OSError, UnicodeError):
                    continue
                with contextlib.closing(writer):
                    if writer.get_extra_info("sockname") == writer.get_extra_info("peername"):
                        continue  # connected to itself: the kernel picked the same port as the source
                    if check.path is None:
                        return None
                    writer.write(_request(host, check.port, check.path))
                    verdict = await _read_verdict(reader, check.port)
                    # Read the rest, because servers log an error when a client leaves in mid-response.
                    with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                        await reader.readexactly(_MAX_DRAINED_BYTES)
                    return verdict
            return f"nothing listens on port {check.port}"
    return verdict


def _request(host: str, port: int, path: str) -> bytes:
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    target = quote(path or "/", safe=string.punctuation, errors="replace")
    headers = f"Host: {authority}\r\nUser-Agent: gpufleet\r\nConnection: close\r\n"
    return f"GET {target} HTTP/1.1\r\n{headers}\r\n".encode()


async def _read_verdict(reader: asyncio.StreamReader, port: int) -> str | None:
    try:
        status = _STATUS_LINE.match(await reader.readline())
    except (OSError, ValueError):
        status = None
    if status is None:
        return f"port {port} does not answer in HTTP"
    return None if status[1].startswith(b"2") else f"its readiness check answers HTTP {status[1].decode()}"
