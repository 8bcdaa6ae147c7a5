"""Which listeners a stream may reach, with real sockets and processes and no cgroup."""

import contextlib
import socket
import subprocess
import sys
from ipaddress import ip_address

import pytest

from gpufleet.edge_agent.keeper.processes import trees
from gpufleet.edge_agent.keeper.protocol import Task
from gpufleet.edge_agent.streams import listeners
from gpufleet.edge_agent.streams.listeners import NotListening
from gpufleet.edge_agent.streams.tcp_table import TcpSocket

# Each line of its input is a step, and it answers once the step is done.
SERVER = """
import socket, sys
server = socket.socket(socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET)
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
server.bind((sys.argv[1], 0))
server.listen()
print(server.getsockname()[1], flush=True)
for step in sys.stdin:
    exec(step)
    print(flush=True)
"""


class Server:
    def __init__(self, process):
        self.process, self.port = process, int(process.stdout.readline())
        self.task = Task(key="1-0.1", incarnation="", note="", mark=trees.new_mark(), grace_s=0)
        self.task.pid, self.task.start_ticks = process.pid, trees.look_at(process.pid).start_ticks

    def do(self, step):
        print(step, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline()


@pytest.fixture
def serve():
    def start(host="127.0.0.1"):
        command, pipe = [sys.executable, "-Sc", SERVER, host], subprocess.PIPE
        return Server(stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)))

    with contextlib.ExitStack() as stack:
        yield start


def received(link):
    link.settimeout(10)
    return link.recv(100)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1"])
async def test_a_tasks_listener_is_reached_and_anothers_is_not(serve, host):
    try:
        if ":" in host:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    ours, other = serve(host), serve(host)
    with await listeners.connect(ours.task, ours.port) as link:
        ours.do("server.accept()[0].send(b'ours')")
        assert received(link) == b"ours"
    with pytest.raises(NotListening, match="outside the job"):
        await listeners.connect(ours.task, other.port)


async def test_a_port_that_is_shared_with_an_outsider_is_refused(serve):
    ours = serve()
    outsider = socket.create_server(("127.0.0.1", ours.port), reuse_port=True)
    with outsider, pytest.raises(NotListening, match="outside the job"):
        await listeners.connect(ours.task, ours.port)
    assert await listeners.find(ours.task, ours.port)


async def test_a_listener_that_is_replaced_after_the_check_gets_no_byte(serve, monkeypatch):
    ours, connect, outsiders = serve(), listeners._connect, []

    async def replace_and_connect(*arguments):
        ours.do("server.close()")
        outsiders.append(socket.create_server(("127.0.0.1", ours.port)))
        await connect(*arguments)

    monkeypatch.setattr(listeners, "_connect", replace_and_connect)
    with pytest.raises(NotListening, match="changed during the connect"):
        await listeners.connect(ours.task, ours.port)
    with outsiders[0] as outsider, outsider.accept()[0] as link:
        assert received(link) == b""


async def test_a_server_that_stops_listening_after_one_client_is_reached(serve, monkeypatch):
    ours, connect = serve(), listeners._connect

    async def connect_and_accept(*arguments):
        await connect(*arguments)
        ours.do("client = server.accept()[0]; server.close(); client.send(b'only you')")

    monkeypatch.setattr(listeners, "_connect", connect_and_accept)
    with await listeners.connect(ours.task, ours.port) as link:
        assert received(link) == b"only you"


@pytest.mark.parametrize(
    ("ours", "others", "reached"),
    [
        (["192.0.2.7"], [], ["192.0.2.7"]),
        (["192.0.2.7"], ["127.0.0.1"], ["192.0.2.7"]),
        (["198.51.100.1"], [], []),  # another machine's address
        (["0.0.0.0"], ["127.0.0.1"], []),
        (["0.0.0.0"], ["::1"], ["127.0.0.1"]),
        (["::"], ["0.0.0.0"], ["::1"]),
        (["::1"], ["127.0.0.1"], ["::1"]),
        (["127.0.0.1"], ["::"], []),
    ],
)
def test_only_local_addresses_that_no_outsider_could_answer_are_used(ours, others, reached):
    sockets = [TcpSocket(ip_address(host), inode) for inode, host in enumerate(ours + others)]
    found = listeners.routes(sockets, set(range(len(ours))), {ip_address("192.0.2.7")})
    assert list(map(str, found)) == reached
