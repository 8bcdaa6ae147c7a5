"""Works out what follows from the latest writes: job states, free room, and new placements."""

from gpufleet.coordinator.core.jobs import lifecycle
from gpufleet.coordinator.core.model.fleet import Fleet
from gpufleet.coordinator.core.scheduling import scheduler
from gpufleet.coordinator.core.scheduling.capacity import derive_machines
from gpufleet.coordinator.core.services.reconcile import step_services

# Bounds one turn of the event loop, so that filling an empty fleet cannot cost the lease.
MAX_PLACEMENTS_AT_ONCE = 200
# Each placement looks at every lane first, and this many cost about as much as the placement itself.
LANES_PER_PLACEMENT = 8


def settle(fleet: Fleet) -> bool:
    """True if more could be placed, so that the caller should come back soon."""
    if is_settled(fleet):
        return False
    fleet.worth_a_pass |= fleet.unsettled
    for _ in range(MAX_PLACEMENTS_AT_ONCE // (1 + len(fleet.queue.lanes) // LANES_PER_PLACEMENT) or 1):
        refresh(fleet)
        if not (step_services(fleet) or (fleet.worth_a_pass and scheduler.place_next(fleet))):
            fleet.unsettled = fleet.worth_a_pass = False
            return False
    refresh(fleet)
    fleet.unsettled = True
    return True


def is_settled(fleet: Fleet) -> bool:
    return not (fleet.touched_jobs or fleet.touched_machines or fleet.services.due or fleet.unsettled)


def refresh(fleet: Fleet) -> None:
    while fleet.touched_jobs:
        jobs, fleet.touched_jobs = fleet.touched_jobs, {}
        for job in jobs:
            lifecycle.advance(fleet, job)
    derive_machines(fleet)
