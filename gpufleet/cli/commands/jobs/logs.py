"""`gpufleet logs`."""

from collections.abc import AsyncIterator
from typing import Annotated

from gpufleet.bus.caller import Requester
from gpufleet.cli.connection import ContextFlag, JsonErrorsFlag, connected
from gpufleet.cli.parameters import Option
from gpufleet.cli.running.job_watch import Roll, watch
from gpufleet.cli.running.output import follow_output, print_output
from gpufleet.cli.running.targets import InstanceFlag, JobOrInstance, chosen, no_instance
from gpufleet.console.exits import raise_last
from gpufleet.console.job_words import progress, untold_end, waits
from gpufleet.console.outlet import while_read
from gpufleet.console.tables import Document
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.wire import ENDED


async def logs(
    reference: JobOrInstance,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    tail: Annotated[
        int | None,
        Option("--tail", "-n", min=0, max=10**9, metavar="N", help="Only each stream's last N lines."),
    ] = None,
    instance: InstanceFlag = None,
    previous: Annotated[bool, Option("--previous", help="Only the attempt before the latest.")] = False,
    context: ContextFlag = None,
    as_json: JsonErrorsFlag = False,
) -> None:
    """Print a job's standard output and error.

    Earlier attempts come first. --tail counts within the last attempt. Of a service it shows the
    instances that it has now, or any that --instance names.
    """
    if follow and previous:
        raise BadUsage("--previous shows an attempt that has ended, so there is nothing to --follow")
    async with connected(context) as fleet:
        job, wanted = await chosen(fleet, reference, instance)
        if waits(job):
            say(progress(job))
        if follow:
            job, gaps = await while_read(_follow(fleet, job, wanted, tail))
        else:
            job = await Roll().refresh(fleet, job)
            shown = _only(job, wanted, _left_out(job, wanted))["instances"]
            if previous and not any(each["earlier"] for each in shown):
                raise FleetError("not_found", f"{wanted or 'job ' + job['id']} has no earlier attempt")
            gaps = await print_output(fleet, shown, tail, previous=previous)
    if not previous and (end := untold_end(job, wanted)):
        say(end)
    raise_last(gaps)


def _left_out(job: Document, wanted: str | None) -> set[str]:
    """The instances that a live service no longer has, unless one is asked for."""
    if job["kind"] != "service":
        return set()
    if wanted and all(each["id"] != wanted for each in job["instances"]):
        raise no_instance(job, wanted)
    if wanted or job["state"] in ENDED:
        return set()
    return {each["id"] for each in job["instances"] if each["state"] in ENDED}


async def _follow(
    fleet: Requester, job: Document, wanted: str | None, tail: int | None
) -> tuple[Document, list[FleetError]]:
    """The job as it was last seen, and why any output is missing."""

    async def views() -> AsyncIterator[Document]:
        nonlocal job
        left_out = None
        async for view in watch(fleet, job):
            job = view
            left_out = _left_out(job, wanted) if left_out is None else left_out
            yield (shown := _only(job, wanted, left_out))
            if wanted and job["kind"] == "service" and all(e["state"] in ENDED for e in shown["instances"]):
                return

    gaps = await follow_output(fleet, views(), tail, labels=wanted is None)
    return job, gaps


def _only(job: Document, wanted: str | None, left_out: set[str]) -> Document:
    kept = [each for each in job["instances"] if wanted in (None, each["id"]) and each["id"] not in left_out]
    return job | {"instances": kept}
