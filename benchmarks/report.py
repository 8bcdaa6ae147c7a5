"""`gpufleet report` over a month of a million attempts, and how long the leader takes to answer meanwhile."""

import json
import random
import resource
import time
import uuid

import psutil

from benchmarks.common import cpu_seconds, growth, summary, temporary_fleet
from gpufleet.bus.connection import close, connect
from gpufleet.bus.context import load_context
from gpufleet.bus.streams import LEDGER_STREAM
from gpufleet.coordinator.core.jobs.ledger import MAX_BATCH_ENTRIES
from gpufleet.coordinator.jetstream.ledger import LedgerStream
from gpufleet.local.directory import Directory
from gpufleet.schemas.messages.ledger import Entry
from gpufleet.schemas.records import Identity
from gpufleet.schemas.units import GIB
from tests.support.waiting import finish

ATTEMPTS, ATTEMPTS_PER_JOB, USERS, MACHINES = 1_000_000, 10, 50, 125
MONTH_S = 30 * 86400
MODELS = ("NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3")
CASES = {"by_user": [], "by_job": ["--by", "job"]}


def made_up_entries(first, now):
    rng = random.Random(first)
    for number in range(first, first + MAX_BATCH_ENTRIES):
        job, index = divmod(number, ATTEMPTS_PER_JOB)
        machine, gpu, ran_s = rng.randrange(MACHINES), rng.randrange(8), rng.uniform(1, 3600)
        ended_at = now - (MONTH_S - 7200) * (1 - number / ATTEMPTS)
        percents = ("cpu_mean", "cpu_peak", "gpu_mean", "gpu_peak")
        sizes = ("memory_mean", "memory_peak", "gpu_memory_mean", "gpu_memory_peak")
        yield Entry(
            job=job + 1,
            index=index,
            attempt=1,
            name=f"sweep-{job}",
            user=f"user{job % USERS}",
            machine=f"gpu{machine}",
            pool="default",
            gpus=(gpu,),
            gpu_uuids=(f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{machine}:{gpu}')}",),
            gpu_models=(MODELS[machine % 2],),
            cpus=1.0,
            started_at=ended_at - ran_s,
            ended_at=ended_at,
            exit_code=0,
            cause="exited",
            measured_s=round(ran_s, 3),
            metered_s=round(ran_s, 3),
            joules=round(ran_s * rng.uniform(50, 400), 1),
            **{name: round(rng.uniform(0, 100), 2) for name in percents},
            **{name: rng.randrange(64 * GIB) for name in sizes},
        )


async def fill(context):
    """Gives the bytes that the entries take."""
    client, now = await connect(context, "benchmark"), time.time()
    stream = LedgerStream(client, Identity(fleet="made-up", archive_key="made-up"))
    for first in range(0, ATTEMPTS, MAX_BATCH_ENTRIES):
        entries = list(made_up_entries(first, now))
        await stream.file(stream.label(f"{first:09}", entries), entries)
    size = (await client.jetstream().stream_info(LEDGER_STREAM)).state.bytes
    await close(client)
    return size


def measure():
    with temporary_fleet(coordinators=1) as fleet:
        folder = Directory(fleet.dir).folder("coordinator", fleet.leader())
        size = finish(fill(load_context(folder.parent / "context.json")))
        figures = {"attempts": ATTEMPTS, "bytes_per_attempt": round(size / ATTEMPTS)}
        return figures | {name: _report(fleet, flags) for name, flags in CASES.items()}


def _report(fleet, flags):
    servers = {role: [psutil.Process(fleet.pid(role))] for role in ("coordinator", "nats")}
    before = cpu_seconds(servers) | {"command": _childrens_cpu_s()}
    began, waits_ms, output = time.monotonic(), [], fleet.folder / "report.json"
    with (
        output.open("w") as file,
        fleet.spawn("report", "--since", "30d", "--json", *flags, stdout=file) as report,
    ):
        while report.poll() is None:
            asked = time.monotonic()
            fleet.call("jobs")
            waits_ms.append(1000 * (time.monotonic() - asked))
            time.sleep(0.1)
    seconds, found = time.monotonic() - began, json.loads(output.read_text())
    used = growth(before, cpu_seconds(servers) | {"command": _childrens_cpu_s()})
    return {
        "cpu_seconds": {role: round(each, 2) for role, each in used.items()},
        "seconds": round(seconds, 2),
        "rows": len(found["rows"]),
        "booked_gpu_hours": round(found["total"]["booked_gpu_hours"]),
        "other_requests_ms": summary(waits_ms),
    }


def _childrens_cpu_s():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
