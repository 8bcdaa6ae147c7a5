"""`forward` on a real fleet, to a real HTTP and WebSocket server."""

import asyncio
import contextlib
import hashlib
import json
import os
import socket
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

import gpufleet
from gpufleet.local.servers import free_port
from gpufleet.schemas.messages.agent_api import MAX_STREAMS_PER_USER
from tests.support import web_server
from tests.support.link import Link
from tests.support.waiting import eventually, until
from tests.support.web_server import MIB, block


class Site:
    """A job of ana's with two ports: `web`, and `plain`, which answers with the digest of all it was sent."""

    def __init__(self, local, **request):
        self.web, self.plain = free_port(), free_port()
        command = (sys.executable, web_server.__file__, self.web, self.plain)
        self.job = local.submit(*command, user="ana", **{"on": "gpu1"} | request)
        self.instance = f"{self.job}-0"


@pytest.fixture(scope="module")
def ana(local):
    with gpufleet.connect(local.context("ana")) as ana:
        yield ana


@pytest.fixture(scope="module")
def site(local, ana):
    site = Site(local)

    def listens():
        with contextlib.suppress(gpufleet.Error):
            return ana.agent("gpu1").stream_probe(instance=site.instance, port=site.web) is not None

    until(listens)
    return site


def get(address, path="/"):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}{path}", None, 30
    )


def state(address):
    with get(address) as response:
        return json.load(response)


def connect(forwarded):
    return socket.create_connection(("127.0.0.1", forwarded.port), 30)


def refusal(call, **keys):
    with pytest.raises(gpufleet.Error) as raised:
        call(**keys)
    return f"{raised.value.code}: {raised.value.message}"


async def test_many_websockets_at_once_each_get_their_own_bytes(local, site):
    async def talk(session, address):
        async with session.ws_connect(f"http://{address}/echo") as link:
            await everyone.wait()
            for size in (1, 3000, 70_000):
                await link.send_bytes(message := os.urandom(size))
                assert await link.receive_bytes() == message

    everyone = asyncio.Barrier(50)
    async with (
        gpufleet.connect_async(local.context()) as admin,
        admin.forward(site.instance, site.web) as forwarded,
        aiohttp.ClientSession() as session,
    ):
        assert forwarded.port != site.web  # on this computer, the job itself has that one
        await asyncio.gather(*(talk(session, forwarded.address) for _ in range(50)))


def test_an_answer_follows_a_half_close(ana, site):
    data = os.urandom(3 * MIB)
    with ana.job(site.job).forward(site.plain) as forwarded, connect(forwarded) as link:
        link.sendall(data)
        link.shutdown(socket.SHUT_WR)
        assert (link.recv(100), link.recv(100)) == (hashlib.sha256(data).digest(), b"")


def test_a_reader_that_pauses_holds_back_its_download_and_no_other_connection(ana, site):
    with ana.forward(site.job, site.web) as web, get(web.address, "/download?mib=1000") as download:
        assert download.read(MIB) == block(0)
        seen = []
        until(lambda: seen.append(state(web.address)["sent_mib"]) or seen[-15:] == seen[-1:] * 15)
        assert seen[-1] < 100
        for number in range(1, seen[-1] + 5):
            assert download.read(MIB) == block(number)


def test_repeated_and_late_requests_change_nothing(ana, site):
    agent, port = ana.agent("gpu1"), {"instance": site.instance, "port": site.plain, "request_id": "once"}
    stream = agent.stream_open(**port).stream
    assert agent.stream_open(**port).stream == stream
    for offset, data, taken in [(0, b"abc", 3), (0, b"abc", 3), (2, b"cde", 5), (0, b"a", 5)]:
        assert agent.stream_write(stream=stream, offset=offset, data=data).next == taken
    assert "only 5 bytes" in refusal(agent.stream_write, stream=stream, offset=6, data=b"g")
    assert agent.stream_write(stream=stream, offset=5, last=True).closed
    digest = hashlib.sha256(b"abcde").digest()
    assert [agent.stream_read(stream=stream, wait=20).data for _ in range(2)] == [digest, digest]
    assert agent.stream_read(stream=stream, offset=32, wait=20).ended
    assert "the stream is at 32" in refusal(agent.stream_read, stream=stream)
    agent.stream_close(stream=stream)
    later = agent.stream_open(**port).stream
    assert later != stream
    assert "no such stream" in refusal(agent.stream_write, stream=stream, data=b"abc")
    agent.stream_write(stream=later, last=True)
    agent.stream_close(stream=later)


