"""`gpufleet logs`."""

from collections.abc import AsyncIterator
from typing import Annotated

import typer

from gpufleet.cli.connecting import ContextFlag, JobArgument, JsonErrorsFlag, connected
from gpufleet.cli.describing import progress, size_of, waits
from gpufleet.cli.exits import BadUsage
from gpufleet.cli.following import follow_output, print_output
from gpufleet.cli.printing import Document
from gpufleet.cli.terminal import say
from gpufleet.cli.watching import Roll, watch
from schemas.errors import FleetError
from schemas.wire import ENDED


async def logs(
    reference: JobArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    tail: Annotated[
        int | None,
        typer.Option("--tail", "-n", min=0, max=10**9, metavar="N", help="Only each stream's last N lines."),
    ] = None,
    instance: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this instance, such as 12-0 or 0.")
    ] = None,
    previous: Annotated[bool, typer.Option("--previous", help="Only the attempt before the latest.")] = False,
    context: ContextFlag = None,
    as_json: JsonErrorsFlag = False,
) -> None:
    """Print a job's standard output and error, each to its own.

    Earlier attempts come first. --tail counts within the last attempt. Of a service it shows the
    instances that it has now, or any that --instance names.
    """
    if follow and previous:
        raise BadUsage("--previous shows an attempt that has ended, so there is nothing to --follow")
    async with connected(context) as fleet:
        job = await fleet.call("job", {"job": reference})
        wanted = None if instance is None else _instance_id(job, instance)
        if waits(job):
            say(progress(job))
        if follow:
            views = _narrowed(watch(fleet, job), wanted)
            gaps = await follow_output(fleet, views, tail, labels=wanted is None)
        else:
            job = await Roll().refresh(fleet, job)
            chosen = _only(job, wanted, _left_out(job, wanted))["instances"]
            if previous and not any(each["earlier"] for each in chosen):
                raise FleetError("not_found", f"{wanted or 'job ' + job['id']} has no earlier attempt")
            gaps = await print_output(fleet, chosen, tail, previous=previous)
    for gap in gaps[:-1]:
        say(gap.message)
    if gaps:
        raise gaps[-1]


def _instance_id(job: Document, typed: str) -> str:
    index, size = typed.removeprefix(f"{job['id']}-"), size_of(job)
    is_service = job["kind"] == "service"  # its ids have gaps, so only its list can tell
    if index.isdecimal() and len(index) < 10 and (is_service or int(index) < size):
        return f"{job['id']}-{int(index)}"
    if is_service:
        raise _no_instance(job, typed)
    known = f"only {job['id']}-0" if size == 1 else f"{job['id']}-0 to {job['id']}-{size - 1}"
    raise FleetError("not_found", f"job {job['id']} has no instance {typed!r}; it has {known}")


def _no_instance(service: Document, typed: str) -> FleetError:
    listing = f"gpufleet instances {service['id']} --all"
    return FleetError("not_found", f"{service['name']} has no instance {typed!r}; see `{listing}`")


def _left_out(job: Document, wanted: str | None) -> set[str]:
    """The instances that a live service no longer has, unless one is asked for."""
    if job["kind"] != "service":
        return set()
    if wanted and all(each["id"] != wanted for each in job["instances"]):
        raise _no_instance(job, wanted)
    if wanted or job["state"] in ENDED:
        return set()
    return {each["id"] for each in job["instances"] if each["state"] in ENDED}


async def _narrowed(views: AsyncIterator[Document], wanted: str | None) -> AsyncIterator[Document]:
    left_out = None
    async for job in views:
        left_out = _left_out(job, wanted) if left_out is None else left_out
        yield (job := _only(job, wanted, left_out))
        if wanted and job["kind"] == "service" and all(each["state"] in ENDED for each in job["instances"]):
            return


def _only(job: Document, wanted: str | None, left_out: set[str]) -> Document:
    kept = [each for each in job["instances"] if wanted in (None, each["id"]) and each["id"] not in left_out]
    return job | {"instances": kept}
