"""The nats CLI's cookbook, sent with nats-py."""

import contextlib
import json
from datetime import UTC, datetime, timedelta

import nats

from gpufleet.schemas.units import parse_duration
from tests.support import cookbook
from tests.support.waiting import TIMEOUT_S


class Client:
    async def connect(self, command):
        context = json.loads(command.context.read_text())
        return await nats.connect(context.pop("url"), **context)

    async def request(self, command):
        async with await self.connect(command) as client:
            return (await client.request(command.subject, command.body.encode(), TIMEOUT_S)).data

    @contextlib.asynccontextmanager
    async def listen(self, command):
        async with await self.connect(command) as client:
            if command.stream:
                start = datetime.now(UTC) - timedelta(seconds=parse_duration(command.since))
                config = nats.js.api.ConsumerConfig(
                    deliver_policy="by_start_time", opt_start_time=start, ack_policy="none"
                )
                subscription = await client.jetstream().pull_subscribe(
                    command.subject, stream=command.stream, config=config
                )
            else:
                subscription = await client.subscribe(command.subject)
            for _ in range(2):  # nats-py's first ping can overtake what it has buffered
                await client.flush()

            async def receive():
                if command.stream:
                    return (await subscription.fetch(1, TIMEOUT_S))[0].data
                return (await subscription.next_msg(TIMEOUT_S)).data

            yield receive
            await subscription.unsubscribe()


async def test_every_recipe_works(make_fleet):
    await cookbook.follow(make_fleet(coordinators=1, env=cookbook.FLEET_ENV).up(), Client())
