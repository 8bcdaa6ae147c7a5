"""The verbs that take a machine out of service and back, and the end of a drain's deadline."""

from msgspec.structs import replace

from coordinator.core.attempts import evict, lose
from coordinator.core.effects import Call
from coordinator.core.fleet import Fleet
from coordinator.core.lookup import find_machine
from coordinator.core.machine_views import machine_view
from schemas.api import ChangeMachine, DrainMachine
from schemas.errors import FleetError
from schemas.records import Machine, Removal
from schemas.units import plural
from schemas.views import MachineView


def drain(fleet: Fleet, _call: Call, request: DrainMachine) -> MachineView:
    """Draining again without a deadline keeps the one that was set."""
    machine = find_machine(fleet, request.machine)
    deadline = machine.drain_deadline if request.deadline is None else fleet.now.wall + request.deadline
    return _change(fleet, replace(machine, draining=True, drain_deadline=deadline), "draining")


def resume(fleet: Fleet, _call: Call, request: ChangeMachine) -> MachineView:
    machine = find_machine(fleet, request.machine)
    return _change(fleet, replace(machine, draining=False, drain_deadline=None), "resumed")


def remove(fleet: Fleet, call: Call, request: ChangeMachine) -> MachineView:
    """Gives up a silent machine's instances as lost. If it ever returns, it stops them and joins anew."""
    machine = find_machine(fleet, request.machine)
    name, booked = machine.name, list(fleet.state.booked_on(machine.name).values())
    if name in fleet.attendance.awaited:
        raise FleetError("unavailable", f"a new leader is still waiting to hear from {name}; try again")
    if fleet.attendance.is_ready(name):
        if booked:
            remedy = f"first run `gpufleet machine drain {name} --wait`, with --deadline to stop them"
            raise FleetError("invalid_request", f"{name} runs {plural(len(booked), 'instance')}; {remedy}")
        fleet.put(Removal(name=name, process=fleet.attendance[name].process))
    for instance in booked:
        lose(fleet, instance, f"{call.user} removed {name}")
    view = replace(machine_view(fleet, machine), state="removed")
    fleet.delete(machine)
    fleet.attendance.strike(name)
    fleet.fell_silent.pop(name, None)
    fleet.warnings.pop(name, None)
    fleet.announce("machine", name, "removed")
    return view


def enforce_deadlines(fleet: Fleet) -> None:
    for name in sorted(fleet.draining):
        machine = fleet.state.machines.get(name)
        if machine and machine.drain_deadline is not None and machine.drain_deadline <= fleet.now.wall:
            for instance in list(fleet.state.booked_on(name).values()):
                if instance.phase != "stopping" and instance.stop_as is None:
                    evict(fleet, instance, f"the deadline for draining {name} passed")


def _change(fleet: Fleet, machine: Machine, change: str) -> MachineView:
    if machine != fleet.state.machines[machine.name]:
        fleet.put(machine)
        fleet.touch_with_jobs(machine.name)
        fleet.announce("machine", machine.name, change)
    return machine_view(fleet, machine)
