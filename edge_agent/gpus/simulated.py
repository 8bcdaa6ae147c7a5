"""The made-up GPUs of a simulated machine, and their readings. No I/O."""

import uuid
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpufleet.edge_agent.gpus.cards import GpuSurvey, NvmlCard, reading_of
from gpufleet.edge_agent.gpus.readings import AttemptUsage, CpuCounter
from gpufleet.schemas.inputs.config import Hardware
from gpufleet.schemas.messages.link import Gpu


def declared(machine: str, hardware: Hardware) -> tuple[Gpu, ...]:
    kinds = [kind for kind in hardware.gpus for _ in range(kind.count)]
    return tuple(
        Gpu(index, f"GPU-{uuid.uuid5(uuid.NAMESPACE_URL, f'{machine}/{index}')}", kind.model, kind.memory)
        for index, kind in enumerate(kinds)
    )


def simulate(
    gpus: tuple[Gpu, ...], running: Iterable[AttemptUsage], counters: Mapping[str, CpuCounter]
) -> GpuSurvey:
    """Utilization is the tasks' CPU use in percent of a core. Memory is their RAM, each up to its share."""
    busy = {gpu.uuid: 0.0 for gpu in gpus}
    used = {gpu.uuid: 0 for gpu in gpus}
    for attempt in running:
        for name in busy.keys() & attempt.booking.gpus:
            busy[name] += counters[attempt.key].utilization or 0
            used[name] += attempt.simulated_gpu_bytes
    readings = []
    for gpu in gpus:
        total, utilization = gpu.memory_total or 0, round(min(busy[gpu.uuid], 100.0), 1)
        card = NvmlCard(
            memory_used=min(used[gpu.uuid], total),
            memory_free=max(total - used[gpu.uuid], 0),
            utilization=utilization,
            temperature=round(30 + 0.45 * utilization, 1),
            power=round(50 + 2.5 * utilization, 1),
        )
        readings.append(replace(reading_of(gpu, card), simulated=True))
    return GpuSurvey(gpus, tuple(readings))
