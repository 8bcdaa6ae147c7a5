"""Finds the instance that a caller of `stop`, `retry` or `wait` means."""

import re
from typing import NamedTuple

from gpufleet.coordinator.core.model.effects import Call
from gpufleet.coordinator.core.model.fleet import LiveFleet
from gpufleet.coordinator.core.model.lookup import Dossier, check_may_change, find_job
from gpufleet.schemas.errors import FleetError


class Target(NamedTuple):
    dossier: Dossier
    # None for the whole job. That is also what a rank means, since a gang ends and is retried as one.
    element: int | None


def find_target(fleet: LiveFleet, call: Call, reference: str, instance: str | None) -> Target:
    """`reference` is a job, or an instance such as `12-3`. A job that is named `12-3` goes first."""
    try:
        dossier = find_job(fleet, call, reference)
    except FleetError as error:
        if error.code != "not_found" or not re.fullmatch("[0-9]+-[0-9]+", reference):
            raise
        if instance is not None:
            raise FleetError(
                "invalid_request", f"{reference} is an instance already; name no other"
            ) from None
        dossier, instance = find_job(fleet, call, reference.partition("-")[0]), reference.partition("-")[2]
    if instance is None:
        return Target(dossier, None)
    job, request = dossier.job, dossier.request
    if job.service is not None:
        remedy = f"to end one, use `gpufleet service remove-instance {job.id} ID`"
        raise FleetError(
            "invalid_request", f"{job.name} is a service, which keeps its instances up; {remedy}"
        )
    index = instance.removeprefix(f"{job.id}-")
    if not re.fullmatch("[0-9]{1,18}", index) or int(index) >= job.size:
        known = f"only {job.id}-0" if job.size == 1 else f"{job.id}-0 to {job.id}-{job.size - 1}"
        raise FleetError("not_found", f"job {job.id} has no instance {instance!r}; it has {known}")
    return Target(dossier, None if request.is_gang else int(index))


def find_own_target(fleet: LiveFleet, call: Call, reference: str, instance: str | None) -> Target:
    """A job that the caller may change, or an instance that can be changed apart from the others."""
    dossier, element = find_target(fleet, call, reference, instance)
    check_may_change(fleet, call, dossier.job)
    if element is None or dossier.job.size == 1:
        return Target(dossier, None)
    if not (dossier.request.elements or dossier.members.by_index):
        problem = f"the instances of job {dossier.job.id} are placed together, and have not been yet"
        raise FleetError("invalid_request", f"{problem}; name the whole job")
    return Target(dossier, element)


def find_own_whole(fleet: LiveFleet, call: Call, reference: str) -> Dossier:
    """For a verb that takes no instance. It tells a caller who names one so."""
    dossier = find_target(fleet, call, reference, None).dossier
    job = dossier.job
    check_may_change(fleet, call, job)
    if reference != job.name and not reference.isdigit():
        raise FleetError(
            "invalid_request", f"{call.verb} takes a whole job, such as {job.id}, and no instance"
        )
    return dossier
