"""The keeper's two sockets: one for the agent's orders about tasks, one for `exec` and terminals."""

import contextlib
import functools
import json
import os
import selectors
import socket
from pathlib import Path
from typing import Any

from gpufleet.edge_agent.keeper.execs import Execs
from gpufleet.edge_agent.keeper.protocol import MAX_LINE_BYTES, ExecRefused
from gpufleet.edge_agent.keeper.tasks import Tasks
from gpufleet.edge_agent.storage.state_dir import EXEC_SOCKET, keeper_address


class AgentLink:
    """The connection to the agent. A new one replaces the old one and drops its unread orders, so the first
    list of tasks that a new agent gets includes everything that the previous agent started.
    """

    def __init__(self, directory: Path, selector: selectors.BaseSelector, tasks: Tasks) -> None:
        self.takes_starts = True
        self._selector = selector
        self._tasks = tasks
        self._agent: socket.socket | None = None
        self._received = b""
        self._unsent = b""
        self._listener = _listen(keeper_address(directory))
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def flush(self) -> None:
        """Sends the changed tasks without blocking. If the agent does not read, only their keys pile up."""
        if self._agent is None:
            return
        if not self._unsent and self._tasks.changed:
            self._queue(self._tasks.changed)
        try:
            if self._unsent:
                self._unsent = self._unsent[self._agent.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self._hang_up()
            return
        more = selectors.EVENT_WRITE if self._unsent or self._tasks.changed else 0
        self._selector.modify(self._agent, selectors.EVENT_READ | more, self._receive)

    def _queue(self, keys: set[str]) -> None:
        records = [vars(self._tasks.known[key]) | {"launch": None, "limits": None} for key in keys]
        self._unsent = json.dumps(records).encode() + b"\n"
        self._tasks.changed.clear()

    def _accept(self) -> None:
        self._hang_up()
        self._agent, _ = self._listener.accept()
        self._agent.setblocking(False)
        self._selector.register(self._agent, selectors.EVENT_READ, self._receive)
        self._queue(set(self._tasks.known))

    def _receive(self) -> None:
        if self._agent is None or (data := _read(self._agent)) is None:
            return
        if not data or len(self._received) > MAX_LINE_BYTES:
            self._hang_up()
            return
        *lines, self._received = (self._received + data).split(b"\n")
        for order in map(json.loads, lines):
            if self.takes_starts or order["op"] != "start":
                self._tasks.handle(order)

    def _hang_up(self) -> None:
        if self._agent is not None:
            self._selector.unregister(self._agent)
            self._agent.close()
        self._agent, self._received, self._unsent = None, b"", b""


def serve_execs(directory: Path, selector: selectors.BaseSelector, execs: Execs) -> None:
    """Each connection to the exec socket carries one order and one answer."""
    listener = _listen(keeper_address(directory, EXEC_SOCKET))

    def accept() -> None:
        with contextlib.suppress(OSError):
            agent, _ = listener.accept()
            agent.setblocking(False)
            received = bytearray()
            selector.register(agent, selectors.EVENT_READ, lambda: receive(agent, received))

    def receive(agent: socket.socket, received: bytearray) -> None:
        if (data := _read(agent)) is None:
            return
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
        agent.send(json.dumps(document).encode() + b"\n")  # fits the socket's buffer, so one send is enough


def _listen(named: contextlib.AbstractContextManager[str]) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with named as address:
        Path(address).unlink(missing_ok=True)
        listener.bind(address)
        os.chmod(address, 0o600)
    listener.listen()
    return listener


def _read(agent: socket.socket) -> bytes | None:
    """None if nothing has arrived yet, and empty if the connection has ended."""
    try:
        return agent.recv(2**16)
    except BlockingIOError:
        return None
    except OSError:
        return b""
