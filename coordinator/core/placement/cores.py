"""CPU pinning. An instance gets whole cores with nothing else pinned, plus a fraction of one more."""

from gpufleet.coordinator.core.placement.model import Room
from gpufleet.schemas.messages.link import PIECES_PER_CORE


def pin_capacity(room: Room, pieces: int) -> int:
    """How many instances of this size can be pinned. The caller checks reserved CPU time."""
    whole, fraction = divmod(pieces, PIECES_PER_CORE)
    unpinned = len(_unpinned(room))
    if not fraction:
        return unpinned // whole
    slots = sum(free // fraction for free, _ in _partly_free(room))
    per_core = PIECES_PER_CORE // fraction
    # n instances take n * whole cores, and (n - slots) / per_core more for their fractions.
    count = (unpinned * per_core + slots) // (whole * per_core + 1)
    if whole:
        count = min(count, unpinned // whole)
    if (limit := room.inventory.max_shared_cores) is not None:
        count = min(count, slots + max(limit - len(room.shared_cores), 0) * per_core)
    return count


def pin(room: Room, pieces: int) -> tuple[tuple[int, int], ...]:
    """One instance's cores, as (core, pieces). It must fit, and it lowers `pin_capacity` by exactly one."""
    whole, fraction = divmod(pieces, PIECES_PER_CORE)
    unpinned = _unpinned(room)
    cores = [(core, PIECES_PER_CORE) for core in unpinned[:whole]]
    if fraction:
        shared = [(free, core) for free, core in _partly_free(room) if free >= fraction]
        cores.append((min(shared)[1] if shared else unpinned[whole], fraction))
    return tuple(sorted(cores))


def _unpinned(room: Room) -> list[int]:
    return [core for core in room.inventory.cores if core not in room.pinned]


def _partly_free(room: Room) -> list[tuple[int, int]]:
    """(free pieces, core). A booking may name a core that the machine has since lost."""
    return [
        (PIECES_PER_CORE - room.pinned[core], core)
        for core in room.shared_cores
        if room.pinned[core] < PIECES_PER_CORE and core in room.inventory.cores
    ]
