"""Finds room for a service's instances, and books it.

New instances that a user or the autoscaler asks for respect the queue. An instance that replaces or
restarts one goes first, or a waiting task would take the room that it has just freed.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.coordinator.core.model.wants import Want
from gpufleet.coordinator.core.placement.fit import capacity, place
from gpufleet.coordinator.core.placement.model import Placement, Shape, demand_of
from gpufleet.coordinator.core.scheduling import bookings
from gpufleet.coordinator.core.scheduling.accounts import broken_limit, plan_within_quota
from gpufleet.coordinator.core.scheduling.capacity import derive_machines
from gpufleet.coordinator.core.services.roster import ServiceRoster, change_service, roster_of
from gpufleet.schemas.inputs.request import Strategy
from gpufleet.schemas.records import Instance


def want_of(roster: ServiceRoster, shape: Shape, instead_of: Instance | None = None) -> Want:
    existing = roster.on_machines()
    if instead_of is not None and instead_of.machine is not None:
        existing[instead_of.machine] -= 1
    return Want(
        demand_of(roster.request), shape, None, tuple(sorted((+existing).items())), roster.request.dataset
    )


def spread(roster: ServiceRoster, count: int) -> Shape:
    """How the template places further instances when nobody names a strategy."""
    strategy: Strategy = "pack" if roster.request.strategy == "pack" else "auto"
    return Shape(count=count, strategy=strategy, max_per_machine=roster.request.max_per_machine)


def room_for(
    fleet: LiveFleet, roster: ServiceRoster, instance: Instance, *, in_its_place: bool = False
) -> Placement | None:
    """Where the current version of an instance fits. `in_its_place` counts its own booking as free."""
    free, freed = fleet.offers.free, {}
    if in_its_place and instance.machine in free.by_machine:
        site = fleet.offers.sites[instance.machine]
        others = list(site.lasting)
        others.remove(instance.booking)
        holds = fleet.offers.holds[site.name]
        freed[site.name] = fleet.offers.room(replace(site, lasting=tuple(others)), [h.booking for h in holds])
    with free.overridden(freed):
        if instance.home is not None:
            found = _on_machine(fleet, roster, instance.home, 1, alone=in_its_place)
            return found[0] if found else None
        want = want_of(roster, spread(roster, 1), instance)
        planned = plan_within_quota(fleet, free, roster.job.user, want, alone=in_its_place)
        return planned[1][0] if planned else None


def start(fleet: LiveFleet, roster: ServiceRoster, instance: Instance, placement: Placement) -> None:
    update = roster.service.updates[-1].number if roster.service.updates else 0
    bookings.start(fleet, replace(instance, version=roster.job.version, update=update), placement, True)
    # A start that follows a refusal is no progress, or refusals would keep an update alive for ever.
    is_first = instance.attempt == 1 or instance.version != roster.job.version
    if is_first and (updates := roster.service.updates) and updates[-1].under_way:
        latest = replace(updates[-1], progress_at=fleet.now.wall)
        change_service(fleet, instance.job, updates=(*updates[:-1], latest))
    derive_machines(fleet)


def add(
    fleet: LiveFleet,
    job_id: int,
    placements: Sequence[Placement],
    *,
    tied: bool = False,
    env: Mapping[str, str] = {},
    dataset: str | None = None,
    replaces: int | None = None,
) -> list[str]:
    """New instances, and their ids. `tied` ones stay on their machines."""
    roster = roster_of(fleet, job_id)
    first = roster.job.size
    fleet.put(replace(roster.job, size=first + len(placements)))
    for index, placement in enumerate(placements, first):
        home = placement.machine if tied else None
        start(
            fleet,
            roster,
            Instance(job=job_id, index=index, home=home, env=dict(env), dataset=dataset, replaces=replaces),
            placement,
        )
    return [f"{job_id}-{first + offset}" for offset in range(len(placements))]


def start_replacement(fleet: LiveFleet, roster: ServiceRoster, old: Instance) -> bool:
    if (placement := room_for(fleet, roster, old)) is None:
        return False
    add(
        fleet,
        old.job,
        [placement],
        tied=old.home is not None,
        env=old.env,
        dataset=old.dataset,
        replaces=old.index,
    )
    return True


def top_up(fleet: LiveFleet, job_id: int, machines: Iterable[str]) -> None:
    """The lasting `fill` of a standing service: each of these machines takes as many as it lacks and can."""
    roster = roster_of(fleet, job_id)
    existing, count = roster.on_machines(), roster.request.count or 1
    for name in machines:
        if existing[name] < count and (
            placements := _on_machine(fleet, roster, name, count - existing[name])
        ):
            add(fleet, job_id, placements, tied=True)


def _on_machine(
    fleet: LiveFleet, roster: ServiceRoster, name: str, most: int, *, alone: bool = False
) -> list[Placement]:
    demand, room = demand_of(roster.request), fleet.offers.free.by_machine.get(name)
    count = min(most, capacity(room, demand)) if room else 0
    placements = place(room, demand, count) if room and count else []
    while placements and broken_limit(fleet, roster.job.user, placements, alone=alone):
        placements.pop()
    return placements
