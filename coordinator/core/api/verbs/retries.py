"""The `retry` verb: the same job goes on, with new attempts for the instances that did not succeed."""

from msgspec.structs import replace

from gpufleet.coordinator.core.api.verbs import secrets
from gpufleet.coordinator.core.api.verbs.tasks import (
    changed_request,
    check_new_job,
    settled_view,
    with_dependencies,
)
from gpufleet.coordinator.core.jobs import lifecycle, old_jobs
from gpufleet.coordinator.core.jobs.attempts import away_from, next_attempt
from gpufleet.coordinator.core.model.effects import Call
from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.coordinator.core.model.groups import groups_with
from gpufleet.coordinator.core.model.lookup import Dossier, find_own_job
from gpufleet.coordinator.core.model.versions import next_version
from gpufleet.coordinator.core.model.wants import first_want
from gpufleet.coordinator.core.placement.fit import capacity
from gpufleet.coordinator.core.placement.model import Shape, demand_of
from gpufleet.coordinator.core.scheduling import admission
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.request import KEYS_FIXED_IN_RETRY, JobRequest
from gpufleet.schemas.messages.api import RetryJob
from gpufleet.schemas.messages.views import JobView
from gpufleet.schemas.records import BOOKED, Instance, Job, Phase, Template


def retry(fleet: LiveFleet, call: Call, asked: RetryJob) -> JobView:
    """The changes apply to the request that each of those instances last had, and to no other instance."""
    old, own_request, members, templates = dossier = find_own_job(fleet, call, asked.job)
    again = _to_retry(dossier)
    takes_unplaced = old.ended and len(members.by_index) < old.size
    versions = sorted(
        {next_version(old, each) for each, _ in again} | ({old.version} if takes_unplaced else set())
    )
    _check_retryable(dossier, versions)
    if fixed := [key for key in KEYS_FIXED_IN_RETRY if key in asked.changes]:
        raise FleetError("invalid_request", f"a retry cannot change {fixed[0]}; submit a new job")
    changed = [_changed(fleet, call, asked, dossier, templates[version].request) for version in versions]
    job, requests = changed[0][0], [request for _, request in changed]
    values = [secrets.values_for(fleet, old.user, request) for request in requests]

    # The instances of a live job that still run keep the secrets that they have.
    is_changed = requests != [templates[version].request for version in versions] or (
        not old.ended and values != [templates[version].secrets for version in versions]
    )
    numbers = {
        version: max(templates) + i if is_changed else version for i, version in enumerate(versions, 1)
    }
    job = replace(
        job,
        version=numbers[versions[0]] if takes_unplaced or len(again) == old.size else old.version,
        priority=requests[0].priority if "priority" in asked.changes else old.priority,
        held=old.held and not old.ended,  # its waiting instances may have run since the backup
        retry_keeps_results=old.retry_keeps_results
        or any(request.keeps_results for request in (own_request, *requests)),
    )

    if old.id not in fleet.state.jobs:  # it comes back from the archive
        old_jobs.enter(fleet, dossier)
        for instance in members.in_order():
            fleet.put(instance)
        for template in templates.values():
            fleet.put(template)
    for version, request, own in zip(versions, requests, values, strict=True):
        if is_changed or own != templates[version].secrets:
            fleet.put(Template(job=job.id, version=numbers[version], request=request, secrets=own))
    fleet.put(job)
    demands = dict(zip(versions, map(demand_of, requests), strict=True))
    for instance, culprit in again:
        version, room = next_version(old, instance), fleet.offers.empty.by_machine.get(instance.home or "")
        home = instance.home if room and capacity(room, demands[version]) else None
        pending = away_from(culprit, next_attempt(instance, "retry"))
        fleet.put(replace(pending, version=numbers[version], retries_used=0, requeues_used=0, home=home))
    lifecycle.announce_job(fleet, job, "retried")
    return settled_view(fleet, job)


def _to_retry(dossier: Dossier) -> list[tuple[Instance, Instance]]:
    """Each instance that goes again, with the one whose failure is the reason: itself, or a peer."""
    job, request, members, _ = dossier
    if not request.is_gang:
        return [(each, each) for each in members.having("failed", "stopped")]
    # A job that was skipped has ended with its instances still pending.
    phases: tuple[Phase, ...] = ("failed", "stopped", "pending") if job.ended else ("failed", "stopped")
    again = []
    for group in groups_with(job, request, members, *phases):
        if not group.members.count(*BOOKED):
            culprit = lifecycle.first_unsuccessful(group.members)
            again += [(each, culprit or each) for each in group.members.in_order()]
    return again


def _changed(
    fleet: LiveFleet, call: Call, asked: RetryJob, dossier: Dossier, request: JobRequest
) -> tuple[Job, JobRequest]:
    """The job as it goes on, and one of its requests with the changes. Refuses what could not run."""
    old, before = dossier.job, request
    request = changed_request(fleet, call, request, asked.changes)
    secrets.check_change(call, old.user, before, request)
    check_new_job(fleet, request)
    if old.ended:
        admission.check_room(fleet, old.user, request)
    want = first_want(request)
    whole = request.is_gang or not dossier.members.by_index
    admission.check_possible(fleet, old.user, want if whole else want._replace(shape=Shape()))
    job, request = with_dependencies(fleet, call, lifecycle.reopened(old), request)
    if job.verdict or (not old.ended and (job.after_ok or job.after_any)):
        raise FleetError(
            "invalid_request", f"job {job.id} cannot go again yet: {job.reason or 'it still runs'}"
        )
    return job, request


def _check_retryable(dossier: Dossier, versions: list[int]) -> None:
    (job, request, members, templates), has_any = dossier, bool(versions)
    if job.adopted:
        raise FleetError(
            "invalid_request", f"job {job.id} was adopted without its environment; submit it anew"
        )
    if job.service is not None:
        raise FleetError(
            "invalid_request", f"{job.name} is a service; use `service restart` or `service create`"
        )
    if not job.ended and (job.verdict or (request.is_gang and members.count(*BOOKED) and not has_any)):
        raise FleetError("invalid_request", f"job {job.id} still runs; wait for its end, or stop it first")
    if job.state == "succeeded" or not has_any:
        raise FleetError(
            "invalid_request", f"nothing of job {job.id} has failed; submit it again to repeat it"
        )
    if any(templates[version].env_dropped for version in versions):
        raise FleetError(
            "invalid_request",
            f"the environment of job {job.id} is no longer kept; submit it anew, "
            f"as `gpufleet job {job.id}` shows it",
        )
