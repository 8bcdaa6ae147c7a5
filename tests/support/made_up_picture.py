"""A made-up picture of a busy fleet of simulated machines, with every state in it."""

import random

from gpufleet.client.watcher import Picture
from gpufleet.schemas.inputs.request import GpuAsk, JobRequest
from gpufleet.schemas.messages.link import Isolation, Outsider
from gpufleet.schemas.messages.telemetry import GpuReading, Sample
from gpufleet.schemas.messages.views import (
    GpuView,
    InstanceView,
    JobView,
    MachineView,
    StatusView,
    Totals,
    WarningView,
)
from gpufleet.schemas.units import GIB

NOW = 1_800_000_000.0
CARDS = [
    ("NVIDIA A100-SXM4-80GB", 80, 8),
    ("NVIDIA H100 80GB HBM3", 80, 8),
    ("NVIDIA GeForce RTX 4090", 24, 4),
]
NAMES = ["pretrain", "finetune", "eval", "sweep-lr", "embed", "distill", "notebook", "render"]
USERS = ["vision", "speech", "nlp", "robotics", "infra"]


def job(number, name, user, machine=None, gpus=(), reason=None, asks=()):
    state = "running" if machine else "pending"
    began = NOW - 60 - number * 7919 % 40000
    instance = InstanceView(
        id=f"{number}-0",
        attempt=1,
        machine=machine,
        gpus=list(gpus),
        simulated=bool(machine),
        ready=False,
        version=1,
        state=state,
        started_at=began if machine else None,
        **dict.fromkeys(("address", "cause", "exit_code", "reason", "ended_at")),
    )
    return JobView(
        id=str(number),
        name=name,
        kind="task",
        user=user,
        request=JobRequest(gpus=asks),
        submitted_at=began,
        state=state,
        reason=reason,
        counts={state: 1},
        instances=[instance],
        priority=0,
        totals=Totals(instances=1, gpus=len(gpus), cpus=1, memory=0),
        **dict.fromkeys(("model_id", "ended_at", "exit_code")),
    )


def picture(count):
    """Of each 40 machines, the 2nd has a quarantined GPU, the 3rd an outsider and the 4th an idle holder.
    The 7th is silent and the 12th drains.
    """
    made = Picture(status=StatusView(leader="coordinator-1", epoch=3, coordinators=[]), listed_at=NOW)
    chance = random.Random(1)
    for number in range(1, count + 1):
        _add_machine(made, number, chance)
    for model, gpus in [("h100", 8), ("a100", 8), ("4090", 4)] * (1 + count // 50):
        reason = f"waiting for {gpus} {model} GPUs"
        who = chance.choice(NAMES), chance.choice(USERS)
        made.jobs.append(job(len(made.jobs) + 1, *who, reason=reason, asks=(GpuAsk(model, gpus),)))
    return made


def _add_machine(made, number, chance):
    name, (model, gib, count) = f"gpu{number}.lab", CARDS[(number - 1) % 3]
    gpus = [
        GpuView(
            machine=name,
            index=index,
            uuid=f"GPU-{number}-{index}",
            model=model,
            memory_total=gib * GIB,
            memory_used=0,
            memory_free=gib * GIB,
            utilization=0.0,
            job_count=0,
            jobs=[],
            state="free",
            reason=None,
            mig=False,
            outsiders=(),
            simulated=True,
        )
        for index in range(count)
    ]
    rest, last = gpus[:], gpus[-1]
    if number % 40 == 2:
        rest.pop().state, last.reason = "quarantined", "Xid 79: fell off the bus"
    if number % 40 == 3:
        rest.pop().state, last.utilization, last.memory_used = "foreign", 41.0, 9 * GIB
        last.outsiders = (Outsider(pid=48113, user="guest", name="python", memory=9 * GIB),)
    while rest:
        taken = chance.choice([1, 2, 2, 4, 8])
        held, rest = rest[:taken], rest[taken:]
        idle = number % 40 == 4 and held[0].index == 0
        if idle or chance.random() < 0.8:
            _add_job(made, held, idle, chance)
    made.machines.append(
        MachineView(
            name=name,
            token=name,
            state="silent" if number % 40 == 7 else "ready",
            draining=number % 40 == 12,
            simulated=True,
            pool="desks" if count == 4 else "training",
            labels={"rack": f"r{number // 10}"},
            address="127.0.0.1",
            version="1",
            cpus=8 * count,
            cpus_booked=6.0 * sum(gpu.job_count for gpu in gpus),
            memory=64 * count * GIB,
            memory_booked=48 * GIB * sum(gpu.job_count for gpu in gpus),
            instance_count=0,
            isolation=Isolation(),
            problems=[],
            gpus=gpus,
        )
    )
    readings = [
        GpuReading(
            **{key: getattr(gpu, key) for key in ("index", "uuid", "model", "utilization", "memory_used")},
            temperature=32 + gpu.utilization * 0.45,
            power=55 + gpu.utilization * 3.2,
        )
        for gpu in gpus
    ]
    made.samples[name] = Sample(machine=name, time=NOW, seq=1, boot_id="b", gpus=readings)


def _add_job(made, held, idle, chance):
    machine, indexes = held[0].machine, [gpu.index for gpu in held]
    added = job(len(made.jobs) + 1, chance.choice(NAMES), chance.choice(USERS), machine, indexes)
    made.jobs.append(added)
    load, share = chance.choice([35, 70, 92, 97]), chance.uniform(0.2, 0.99)
    for gpu in held:
        gpu.state, gpu.jobs, gpu.job_count = "busy", [added.id], 1
        gpu.utilization = 0.0 if idle else min(load + chance.uniform(-6, 6), 100)
        gpu.memory_used = int(share * gpu.memory_total)
    if idle:
        where = {"machine": machine, "gpus": indexes, "simulated": True}
        made.warnings.append(
            WarningView(
                kind="idle", instance=f"{added.id}-0", job=added.id, user=added.user, message="", **where
            )
        )
