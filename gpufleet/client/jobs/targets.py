"""Which job and which of its instances the caller means."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from gpufleet.client.values import JobLike
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.messages.views import JobView

if TYPE_CHECKING:
    from gpufleet.client.fleet import AsyncFleet


async def locate(
    fleet: AsyncFleet, reference: JobLike, instance: str | int | None = None
) -> tuple[JobView, str | None]:
    """The job, and the id of the instance if one is named. A job that is named `12-0` goes first."""
    try:
        job = await fleet.job(reference)
    except FleetError as error:
        if error.code != "not_found" or not re.fullmatch("[0-9]+-[0-9]+", str(reference)):
            raise
        if instance is not None:
            raise BadUsage(f"{reference} is an instance already; drop --instance") from None
        job, instance = await fleet.job(str(reference).partition("-")[0]), str(reference)
    return job, None if instance is None else _instance_id(job, str(instance))


def _instance_id(job: JobView, typed: str) -> str:
    index, size = typed.removeprefix(f"{job.id}-"), job.size
    is_service = job.kind == "service"  # its instances' numbers have gaps, so its size sets no limit
    if index.isdecimal() and len(index) < 10 and (is_service or int(index) < size):
        return f"{job.id}-{int(index)}"
    if is_service:
        raise no_instance(job, typed)
    known = f"only {job.id}-0" if size == 1 else f"{job.id}-0 to {job.id}-{size - 1}"
    raise FleetError("not_found", f"job {job.id} has no instance {typed!r}; it has {known}")


def no_instance(job: JobView, typed: str) -> FleetError:
    listing = f"gpufleet instances {job.id} --all"
    return FleetError("not_found", f"job {job.id} has no instance {typed!r}; see `{listing}`")
