"""nats-server and etcd, as a local fleet configures them."""

import msgspec
import psutil

from gpufleet.bus.connection import close, connect
from gpufleet.bus.streams import TELEMETRY_STREAM, ensure_streams
from gpufleet.schemas.inputs.config import StreamLimits
from tests.support.servers import EtcdServer, admits


async def test_the_bus_admits_only_its_roster(nats_server):
    alice = nats_server.user("alice")
    assert await admits(alice)
    assert not await admits(msgspec.structs.replace(alice, password=nats_server.user("bob").password))
    assert not await admits(msgspec.structs.replace(alice, user="", password=""))


async def test_odd_names_stay_text_and_joining_drops_no_connection(nats_server):
    client = await connect(nats_server.user("alice"), "test")
    for name in ['a"b', "$HOME", "x\\y } # >", "*", "größe", "alice"]:
        assert await admits(nats_server.machine(name))
    await client.flush()
    assert client.stats["reconnects"] == 0
    await close(client)


async def test_streams_fit_the_store_and_outlive_the_server(nats_server):
    client = await connect(nats_server.coordinator(), "test")
    await ensure_streams(client, StreamLimits())
    await close(client)
    nats_server.stop()
    nats_server.start()
    client = await connect(nats_server.coordinator(), "test")
    info = await client.jetstream().stream_info(TELEMETRY_STREAM)
    assert info.config.max_bytes == 2**30
    await close(client)


def test_etcd_opens_no_port_and_restarts_after_a_kill_in_a_deep_folder(tmp_path):
    with EtcdServer(tmp_path / ("deep" * 40)) as etcd:
        assert psutil.Process(etcd.pid).net_connections("inet") == []
        etcd.kill()
        assert not etcd.answers()
        assert etcd.start().answers()