def test_another_user_reaches_neither_the_port_nor_a_connection(local, ana, site):
    theirs = local.submit("sleep", 600, user="bo", on="gpu1")
    local.task_pid(theirs)
    refused = local.cli("forward", site.job, site.web, "--context", local.user_file("bo"), check=False)
    assert refused.returncode and not refused.stdout and "only ana and admins" in refused.stderr
    stream = ana.agent("gpu1").stream_open(instance=site.instance, port=site.web).stream
    with gpufleet.connect(local.context("bo")) as bo, gpufleet.connect(local.context()) as admin:
        opening = bo.agent("gpu1").stream_open
        assert refusal(opening, instance=site.instance, port=site.web).startswith("forbidden")
        with socket.create_server(("127.0.0.1", 0)) as service:
            for port in (site.web, service.getsockname()[1]):
                assert "outside the job" in refusal(opening, instance=f"{theirs}-0", port=port)
        for agent in (bo.agent("gpu1"), admin.agent("gpu1")):
            assert "no such stream" in refusal(agent.stream_read, stream=stream)
            assert "no such stream" in refusal(agent.stream_write, stream=stream, data=b"x")
            agent.stream_close(stream=stream)
    ana.agent("gpu1").stream_write(stream=stream, data=b"GET / HTTP/1.0\r\n\r\n")
    assert b"200 OK" in ana.agent("gpu1").stream_read(stream=stream, wait=20).data
    ana.agent("gpu1").stream_close(stream=stream)


def test_the_agent_resets_a_connection_whose_client_has_gone(ana, site):
    before = ana.logs(site.job).count("reset")
    stream = ana.agent("gpu1").stream_open(instance=site.instance, port=site.plain, patience=1).stream
    until(lambda: ana.logs(site.job).count("reset") > before)
    assert "no such stream" in refusal(ana.agent("gpu1").stream_read, stream=stream)


def test_the_command_waits_follows_the_next_attempt_and_ends_with_the_job(local):
    gate = local.submit("sleep", 600, on="spare", cpus=8)
    local.task_pid(gate)
    site, here = Site(local, on="spare", cpus=1, retries=1), free_port()
    with local.spawn("forward", site.job, f"{here}:{site.web}") as command, ThreadPoolExecutor() as pool:
        try:
            assert command.stdout.readline() == f"127.0.0.1:{here}\n"
            assert f"waiting for {site.instance} to start" in command.stderr.readline()
            early = pool.submit(state, f"127.0.0.1:{here}")
            local.call("stop", {"job": gate})
            assert early.result()["attempt"] == "1"
            os.kill(local.task_pid(site.job), 9)
            until(lambda: local.job(site.job)["instances"][0]["attempt"] == 2)
            assert state(f"127.0.0.1:{here}")["attempt"] == "2"
            local.call("stop", {"job": site.job})
            assert command.wait(30) == 0
            assert command.stdout.read() == "" and "has ended (stopped)" in command.stderr.read()
        finally:
            command.kill()


def test_without_a_port_it_follows_the_booked_one(local, ana, site):
    job = local.submit(
        sys.executable, web_server.__file__, "{port}", free_port(), user="ana", port="auto", retries=1
    )
    with local.spawn("forward", job) as command:
        try:
            here = command.stdout.readline().strip()
            assert state(here)["attempt"] == "1"
            booked = local.job(job)["instances"][0]["address"]
            assert all(booked in local.cli(verb, job).stdout for verb in ("job", "instances"))
            os.kill(local.task_pid(job), 9)
            until(lambda: local.job(job)["instances"][0]["attempt"] == 2)
            assert state(here)["attempt"] == "2"
        finally:
            command.kill()
            ana.stop(job)
    assert "has booked no port" in local.cli("forward", site.job, check=False).stderr


