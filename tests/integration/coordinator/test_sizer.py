"""The leader's sizing of streams, on a real JetStream."""

import contextlib
import shutil
from types import SimpleNamespace

from gpufleet.bus import subjects
from gpufleet.bus.connection import close, connect
from gpufleet.bus.files.objects import Bucket, ensure_bucket
from gpufleet.bus.streams import ARCHIVE_STREAM, CLEAR_ARCHIVE_STREAM, MINUTES_STREAM, STREAMS
from gpufleet.coordinator.backup import snapshots
from gpufleet.coordinator.history.fill import read_fill
from gpufleet.coordinator.history.sizer import Sizer
from gpufleet.local import roster
from gpufleet.schemas.inputs.config import StreamLimits
from gpufleet.schemas.units import GIB, MIB
from tests.support.rig import A100, Rig
from tests.support.servers import NatsServer


@contextlib.asynccontextmanager
async def connected(server):
    client = await connect(server.coordinator(), "test")
    try:
        yield client
    finally:
        await close(client)


def add_gpus(rig, machines):
    for number in range(machines):
        rig.add(f"more{number}", cards=(A100,) * 50)


async def limits(client):
    return {name: (await read_fill(client, name)).limit for name in STREAMS}


async def test_streams_grow_as_machines_join(nats_server, tmp_path):
    rig = Rig(checked=False, nats_dir=str(tmp_path / "missing"))
    async with connected(nats_server) as client:
        await (sizer := Sizer(client, rig.core.fleet)).step()
        assert (await limits(client))[MINUTES_STREAM] == 2 * GIB
        add_gpus(rig, 40)
        await sizer.step()
        assert (await limits(client))[MINUTES_STREAM] > 10 * GIB
    assert rig.call("warnings")["items"] == []


async def test_a_small_store_gets_every_stream_keeps_room_for_uploads_and_starts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(roster, "MAX_STORE_BYTES", 4 * GIB)
    rig = Rig(checked=False)
    add_gpus(rig, 20)
    with NatsServer(tmp_path) as server:
        async with connected(server) as client:
            for _ in range(3):  # no later leader takes more
                await Sizer(client, rig.core.fleet).resize()
            taken = await limits(client)
            assert all(taken.values()) and sum(taken.values()) > GIB / 2
            await ensure_bucket(client, Bucket.of("k", "alice"), StreamLimits(), 2 * GIB - 1000)
        server.stop()
        async with connected(server.start()) as client:
            assert await limits(client) == taken
    warnings = {each["stream"]: each for each in rig.call("warnings")["items"]}
    assert "max_file_store" in warnings[MINUTES_STREAM]["remedy"]


async def test_a_cut_is_remembered_after_the_stream_has_grown(nats_server):
    small = Rig(streams=StreamLimits(archive_size=10_000))
    async with connected(nats_server) as client:
        await Sizer(client, small.core.fleet).resize()
        for number in range(20):
            await client.jetstream().publish(f"{subjects.ARCHIVE}.k.{number}", b"x" * 1000)
        assert (cut_at := (await read_fill(client, ARCHIVE_STREAM)).cut_at) is not None
        for _ in range(2):
            await Sizer(client, Rig().core.fleet).resize()
            fill = await read_fill(client, ARCHIVE_STREAM)
            assert fill.limit >= GIB and fill.cut_at == cut_at


async def test_a_restore_into_a_stream_that_was_made_anew_and_smaller_drops_nothing(nats_server):
    async with connected(nats_server) as client:
        await Sizer(client, Rig().core.fleet).resize()
        for number in range(20):
            await client.jetstream().publish(f"{subjects.ARCHIVE}.k.{number}", b"x" * 1000)
        async with snapshots.snapshot(client, ARCHIVE_STREAM) as (saved, chunks):
            parts = [chunk async for chunk in chunks]
        await client.jetstream().delete_stream(ARCHIVE_STREAM)
        await Sizer(client, Rig(streams=StreamLimits(archive_size=5000)).core.fleet).resize()

        await snapshots.put_back(client, SimpleNamespace(chunks=lambda _part: parts), saved, replicas=1)
        await client.jetstream().publish(f"{subjects.ARCHIVE}.k.next", b"x")
        fill = await read_fill(client, ARCHIVE_STREAM)
        assert (fill.messages, fill.cut_at) == (21, None)


async def test_the_archive_takes_over_the_room_and_the_cut_of_format_1(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: SimpleNamespace(free=MIB))
    async with connected(nats_server) as client:
        jetstream, subject = client.jetstream(), f"{subjects.CLEAR_ARCHIVE}.k"
        await jetstream.add_stream(name=CLEAR_ARCHIVE_STREAM, subjects=[subject], max_bytes=20 * MIB)
        for _ in range(22):
            await jetstream.publish(subject, bytes(MIB))
        await Sizer(client, Rig(nats_dir=str(tmp_path)).core.fleet).resize()
        old, new = [await read_fill(client, name) for name in (CLEAR_ARCHIVE_STREAM, ARCHIVE_STREAM)]
    assert old.cut_at is not None and new.cut_at == old.cut_at
    assert old.held < new.limit < 2 * old.held
