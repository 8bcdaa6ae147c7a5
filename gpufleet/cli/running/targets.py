"""Which job and which of its instances the caller means."""

import re
from typing import Annotated

from gpufleet.bus.caller import Requester
from gpufleet.cli.parameters import Argument, Option
from gpufleet.console.job_words import size_of
from gpufleet.console.tables import Document
from gpufleet.schemas.errors import BadUsage, FleetError

JobOrInstance = Annotated[
    str, Argument(metavar="JOB", help="A job's id or name, or an instance's id such as 12-0.")
]
InstanceFlag = Annotated[
    str | None, Option("--instance", metavar="ID", help="Only this instance, such as 12-0 or 0.")
]


async def chosen(fleet: Requester, reference: str, instance: str | None) -> tuple[Document, str | None]:
    """The job, and the id of the instance if one is named. A job that is named `12-0` goes first."""
    try:
        job: Document = await fleet.call("job", {"job": reference})
    except FleetError as error:
        if error.code != "not_found" or not re.fullmatch("[0-9]+-[0-9]+", reference):
            raise
        if instance is not None:
            raise BadUsage(f"{reference} is an instance already; drop --instance") from None
        job, instance = await fleet.call("job", {"job": reference.partition("-")[0]}), reference
    return job, None if instance is None else _instance_id(job, instance)


def _instance_id(job: Document, typed: str) -> str:
    index, size = typed.removeprefix(f"{job['id']}-"), size_of(job)
    is_service = job["kind"] == "service"  # its ids have gaps, so only its list can tell
    if index.isdecimal() and len(index) < 10 and (is_service or int(index) < size):
        return f"{job['id']}-{int(index)}"
    if is_service:
        raise no_instance(job, typed)
    known = f"only {job['id']}-0" if size == 1 else f"{job['id']}-0 to {job['id']}-{size - 1}"
    raise FleetError("not_found", f"job {job['id']} has no instance {typed!r}; it has {known}")


def no_instance(job: Document, typed: str) -> FleetError:
    listing = f"gpufleet instances {job['id']} --all"
    return FleetError("not_found", f"job {job['id']} has no instance {typed!r}; see `{listing}`")