def test_a_port_that_a_job_here_has_yet_to_open_is_left_to_it(local, site, notices):
    port = free_port()
    with (
        gpufleet.connect(local.context("ana"), on_notice=notices.append) as ana,
        ana.forward(site.job, port) as forwarded,
    ):
        assert forwarded.port != port
        assert f"nothing listens on port {port} yet" in until(lambda: notices)[0]
        serve = f"import socket; s = socket.create_server(('127.0.0.2', {port})); "
        serve += "c = s.accept()[0]; c.send(b'hi'); input()"
        ana.agent("gpu1").exec(instance=site.instance, command=(sys.executable, "-Sc", serve), stdin=True)
        until(lambda: notices[-1] == f"{site.instance} on gpu1 listens on port {port}")
        with ana.forward(site.job, port) as second, connect(second) as link:
            assert (second.address, link.recv(9)) == (f"127.0.0.1:{port}", b"hi")


def _port(site, port):
    return {"instance": site.instance, "port": port}


def test_bad_ports_are_refused(local, ana, site):
    def enter(port, **keys):
        with ana.forward(site.job, port, **keys):
            pass

    assert "from 1 to 65535, not 70000" in refusal(enter, port=70000)
    assert f"local port {site.web} is in use" in refusal(enter, port=80, local_port=site.web)
    assert "is not PORT or LOCAL:PORT" in local.cli("forward", site.job, "host:80", check=False).stderr


@pytest.mark.slow
def test_a_users_connections_are_limited(local, ana, site):
    agent = ana.agent("gpu1")
    streams = [agent.stream_open(**_port(site, site.plain)).stream for _ in range(MAX_STREAMS_PER_USER)]
    assert refusal(agent.stream_open, **_port(site, site.plain)).startswith("over_quota")
    assert local.call_agent("gpu1", "stream-open", _port(site, site.plain))["stream"]
    for stream in streams:
        agent.stream_close(stream=stream)


@pytest.mark.slow
async def test_an_idle_connection_and_a_paused_download_outlast_the_agents_patience(ana, site):
    with ana.forward(site.job, site.web) as forwarded, get(forwarded.address, "/download?mib=60") as download:
        async with aiohttp.ClientSession() as session:
            link = await session.ws_connect(f"http://{forwarded.address}/echo")
            agent = ana.agent("gpu1")
            before = ana.logs(site.job).count("reset")
            await asyncio.sleep(8)  # so that the abandoned stream is the youngest by more than a wait
            agent.stream_open(**_port(site, site.plain))
            await eventually(lambda: ana.logs(site.job).count("reset") > before, 90)
            await link.send_bytes(b"still here")
            assert await link.receive_bytes() == b"still here"
        assert all(download.read(MIB) == block(number) for number in range(60))


def test_a_download_that_an_agents_restart_cuts_short_does_not_look_complete(local, ana, site):
    with ana.forward(site.job, site.web) as forwarded, connect(forwarded) as link:
        link.sendall(b"GET /download?mib=1000 HTTP/1.0\r\n\r\n")
        assert b"200 OK" in link.recv(100)
        local.kill("agent", "gpu1")
        local.up()
        with pytest.raises(ConnectionResetError):
            while link.recv(MIB):
                pass
        assert state(forwarded.address)["attempt"] == "1"


def test_another_account_of_this_computer_is_refused(ana, site, monkeypatch):
    with ana.forward(site.job, site.web) as web:
        until(lambda: state(web.address))
        stranger = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: stranger)  # so the test's own sockets are another's
        with pytest.raises(OSError, match="reset"), connect(web) as link:
            link.recv(1)


def test_no_byte_is_lost_or_doubled_through_a_cut_link_and_with_no_leader(local, ana, site):
    """It comes last, as it leaves the fleet without a coordinator."""
    data = os.urandom(12 * MIB)
    with (
        Link(local) as link,
        ana.forward(site.job, site.web) as web,
        ana.forward(site.job, site.plain) as plain,
        ThreadPoolExecutor() as pool,
    ):
        until(lambda: state(web.address))
        local.kill("coordinator")
        with get(web.address, "/download?mib=24") as download, connect(plain) as upload:
            upload.sendall(data[:MIB])
            sending = pool.submit(upload.sendall, data[MIB:])
            assert download.read(MIB) == block(0)
            link.cut()
            link.heal()
            assert download.read() == b"".join(map(block, range(1, 24)))
            sending.result()
            upload.shutdown(socket.SHUT_WR)
            assert upload.recv(100) == hashlib.sha256(data).digest()
