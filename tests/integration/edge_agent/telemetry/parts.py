"""What the tests of telemetry and history share."""

import json
import time
from dataclasses import dataclass

import msgpack
import msgspec
from nats.aio.client import Client

from gpufleet.bus import subjects
from gpufleet.coordinator.usage.reader import UsageReader
from gpufleet.schemas.messages.history import UsageQuery, UsageTarget
from gpufleet.schemas.messages.telemetry import InstanceReading, Sample
from tests.support.servers import NatsServer

MACHINE = "gpu1.lab"
FLEET = "fleet-1"


def sample(at, cpu, ids=("12-0",), fleet=FLEET, machine=MACHINE):
    instances = [
        InstanceReading(
            id=name,
            job="12",
            attempt=1,
            user="alice",
            cpu_utilization=cpu,
            memory_utilization=12.3456,
            gpu_memory_used=80 * 2**30,
        )
        for name in ids
    ]
    return Sample(machine=machine, time=at, seq=1, boot_id="boot", fleet=fleet, instances=instances)


def query(since, until=None, step=None, ids=("12-0",), fleet=FLEET, machines=(MACHINE,), ended_at=None):
    targets = tuple(
        UsageTarget(
            id=name,
            job="12",
            machine=machines[-1],
            machines=machines,
            address=None,
            simulated=False,
            started_at=since,
            ended_at=ended_at,
        )
        for name in ids
    )
    return UsageQuery(fleet=fleet, since=since, until=until or time.time(), step=step, instances=targets)


@dataclass
class Bus:
    """A real server with the streams, a client for each role, and a running reader."""

    server: NatsServer
    coordinator: Client
    machine: Client
    user: Client
    reader: UsageReader

    async def ask(self, query):
        inbox = await self.coordinator.subscribe(self.coordinator.new_inbox(), max_msgs=1)
        await self.coordinator.flush()
        self.reader.submit(query, inbox.subject, "alice")
        return json.loads((await inbox.next_msg(30)).data)

    async def cpu(self, *arguments, **keywords):
        return (await self.ask(query(*arguments, **keywords)))["instances"][0]["cpu_utilization"]

    async def retain(self, sample):
        await self.machine.request(subjects.telemetry(MACHINE), msgspec.msgpack.encode(sample), 10)

    async def watch(self):
        """A list that fills with the telemetry from now on, as a plain consumer decodes it."""
        samples = []

        async def receive(message):
            samples.append(msgpack.unpackb(message.data))

        await self.user.subscribe(subjects.telemetry(MACHINE), cb=receive)
        await self.user.flush()
        return samples
