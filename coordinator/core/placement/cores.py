"""Core plans: whole cores that nobody has touched, plus a fraction of one further core."""

from gpufleet.coordinator.core.placement.model import Room
from gpufleet.schemas.messages.link import PIECES_PER_CORE


def core_plans(room: Room, pieces: int) -> int:
    """How many instances of this size can be pinned, if reserved CPU time is left aside."""
    whole, fraction = divmod(pieces, PIECES_PER_CORE)
    untouched = len(_untouched(room))
    if not fraction:
        return untouched // whole
    slots = sum(free // fraction for free, _ in _partly_free(room))
    per_core = PIECES_PER_CORE // fraction
    # n plans take n * whole cores, and (n - slots) / per_core more for their fractions.
    plans = (untouched * per_core + slots) // (whole * per_core + 1)
    if whole:
        plans = min(plans, untouched // whole)
    if (limit := room.inventory.max_shared_cores) is not None:
        plans = min(plans, slots + max(limit - len(room.shared_cores), 0) * per_core)
    return plans


def pin(room: Room, pieces: int) -> tuple[tuple[int, int], ...]:
    """The next plan, as (core, pieces). There must be one; exactly one fewer is left after it."""
    whole, fraction = divmod(pieces, PIECES_PER_CORE)
    untouched = _untouched(room)
    cores = [(core, PIECES_PER_CORE) for core in untouched[:whole]]
    if fraction:
        shared = [(free, core) for free, core in _partly_free(room) if free >= fraction]
        cores.append((min(shared)[1] if shared else untouched[whole], fraction))
    return tuple(sorted(cores))


def _untouched(room: Room) -> list[int]:
    return [core for core in room.inventory.cores if core not in room.pinned]


def _partly_free(room: Room) -> list[tuple[int, int]]:
    """(free pieces, core). A booking may name a core that the machine has since lost."""
    return [
        (PIECES_PER_CORE - room.pinned[core], core)
        for core in room.shared_cores
        if room.pinned[core] < PIECES_PER_CORE and core in room.inventory.cores
    ]
