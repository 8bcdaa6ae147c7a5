"""The bytes that sizing counts on, against what agents and the archive really encode."""

import random

import msgspec

from gpufleet.bus import subjects
from gpufleet.coordinator.core.api import retirement
from gpufleet.coordinator.core.jobs import ledger
from gpufleet.coordinator.history.needs import ATTEMPT_S, COSTS, Census
from gpufleet.coordinator.jetstream import environments
from gpufleet.coordinator.jetstream.ledger import pack
from gpufleet.edge_agent.history import chunks
from gpufleet.key_file import KEY_BYTES
from gpufleet.schemas.messages.history import MINUTES, SAMPLES, chunk_of
from gpufleet.schemas.messages.link import Use
from gpufleet.schemas.messages.telemetry import GpuProcess, GpuReading, InstanceReading, Sample
from gpufleet.schemas.records import DayKey
from gpufleet.schemas.units import GIB
from tests.support.rig import Rig

MACHINE = "gpu-node-0123.cluster.example.org"
START = 1_800_014_400.0  # of a window of six hours
ONE_GPU = Census(machines=1, gpus=1, instances=1)
RECORD_BYTES = 30  # what JetStream counts for a message, besides its subject and its body


def sample(at):
    """A busy machine that runs one short job after another, with readings that pack badly."""
    job = str(1_000_000 + int((at - START) / ATTEMPT_S))
    used = {"cpu_utilization": 6400.5, "memory_used": 200 * GIB}
    gpu = GpuReading(
        index=0,
        uuid="GPU-1c7a9d52-0b1e-4c8f-9a3d-5e6f7a8b9c0d",
        model="NVIDIA A100-SXM4-80GB",
        **dict.fromkeys(["memory_total", "memory_used", "memory_free"], 40 * GIB),
        utilization=93.0,
        temperature=61.0,
        power=310.5,
        clock_sm=1410,
        clock_memory=1593,
        throttle_reasons=["power_cap"],
        ecc_corrected=0,
        ecc_uncorrected=0,
        job_count=1,
        processes=[GpuProcess(pid=471100, memory_used=40 * GIB, instance=f"{job}-0")],
    )
    own = {"memory_utilization": 39.0625, "gpu_utilization": 93.0, "gpu_memory_used": 40 * GIB}
    instance = InstanceReading(id=f"{job}-0", job=job, attempt=1, user="alexandra", gpus=[0], **used, **own)
    return Sample(
        **{"machine": MACHINE, "time": at, "seq": 10**6, "boot_id": "b" * 36, "fleet": "f" * 12, **used},
        memory_total=512 * GIB,
        gpus=[gpu],
        instances=[instance],
    )


def counted(subject, body):
    return RECORD_BYTES + len(subject) + len(body)


def is_close_above(size_key, per_s):
    return per_s <= COSTS[size_key].per_s(ONE_GPU) <= per_s * 1.15


def test_telemetry_takes_what_is_counted():
    size = counted(subjects.telemetry(MACHINE), msgspec.msgpack.encode(sample(START)))
    assert is_close_above("telemetry_size", size / 2), size


def test_chunks_take_what_is_counted():
    span_s, open_series, sizes = MINUTES.window_ms // 1000, {}, {SAMPLES: 0, MINUTES: 0}
    for second in range(0, span_s + 1, 2):
        for tier, series, table in chunks.add(open_series, sample(START + second)):
            subject = subjects.usage(MACHINE, tier.name, series, table.times_ms[0] // tier.period_ms)
            sizes[tier] += counted(subject, msgspec.msgpack.encode(chunk_of(table, MACHINE, series, False)))
    assert is_close_above("samples_size", sizes[SAMPLES] / span_s), sizes
    assert is_close_above("minutes_size", sizes[MINUTES] / span_s), sizes


def test_an_archived_job_with_a_usual_environment_takes_what_is_counted():
    rig, chance = Rig(), random.Random(1)
    rig.add(MACHINE)
    command = ["python", "train.py", *(f"--some-option-{number}=0.0001" for number in range(20))]
    request = {"gpus": 1, "memory": "16G", "time": "2h", "workdir": "/home/alice/projects/language-model"}
    env = {f"VARIABLE_{n}": f"/opt/software/packages/{chance.randbytes(20).hex()}/lib" for n in range(80)}
    rig.exit(job := rig.submit(command=command, name="learning-rate-sweep", env=env, **request))
    archived = retirement.bundle(rig.core.fleet, rig.core.fleet.state.jobs[int(job)])
    key = DayKey(name="k" * 12, material=bytes(KEY_BYTES), used_until=0)
    archived = msgspec.structs.replace(archived, template=environments.sealed(archived.template, key))
    size = counted("s" * 100, msgspec.json.encode(archived))
    assert is_close_above("archive_size", size / ATTEMPT_S), size


def test_the_ledger_takes_no_more_than_is_counted():
    rig, chance = Rig(checked=False), random.Random(1)
    rig.add(MACHINE)
    rig.exit(rig.submit(gpus=1))
    [entry] = ledger.entries_in(rig.core.fleet, *rig.core.fleet.state.ledger)
    entries = [
        msgspec.structs.replace(
            entry,
            job=chance.randrange(10**6),
            name=chance.randbytes(8).hex(),
            machine=f"gpu{chance.randrange(1000)}",
            gpu_uuids=(f"GPU-{chance.randbytes(18).hex()}",),
            **{key: chance.random() * START for key in ("started_at", "ended_at", *Use.__struct_fields__)},
        )
        for _ in range(ledger.MAX_BATCH_ENTRIES)
    ]
    size = sum(map(len, pack(entries).values())) / len(entries)
    assert size <= COSTS["ledger_size"].attempt <= size * 2, size
