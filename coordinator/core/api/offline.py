"""`plan --fleet`: the real core, on machines that a file declares."""

from gpufleet.coordinator.core.api.core import Core
from gpufleet.coordinator.core.api.settle import settle
from gpufleet.coordinator.core.model.fleet import Now
from gpufleet.coordinator.core.model.queue import Lane
from gpufleet.coordinator.core.model.state import StoredState
from gpufleet.coordinator.core.scheduling import admission
from gpufleet.schemas.inputs.config import CoordinatorConfig, DeclaredMachine, FleetFile
from gpufleet.schemas.inputs.request import JobRequest, check_combination
from gpufleet.schemas.messages.link import BATCH, Gpu, Inventory, Report
from gpufleet.schemas.messages.views import PlanView
from gpufleet.schemas.records import Identity
from gpufleet.schemas.version import __version__


def plan_offline(fleet_file: FleetFile, request: JobRequest) -> PlanView:
    """Plans in a core, at time 0, to which each machine has reported once."""
    check_combination(request)
    now = Now(0.0, 0.0)
    core = Core(StoredState(), 1, CoordinatorConfig(), now, Identity(fleet="offline", archive_key=""))
    for machine in fleet_file.machines:
        report = Report(incarnation=machine.name, process="", seq=0, time=0.0, inventory=_inventory(machine))
        core.report(machine.name, report, now)
    settle(core.fleet)
    admission.check_excluded(core.fleet, request.exclude)
    existing = tuple((machine.name, machine.existing) for machine in fleet_file.machines if machine.existing)
    want = admission.want_at_once(request)._replace(existing=existing)
    return admission.plan_view(core.fleet, Lane(0, "", want))


def _inventory(machine: DeclaredMachine) -> Inventory:
    cards = [group for group in machine.gpus for _ in range(group.count)]
    return Inventory(
        hostname=machine.name,
        address=machine.name,
        version=__version__,
        cores=tuple(range(machine.cpus)),
        memory=machine.memory,
        gpus=tuple(Gpu(i, f"{machine.name}:{i}", card.model, card.memory) for i, card in enumerate(cards)),
        pool=machine.pool,
        labels=machine.labels,
        simulated=True,
        abilities=(BATCH,),
        max_shared_cores=machine.max_shared_cores,
    )
