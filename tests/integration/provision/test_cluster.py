"""What differs on three NATS servers."""

import contextlib
import json
import subprocess
import urllib.request

import pytest
from nats.js.errors import NotFoundError

from gpufleet.bus.connection import close, connect
from gpufleet.bus.context import Context
from gpufleet.coordinator.backup import snapshots
from gpufleet.local import binaries, servers
from tests.support.waiting import eventually, until


def monitor(port, page):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/{page}", timeout=5) as response:
        return json.load(response)


@pytest.fixture
def cluster(tmp_path):
    """Each server's ports: for clients, for routes and for monitoring."""
    free = set()
    while len(free) < 9:
        free.add(servers.free_port())
    members = [(free.pop(), free.pop(), free.pop()) for _ in range(3)]
    routes = ",".join(f"nats://127.0.0.1:{route}" for _, route, _ in members)
    with contextlib.ExitStack() as stack:
        for port, route, http in members:
            argv = [binaries.find(binaries.NATS), "--addr=127.0.0.1", f"--port={port}", f"--http_port={http}"]
            argv += [f"--name=n{port}.lab", "--jetstream", f"--store_dir={tmp_path / str(port)}"]
            argv += ["--cluster_name=test", f"--cluster=nats://127.0.0.1:{route}", f"--routes={routes}"]
            stack.callback(stack.enter_context(subprocess.Popen(argv)).kill)
        until(lambda: all(monitor(http, "healthz") for _, _, http in members), 60, "the cluster")
        yield members


class Taken:
    def __init__(self, chunks):
        self.chunks = lambda _part: chunks


async def test_a_restored_stream_is_on_every_server_and_all_are_healthy(cluster):
    client = await connect(Context(url=f"nats://127.0.0.1:{cluster[0][0]}"), "test")
    jetstream = client.jetstream()
    await snapshots._ask(client, "STREAM.CREATE.S", {"name": "S", "subjects": ["s"], "num_replicas": 3})
    for number in range(200):
        await jetstream.publish("s", b"%d" % number)
    async with snapshots.snapshot(client, "S") as (saved, chunks):
        backup = Taken([chunk async for chunk in chunks])
    await jetstream.delete_stream("S")
    with pytest.raises(NotFoundError):
        await jetstream.stream_info("S")

    assert (await snapshots.put_back(client, backup, saved, 3)).action == "restored"
    assert (await jetstream.publish("s", b"next")).seq == 201
    await eventually(lambda: [monitor(http, "jsz")["messages"] for _, _, http in cluster] == [201] * 3)
    await eventually(lambda: all(monitor(http, "healthz") for _, _, http in cluster))
    await close(client)
