"""The commands that list, show, wait for and stop jobs."""

import shlex
import time
from collections.abc import Iterable
from typing import Annotated

from gpufleet.bus.caller import Requester, new_request_id
from gpufleet.bus.connection import Unreachable
from gpufleet.cli.connection import ContextFlag, JobArgument, JsonFlag, connected
from gpufleet.cli.parameters import Argument, Exit, Option
from gpufleet.cli.running.job_watch import until_ended
from gpufleet.cli.running.results import told_results
from gpufleet.console.exits import raise_last
from gpufleet.console.job_words import (
    exit_status,
    gpus_asked,
    is_array,
    outcome,
    progress,
    resources,
    size_of,
    tally,
    totals,
    waits,
)
from gpufleet.console.service_words import condition, service_fields
from gpufleet.console.tables import (
    Document,
    hardware,
    moment,
    print_fields,
    print_json,
    print_sentence,
    print_table,
)
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.units import format_duration
from gpufleet.schemas.wire import ENDED


async def jobs(
    everything: Annotated[bool, Option("--all", "-a", help="List ended jobs too.")] = False,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the jobs that wait or run."""
    async with connected(context) as fleet:
        listed = each_once(await fleet.items("jobs", {"all": everything}))
        if as_json:
            print_json(listed)
            return
    now = time.time()
    rows = [_job_row(job, now) for job in listed]
    print_table(["ID", "NAME", "USER", "STATE", "GPUS", "TIME", "WHERE OR WHY"], rows, ["WHERE OR WHY"])


async def job(reference: JobArgument, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Show a job and its instances."""
    async with connected(context) as fleet:
        found, about_files = await told_results(fleet, await fleet.call("job", {"job": reference}))
        if as_json:
            print_json(found)
            return
    request = found["request"]
    print_fields(
        [
            ("job", found["id"]),
            ("name", found["name"]),
            ("user", found["user"]),
            ("state", found["state"]),
            ("reason", found["reason"]),
            ("exit code", found["exit_code"]),
            ("command", shlex.join(request.get("command", ()))),
            ("directory", "a copy of its upload" if request.get("upload") else request.get("workdir")),
            ("resources", resources(request)),
            ("in all", totals(found) if size_of(found) > 1 else None),
            ("progress", tally(found) if is_array(found) else None),
            *service_fields(found),
            ("priority", found["priority"] or None),
            ("submitted", moment(found["submitted_at"])),
            ("ended", found["ended_at"] and moment(found["ended_at"])),
            *(("files", line) for line in about_files),
        ],
        prose=["reason", "files"],
    )
    print()
    _print_instances(found["instances"], found["kind"])
    if (more := size_of(found) - len(found["instances"])) > 0:
        print(f"and {more} more: see `gpufleet instances {found['id']}`")


async def instances(
    reference: JobArgument,
    everything: Annotated[
        bool, Option("--all", "-a", help="Also those that a service no longer has.")
    ] = False,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List a job's instances."""
    async with connected(context) as fleet:
        found = await fleet.call("job", {"job": reference})
        listed = await fleet.items("instances", {"job": found["id"], "all": everything})
        if as_json:
            print_json(listed)
        else:
            _print_instances(listed, found["kind"])


async def wait(reference: JobArgument, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Wait for a job to end, and end with its exit code."""
    async with connected(context) as fleet:
        found = await fleet.call("job", {"job": reference})
        if found["state"] not in ENDED and not as_json:
            say(progress(found) if waits(found) else f"waiting for job {found['id']} to end")
        ended, about_files = await told_results(fleet, await until_ended(fleet, found["id"]))
    if as_json:
        print_json(ended)
    else:
        for line in [outcome(ended), *about_files]:
            say(line)
    raise Exit(exit_status(ended))


async def stop(
    references: Annotated[list[str], Argument(metavar="JOB", help="A job's id or name, or several.")],
    succeeded: Annotated[
        bool, Option("--succeeded", help="Declare it finished: it ends as succeeded.")
    ] = False,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Stop a job: SIGTERM, then SIGKILL after its grace.

    It returns once the request is recorded. `gpufleet wait` waits for the end. Of several jobs, one that
    is refused does not keep the others running.
    """
    if as_json and len(references) > 1:
        raise BadUsage("--json gives one job, so name one")
    stopped, refusals = [], []
    async with connected(context) as fleet:
        for reference in references:  # all before any output, which a closed pipe would cut short
            try:
                stopped.append(await request_stop(fleet, reference, succeeded=succeeded))
            except FleetError as error:
                refusals.append(error)
                if isinstance(error, Unreachable):
                    break
    for each in stopped:
        if as_json:
            print_json(each)
        else:
            print_sentence(outcome(each) if each["state"] in ENDED else f"job {each['id']} is stopping")
    raise_last(refusals)


async def request_stop(
    fleet: Requester, reference: str, *, succeeded: bool = False, hung_up: bool = False
) -> Document:
    request = {"job": reference, "succeeded": succeeded, "request_id": new_request_id()}
    if hung_up:
        request["hung_up"] = True
    stopped: Document = await fleet.call("stop", request)
    return stopped


def each_once(listed: Iterable[Document]) -> list[Document]:
    """A job that moves to the archive between two pages is on both."""
    return sorted({job["id"]: job for job in listed}.values(), key=lambda job: int(job["id"]))


def _job_row(job: Document, now: float) -> list[object]:
    machines = list(dict.fromkeys(each["machine"] for each in job["instances"] if each["machine"]))
    where = job["reason"]
    if job["kind"] == "service" and job["state"] not in ENDED:
        where = hardware(condition(job), any(each["simulated"] for each in job["instances"]))
    elif is_array(job) and machines:
        where = hardware(tally(job), any(each["simulated"] for each in job["instances"]))
    elif machines and job["state"] != "failed":
        names = machines[0] if len(machines) == 1 else f"{len(machines)} machines"
        where = hardware(names, any(each["simulated"] for each in job["instances"]))
    starts = [each["started_at"] for each in job["instances"] if each["started_at"] is not None]
    # The leader may hear of an end long after it, as when the fleet was down.
    ends = [each["ended_at"] or now for each in job["instances"] if each["started_at"] is not None]
    end = max(ends) if ends and job["ended_at"] and size_of(job) == len(ends) else job["ended_at"] or now
    elapsed = format_duration(end - min(starts)) if starts else None
    return [job["id"], job["name"], job["user"], job["state"], gpus_asked(job["request"]), elapsed, where]


def _print_instances(listed: list[Document], kind: str) -> None:
    now = time.time()
    rows = [
        [
            each["id"],
            each["attempt"],
            each["state"],
            each["machine"] and hardware(each["machine"], each["simulated"]),
            ",".join(map(str, each["gpus"])),
            each["started_at"] and format_duration((each["ended_at"] or now) - each["started_at"]),
            each["exit_code"],
            None if each["reason"] == f"exited with code {each['exit_code']}" else each["reason"],
        ]
        for each in listed
    ]
    headings = ["ID", "ATTEMPT", "STATE", "MACHINE", "GPUS", "TIME", "EXIT", "REASON"]
    if any(each["values"] for each in listed):
        headings.insert(1, "VALUES")
        for row, each in zip(rows, listed, strict=True):
            row.insert(1, " ".join(f"{key}={value}" for key, value in each["values"].items()))
    if kind == "service":
        headings[3:3] = ["READY", "VERSION", "ADDRESS"]
        for row, each in zip(rows, listed, strict=True):
            row[3:3] = ["yes" if each["ready"] else "no", each["version"], each["address"]]
    print_table(headings, rows, ["VALUES", "REASON"])
