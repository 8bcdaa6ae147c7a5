"""What a task sees: its arguments and its variables."""

import re
from collections.abc import Mapping

import msgspec

from edge_agent.core.state import Start
from schemas.link import Rendezvous

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_FRACTION_STEPS = 10_000


def arguments(start: Start, machine_memory: int) -> list[str]:
    values = _placeholders(start, machine_memory)
    return [_fill(word, values) for word in start.spec.command]


def variables(start: Start, machine: str, machine_memory: int) -> dict[str, str]:
    """The job's own win over those for a rendezvous, and lose to those that say what is booked."""
    assignment, booking = start.note.assignment, start.note.assignment.booking
    values = _placeholders(start, machine_memory)
    env = {name: _fill(value, values) for name, value in start.spec.env.items()}
    if assignment.rendezvous:
        env = _for_rank(start, assignment.rendezvous, env) | env
    elif booking.port is not None:
        env["PORT"] = str(booking.port)
    if start.files.dataset:
        env["GPUFLEET_DATASET"] = start.files.dataset
    if "vram_fraction" in values:
        env["GPUFLEET_VRAM_BYTES"] = str(booking.vram)
        env["GPUFLEET_VRAM_FRACTION"] = values["vram_fraction"]
    return env | {
        "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in start.gpus),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GPUFLEET_GPU_UUIDS": ",".join(booking.gpus),
        "GPUFLEET_JOB": str(assignment.job),
        "GPUFLEET_INSTANCE": start.note.instance,
        "GPUFLEET_ATTEMPT": str(start.note.number),
        "GPUFLEET_MACHINE": machine,
        "GPUFLEET_INDEX": str(assignment.index),
    }


def _for_rank(start: Start, rendezvous: Rendezvous, own: Mapping[str, str]) -> dict[str, str]:
    meeting = {
        "MASTER_ADDR": rendezvous.address,
        "MASTER_PORT": str(rendezvous.port),
        "NODE_RANK": str(start.note.assignment.index),
        "NNODES": str(len(rendezvous.peers)),
    }
    # torchrun reads each of its flags from PET_<FLAG>, and ignores the plain names.
    torchrun = {f"PET_{name}": own.get(name, value) for name, value in meeting.items()}
    torchrun["PET_NPROC_PER_NODE"] = str(max(len(start.gpus), 1))
    env = meeting | torchrun | {"GPUFLEET_PEERS": msgspec.json.encode(rendezvous.peers).decode()}
    if start.interface:
        env["NCCL_SOCKET_IFNAME"] = env["GLOO_SOCKET_IFNAME"] = start.interface
    return env


def _placeholders(start: Start, machine_memory: int) -> dict[str, str]:
    assignment, booking = start.note.assignment, start.note.assignment.booking
    values = assignment.values | {"index": str(assignment.index)}
    port = assignment.rendezvous.port if assignment.rendezvous else booking.port
    if port is not None:
        values["port"] = str(port)
    if booking.vram and start.gpus:
        # Of the largest card, so that it is within the share on each. Unified memory gives no total.
        total = max(gpu.memory_total or machine_memory for gpu in start.gpus)
        values["vram_fraction"] = str(min(booking.vram, total) * _FRACTION_STEPS // total / _FRACTION_STEPS)
    return values


def _fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)
