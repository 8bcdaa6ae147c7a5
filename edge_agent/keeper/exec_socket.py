"""The keeper's second socket: each connection brings one order, and takes away one answer."""

import contextlib
import functools
import json
import os
import selectors
import socket
from pathlib import Path
from typing import Any

from gpufleet.edge_agent.keeper.execs import Execs
from gpufleet.edge_agent.keeper.protocol import MAX_LINE_BYTES, ExecRefused, exec_address


def listen(directory: Path, selector: selectors.BaseSelector, execs: Execs) -> None:
    listener = socket.socket(socket.AF_UNIX)
    with exec_address(directory) as address:
        Path(address).unlink(missing_ok=True)
        listener.bind(address)
        os.chmod(address, 0o600)
    listener.listen()

    def accept() -> None:
        with contextlib.suppress(OSError):
            agent, _ = listener.accept()
            agent.setblocking(False)
            received = bytearray()
            selector.register(agent, selectors.EVENT_READ, lambda: receive(agent, received))

    def receive(agent: socket.socket, received: bytearray) -> None:
        try:
            data = agent.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        received += data
        if received.endswith(b"\n"):
            selector.unregister(agent)
            _handle(execs, json.loads(received), agent)
        elif not data or len(received) > MAX_LINE_BYTES:
            selector.unregister(agent)
            agent.close()

    selector.register(listener, selectors.EVENT_READ, accept)


def _handle(execs: Execs, order: Any, agent: socket.socket) -> None:
    try:
        if order["op"] in ("read", "write", "hang_up"):
            execs.terminals.handle(order, functools.partial(_reply, agent))
        else:
            _reply(agent, vars(execs.handle(order)))
    except ExecRefused as refusal:
        _reply(agent, {"refused": refusal.args})


def _reply(agent: socket.socket, document: dict[str, Any]) -> None:
    with agent, contextlib.suppress(OSError):
        agent.send(json.dumps(document).encode() + b"\n")  # smaller than the socket's buffer
