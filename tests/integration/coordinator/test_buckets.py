"""How much of JetStream's store the users' buckets reserve."""

import hashlib

import orjson
import pytest

from gpufleet.bus.connection import close, connect
from gpufleet.bus.files import objects
from gpufleet.bus.replies import Caller
from gpufleet.coordinator import checkup
from gpufleet.coordinator.jetstream import buckets
from gpufleet.local import roster
from gpufleet.schemas.inputs.config import StreamLimits
from gpufleet.schemas.messages.uploads import CHUNK_BYTES, BeginUpload, EndUpload
from gpufleet.schemas.units import GIB, MIB
from tests.support.rig import Rig
from tests.support.servers import NatsServer


class Store:
    def __init__(self, client):
        self.client, self.fleet = client, Rig().core.fleet
        self.buckets = buckets.Buckets(client, self.fleet, StreamLimits())

    def bucket(self, user):
        return objects.Bucket.of(self.fleet.state.identity.archive_key, user)

    async def ask(self, user, request):
        inbox = await self.client.subscribe(self.client.new_inbox(), max_msgs=1)
        await self.buckets.serve(Caller(user=user, verb="upload", reply=inbox.subject), request)
        reply = orjson.loads((await inbox.next_msg(20)).data)
        assert "error" not in reply, reply
        return reply

    async def begin(self, user, data):
        """Returns a coroutine that sends the data and ends the upload."""
        named = {"name": "sha256-" + hashlib.sha256(data).hexdigest(), "size": len(data)}
        ticket = await self.ask(user, BeginUpload(**named))

        async def send():
            for start in range(0, len(data), CHUNK_BYTES):
                await self.client.jetstream().publish(ticket["subject"], data[start : start + CHUNK_BYTES])
            assert (await self.ask(user, EndUpload(**named, draft=ticket["draft"])))["stored"]

        return send()

    async def contents(self, user):
        return await objects.contents(self.client, self.bucket(user).name)


@pytest.fixture
async def store(tmp_path, monkeypatch):
    monkeypatch.setattr(roster, "MAX_STORE_BYTES", 10 * GIB)
    with NatsServer(tmp_path) as server:
        client = await connect(server.coordinator(), "test")
        yield Store(client)
        await close(client)


@pytest.mark.slow
async def test_500_users_upload_to_a_store_that_is_smaller_than_one_full_bucket(store):
    for number in range(500):
        await (await store.begin(f"user{number}", b"code"))
    assert len(await objects.bucket_names(store.client)) == 500


async def test_uploads_that_begin_together_all_have_room(store):
    under_way = [await store.begin("ann", bytes([number]) * (12 * MIB + 1)) for number in range(3)]
    await store.buckets.sweep()
    for rest in under_way:
        await rest
    assert (await store.contents("ann")).size > 36 * MIB


async def test_only_an_idle_bucket_gives_back_its_room_and_it_keeps_its_files(store, monkeypatch):
    await objects.ensure_bucket(store.client, store.bucket("ann"), StreamLimits(), 9 * GIB)
    await (await store.begin("ann", bytes(MIB)))
    before = await store.contents("ann")
    await store.buckets.sweep()
    assert await store.contents("ann") == before

    monkeypatch.setattr(buckets, "GRACE_S", 0)
    await store.buckets.sweep()
    assert await store.contents("ann") == before._replace(reserved=before.size + buckets.SPARE_BYTES)
    await objects.ensure_bucket(store.client, store.bucket("bo"), StreamLimits(), 9 * GIB)


async def test_doctor_is_told_how_far_a_bucket_may_grow(store):
    await (await store.begin("ann", bytes(MIB)))
    (seen,) = (await checkup._jetstream(store.client, StreamLimits())).streams
    assert seen.limit == StreamLimits().bucket_size
