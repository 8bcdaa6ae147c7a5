"""The verbs that only read."""

import re
from collections.abc import Iterable

import msgspec
from msgspec import Raw

from gpufleet.coordinator.core.model.effects import Call, ListArchive, ReadTail
from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.coordinator.core.model.lookup import dossier_of, find_job, find_machine, find_own_job, unpack
from gpufleet.coordinator.core.views import job_views
from gpufleet.coordinator.core.views.machine_views import gpu_views, machine_view
from gpufleet.coordinator.core.views.pages import number_in, page
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages import api
from gpufleet.schemas.messages.tails import AskTail
from gpufleet.schemas.messages.views import JobView, MachineView, Page
from gpufleet.schemas.records import ArchivedJob

IN_ARCHIVE = "archive:"  # starts a cursor that has gone past the jobs in etcd


def job(fleet: LiveFleet, call: Call, request: api.ShowJob) -> JobView:
    dossier = find_job(fleet, call, request.job)
    trusted = dossier.job.user == call.user or fleet.is_admin(call.user)
    return job_views.job_view(fleet, dossier, with_env=trusted)


def jobs(fleet: LiveFleet, call: Call, request: api.ListJobs) -> Page[Raw] | ListArchive:
    cursor = request.cursor or "0"
    start = number_in(cursor.removeprefix(IN_ARCHIVE))
    if cursor.startswith(IN_ARCHIVE):
        return ListArchive(call, start)

    def entry(job_id: int) -> JobView | None:
        dossier = dossier_of(fleet, job_id)
        return job_views.job_view(fleet, dossier) if request.user in (None, dossier.job.user) else None

    ids = (fleet.state.jobs if request.all else fleet.state.live_jobs).irange(start)
    some_archived = len(fleet.state.jobs) < fleet.state.identity.next_job - 1
    then = f"{IN_ARCHIVE}1" if request.all and some_archived else None
    return page(((str(i), entry(i)) for i in ids), request.limit, then)


def archived_jobs(
    fleet: LiveFleet, request: api.ListJobs, found: Iterable[tuple[int, ArchivedJob]], more_from: int | None
) -> Page[Raw]:
    """A page from the archive. `found` has each job's stream sequence, and only its first instances."""

    def entry(archived: ArchivedJob) -> JobView | None:
        if archived.job.id in fleet.state.jobs or request.user not in (None, archived.job.user):
            return None
        return msgspec.structs.replace(job_views.job_view(fleet, unpack(archived)), counts=archived.counts)

    then = None if more_from is None else f"{IN_ARCHIVE}{more_from}"
    listed = page(((f"{IN_ARCHIVE}{seq}", entry(archived)) for seq, archived in found), request.limit, then)
    return Page(listed.items, listed.next, fleet.archive_cut_at)


def instances(fleet: LiveFleet, call: Call, request: api.ListInstances) -> Page[Raw]:
    dossier = find_job(fleet, call, request.job)
    found = job_views.instances_of(dossier, number_in(request.cursor or "0"), past=request.all)
    return page(((str(i.index), job_views.instance_view(fleet, dossier, i)) for i in found), request.limit)


def machine(fleet: LiveFleet, _call: Call, request: api.ShowMachine) -> MachineView:
    return machine_view(fleet, find_machine(fleet, request.machine))


def machines(fleet: LiveFleet, _call: Call, request: api.Listing) -> Page[Raw]:
    table = fleet.state.machines
    names = table.irange(request.cursor)
    return page(((name, machine_view(fleet, table[name])) for name in names), request.limit)


def gpus(fleet: LiveFleet, _call: Call, request: api.Listing) -> Page[Raw]:
    first_machine, _, first_index = (request.cursor or ":0").rpartition(":")
    start = first_machine, number_in(first_index)
    entries = (
        (f"{name}:{gpu.index}", gpu)
        for name in fleet.state.machines.irange(first_machine)
        for gpu in gpu_views(fleet, fleet.state.machines[name])
        if (name, gpu.index) >= start
    )
    return page(entries, request.limit)


def log_tail(fleet: LiveFleet, call: Call, request: AskTail) -> ReadTail:
    """Decides who may read which subject. The reader in coordinator/usage fetches it."""
    if not (found := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", request.instance)):
        raise FleetError(
            "invalid_request", f"instance: {request.instance!r} is not an instance id such as 12-0"
        )
    if instance := find_own_job(fleet, call, found[1]).members.by_index.get(int(found[2])):
        # Only the machine that ran an attempt speaks for it.
        machines = {each.attempt: each.machine for each in instance.earlier}
        if machine := machines.get(request.attempt, instance.machine):
            fleet_id = fleet.state.identity.fleet
            return ReadTail(
                call.reply, machine, fleet_id, instance.id, request.attempt, request.stream, call.user
            )
    raise FleetError("not_found", f"attempt {request.attempt} of {request.instance} has not run")
