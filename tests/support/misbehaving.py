"""A fleet in which one user or one machine misbehaves, and what must hold meanwhile."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

from gpufleet.local.directory import Directory
from tests.support.fleet import Fleet, machine


@contextlib.contextmanager
def small_fleet(folder):
    with Fleet(folder, [machine(), machine("odd")], coordinators=1) as fleet:
        fleet.context("bob")
        fleet.kill("agent", "odd")  # the tests speak in its name
        yield fleet


@contextlib.contextmanager
def same_leader(fleet):
    epoch, seen = fleet.call("status")["epoch"], len(fleet.log("coordinator"))
    yield
    assert fleet.call("status")["epoch"] == epoch
    log = fleet.log("coordinator")[seen:]
    assert "no longer leading" not in log
    assert "a bug" not in log


class Wire:
    """A bare connection, which sends far faster than nats-py can, and reads only when it is told to."""

    def __init__(self, context):
        address, self.inbox = urlsplit(context.url), f"{context.inbox_prefix}.wire"
        self.socket = socket.create_connection((address.hostname, address.port), timeout=30)
        self.lines = self.socket.makefile("rb")
        self.lines.readline()
        login = {"user": context.user, "pass": context.password, "verbose": False}
        self.socket.sendall(b"CONNECT %b\r\n" % json.dumps(login).encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lines.close()
        self.socket.close()

    def message(self, subject, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return f"PUB {subject} {self.inbox} {len(body)}\r\n".encode() + body + b"\r\n"

    def subscribe(self, *patterns):
        self.socket.sendall("".join(f"SUB {each} {i}\r\n" for i, each in enumerate(patterns)).encode())

    def answer(self):
        while not (line := self.lines.readline()).startswith(b"MSG"):
            assert line, "NATS closed the connection"
        return json.loads(self.lines.read(int(line.split()[-1]) + 2))


def bob_is_served(fleet):
    job = fleet.submit("true", user="bob", on="gpu1")
    assert fleet.wait(job)["state"] == "succeeded"


def as_machine(fleet):
    return Directory(fleet.dir).record().roster.machine_context("odd")
