"""Writes a plan into the records: instances, their ports, and a group's rendezvous."""

import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from gpufleet.coordinator.core.jobs.transitions import move
from gpufleet.coordinator.core.model import streaks
from gpufleet.coordinator.core.model.elements import new_indexes
from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.coordinator.core.model.groups import Group, next_group
from gpufleet.coordinator.core.model.versions import next_version
from gpufleet.coordinator.core.model.wants import Want, next_pending
from gpufleet.coordinator.core.placement.model import Placement
from gpufleet.schemas.inputs.request import AUTO_PORT
from gpufleet.schemas.messages.link import Booking, Inventory, Rendezvous
from gpufleet.schemas.records import Instance, Job

_SHARED_COUNTS = ("attempt", "retries_used", "requeues_used")  # the same for all members of a group


def book(fleet: LiveFleet, job: Job, version: int, want: Want, placements: Sequence[Placement]) -> None:
    """Gives the placements to a whole group, to one instance that is retried, or to new instances."""
    request, members = fleet.state.templates(job.id)[version].request, fleet.state.members(job.id)
    if group := next_group(job, request, members, version):
        instances = _ranks(fleet, job, group, len(placements))
    elif pending := next_pending(fleet.state, job, version):
        instances = [pending]
    else:
        instances = [Instance(job=job.id, index=i) for i in new_indexes(request, members, len(placements))]
    # With `span`, `each` or `fill`, only the plan says how many instances the job has.
    is_whole_job = not request.elements and (group or not members.by_index)

    booked = []
    for instance, placement in zip(instances, placements, strict=True):
        needs_port = group.rank_of(instance) == 0 if group else request.port == AUTO_PORT
        home = placement.machine if want.shape.strategy in ("each", "fill") else instance.home
        due_at = None if want.holds_s is None else fleet.now.wall + want.holds_s
        instance = replace(instance, version=next_version(job, instance), home=home, due_at=due_at)
        booked.append(start(fleet, instance, placement, needs_port))
    job = streaks.after_placement(job, placements[0].machine, fleet.now.wall)
    if group and request.elements:  # in the job's record, these would add up without a bound
        fleet.put(replace(booked[0], rendezvous=_rendezvous(fleet, placements, booked[0])))
    elif group:
        job = replace(job, rendezvous=_rendezvous(fleet, placements, booked[0]))
    if is_whole_job and job.size != len(booked):
        job = replace(job, size=len(booked))
    if job is not fleet.state.jobs[job.id]:
        fleet.put(job)


def start(fleet: LiveFleet, instance: Instance, placement: Placement, needs_port: bool) -> Instance:
    machine, booking, indexes = placement
    inventory = fleet.state.machines[machine].inventory
    if needs_port and booking.port is None:
        booking = replace(booking, port=_free_port(fleet, machine, instance))
    instance = move(
        instance,
        "placed",
        "starting",
        machine=machine,
        booking=booking,
        gpu_indexes=tuple(indexes),
        address=address_of(inventory, booking),
        simulated=inventory.simulated,
        reason=None,
    )
    fleet.put(instance)
    fleet.announce("job", instance.job, "placed", instance=instance.id, machine=machine, gpus=indexes)
    return instance


def _ranks(fleet: LiveFleet, job: Job, group: Group, count: int) -> list[Instance]:
    """The group's instances, made `count` in number: a retried span may need more machines, or fewer."""
    ranks = list(group.members.in_order())
    for surplus in ranks[count:]:
        fleet.delete(surplus)
    counts = {name: getattr(ranks[0], name) for name in _SHARED_COUNTS} if ranks else {}
    new = [
        Instance(job=job.id, index=group.indexes.start + rank, **counts) for rank in range(len(ranks), count)
    ]
    return ranks[:count] + new


def _rendezvous(fleet: LiveFleet, placements: Sequence[Placement], first: Instance) -> Rendezvous:
    assert first.booking.port is not None
    return Rendezvous(
        address=fleet.state.machines[placements[0].machine].inventory.address,
        port=first.booking.port,
        peers={placement.machine: tuple(placement.gpu_indexes) for placement in placements},
    )


def _free_port(fleet: LiveFleet, machine: str, instance: Instance) -> int:
    """The search starts at a hash of the attempt, so a retry avoids a port that another program holds.

    The fleet's id is in the hash too, as several local fleets may share a host.
    """
    first, last = fleet.state.machines[machine].inventory.ports
    taken = {other.booking.port for other in fleet.state.booked_on(machine).values()}
    seed = f"{fleet.state.identity.fleet} {instance.attempt_key}"
    size, offset = last - first + 1, zlib.crc32(seed.encode())
    ports = (first + (offset + step) % size for step in range(size))
    return next(port for port in ports if port not in taken)


def address_of(inventory: Inventory, booking: Booking) -> str | None:
    host = f"[{inventory.address}]" if ":" in inventory.address else inventory.address
    return None if booking.port is None else f"{host}:{booking.port}"
