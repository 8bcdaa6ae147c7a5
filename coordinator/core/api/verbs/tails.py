"""The `log-tail` verb: decides who may read which subject. The reader in coordinator/usage fetches it."""

import re

from gpufleet.coordinator.core.model.effects import Call, ReadTail
from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.coordinator.core.model.lookup import find_own_job
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.tails import AskTail


def log_tail(fleet: LiveFleet, call: Call, request: AskTail) -> ReadTail:
    if not (found := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", request.instance)):
        raise FleetError(
            "invalid_request", f"instance: {request.instance!r} is not an instance id such as 12-0"
        )
    if instance := find_own_job(fleet, call, found[1]).members.by_index.get(int(found[2])):
        # Only the machine that ran an attempt speaks for it.
        machines = {each.attempt: each.machine for each in instance.earlier}
        if machine := machines.get(request.attempt, instance.machine):
            fleet_id = fleet.state.identity.fleet
            return ReadTail(call.reply, machine, fleet_id, instance.id, request.attempt, request.stream)
    raise FleetError("not_found", f"attempt {request.attempt} of {request.instance} has not run")
