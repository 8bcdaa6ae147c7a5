"""The limit on each user's consumers, with many users and several coordinators."""

import asyncio
import contextlib

import nats.errors
import pytest

from gpufleet.bus.background import in_background
from gpufleet.bus.connection import close, connect
from gpufleet.bus.streams import ensure_streams
from gpufleet.coordinator.jetstream.consumers import owned
from gpufleet.coordinator.jetstream.replay import MAX_CALLS_PER_USER, MAX_CONSUMERS_PER_USER, serve_replays
from gpufleet.local.roster import LocalUser
from gpufleet.schemas.inputs.config import StreamLimits
from tests.support.guards import INFO, Actor, unique
from tests.support.waiting import eventually

COORDINATORS = 3


@pytest.fixture
async def join(nats_server):
    """Connects a user to a bus on which several coordinators serve replays."""
    async with contextlib.AsyncExitStack() as stack:

        async def join(name):
            actor = await Actor().open(nats_server.user_file(name))
            stack.push_async_callback(close, actor.client)

            async def is_served():
                with contextlib.suppress(nats.errors.Error):
                    return await actor.client.request(INFO, timeout=1)

            await eventually(is_served)
            return actor

        client = await connect(nats_server.coordinator(), "test")
        stack.push_async_callback(close, client)
        await ensure_streams(client, StreamLimits())
        for _ in range(COORDINATORS):
            await stack.enter_async_context(in_background(serve_replays(nats_server.coordinator(), tuple)))
        yield join


def create(actor):
    return actor.create(unique(), mem_storage=True, inactive_threshold=600 * 10**9)


async def test_calls_to_all_coordinators_at_once_gain_one_consumer_for_each_at_most(join):
    alice = await join("alice")
    for _ in range(5):
        answers = await asyncio.gather(*(create(alice) for _ in range(COORDINATORS * MAX_CALLS_PER_USER)))
        assert any("error" in each for each in answers)
    count = (await alice.ask(INFO))["state"]["consumer_count"]
    assert MAX_CONSUMERS_PER_USER <= count < MAX_CONSUMERS_PER_USER + COORDINATORS


@pytest.mark.slow
async def test_users_who_take_all_their_consumers_lock_out_nobody_and_get_no_more(nats_server, join):
    # In the order of JetStream's list, so that the last users' consumers are beyond its first page.
    names = sorted((f"user{n}" for n in range(54)), key=lambda name: owned(name, ""))
    nats_server.roster.users |= {name: LocalUser("user") for name in names[1:]}  # admitted with the first
    for name in names:
        actor = await join(name)
        for _ in range(MAX_CONSUMERS_PER_USER):
            assert "error" not in (made := await create(actor)), made
        assert "already has" in (await create(actor))["error"]["description"]
