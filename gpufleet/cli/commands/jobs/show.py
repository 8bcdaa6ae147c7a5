"""`gpufleet job` and `gpufleet instances`."""

import shlex
import time
from typing import Annotated

from gpufleet.cli.connection import ContextFlag, JobArgument, JsonFlag, connected
from gpufleet.cli.parameters import Option
from gpufleet.cli.running.results import describe_results, print_with_results
from gpufleet.console.job_words import is_array, resources, tally, totals
from gpufleet.console.service_words import service_fields
from gpufleet.console.tables import hardware, moment, print_fields, print_json, print_table
from gpufleet.schemas.messages.views import InstanceView
from gpufleet.schemas.units import format_duration


async def job(reference: JobArgument, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Show a job and its instances."""
    async with connected(context) as fleet:
        found = await fleet.job(reference)
        results, about_files = await describe_results(fleet, found)
        if as_json:
            print_with_results(found, results)
            return
    request = found.request
    print_fields(
        [
            ("job", found.id),
            ("name", found.name),
            ("user", found.user),
            ("state", found.state),
            ("reason", found.reason),
            ("exit code", found.exit_code),
            ("command", shlex.join(request.command)),
            ("directory", "a copy of its upload" if request.upload else request.workdir),
            ("resources", resources(request)),
            ("in all", totals(found) if found.size > 1 else None),
            ("progress", tally(found) if is_array(found) else None),
            *service_fields(found),
            ("priority", found.priority or None),
            ("submitted", moment(found.submitted_at)),
            ("ended", found.ended_at and moment(found.ended_at)),
            *(("files", line) for line in about_files),
        ],
        prose=["reason", "files"],
    )
    print()
    _print_instances(found.instances, found.kind)
    if (more := found.size - len(found.instances)) > 0:
        print(f"and {more} more: see `gpufleet instances {found.id}`")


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
        found = await fleet.job(reference)
        listed = await fleet.instances(found, all=everything)
        if as_json:
            print_json(listed)
        else:
            _print_instances(listed, found.kind)


def _print_instances(listed: list[InstanceView], kind: str) -> None:
    now = time.time()
    rows: list[list[object]] = [
        [
            each.id,
            each.attempt,
            each.state,
            each.machine and hardware(each.machine, each.simulated),
            ",".join(map(str, each.gpus)),
            each.started_at and format_duration((each.ended_at or now) - each.started_at),
            each.exit_code,
            None if each.reason == f"exited with code {each.exit_code}" else each.reason,
        ]
        for each in listed
    ]
    headings = ["ID", "ATTEMPT", "STATE", "MACHINE", "GPUS", "TIME", "EXIT", "REASON"]
    if any(each.values for each in listed):
        headings.insert(1, "VALUES")
        for row, each in zip(rows, listed, strict=True):
            row.insert(1, " ".join(f"{key}={value}" for key, value in each.values.items()))
    if kind == "service":
        headings[3:3] = ["READY", "VERSION", "ADDRESS"]
        for row, each in zip(rows, listed, strict=True):
            row[3:3] = ["yes" if each.ready else "no", each.version, each.address]
    print_table(headings, rows, ["VALUES", "REASON"])
