"""`gpufleet fetch` and `gpufleet clean`."""

import os
from pathlib import Path
from typing import Annotated

from gpufleet.cli.connection import ContextFlag, JobOrInstance, JsonFlag, connected
from gpufleet.cli.parameters import Argument, Option
from gpufleet.cli.running.results import amount
from gpufleet.client.jobs.fetch import JobFileEntry
from gpufleet.console.exits import raise_last
from gpufleet.console.tables import moment, print_json, print_table, size
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage
from gpufleet.schemas.units import plural


async def fetch(
    reference: JobOrInstance,
    paths: Annotated[
        list[str] | None, Argument(metavar="PATH", help="Only these files, folders or patterns.")
    ] = None,
    into: Annotated[
        str | None, Option("--into", metavar="DIR", help="Where they go. Default: gpufleet-JOB.")
    ] = None,
    only_list: Annotated[bool, Option("--list", help="List them, and copy nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
    attempt: Annotated[
        int | None, Option("--attempt", min=1, metavar="N", help="Those that an earlier attempt left.")
    ] = None,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Copy here what a job made or changed in its own working directory.

    It works while the job runs, and after. With several instances, each gets a folder in DIR.
    Run it again to go on after a break: files that are here already are not copied twice.
    """
    if into == "":
        raise BadUsage("--into is empty; give a folder")
    async with connected(context) as fleet:
        if only_list:
            listed = await fleet.files(reference, *paths or (), attempt=attempt, check=False)
            _print_files(listed.files, as_json)
            raise_last(listed.errors)
            return
        got = await fleet.fetch(reference, *paths or (), into=into, force=force, attempt=attempt, check=False)
    if not as_json and (got.files or got.unchanged or not got.errors):
        already = f"; {plural(got.unchanged, 'file')} there already" if got.unchanged else ""
        say(f"fetched {amount(got.files, got.bytes)} into {got.folder}{already}")
    elif not got.errors:
        counts = {"files": got.files, "bytes": got.bytes, "unchanged": got.unchanged}
        print_json({"folder": _as_utf8(got.folder)} | counts)
    raise_last(got.errors)


async def clean(reference: JobOrInstance, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Delete a job's files from the machines.

    The files of instances that still run, or wait for another attempt, stay.
    """
    async with connected(context) as fleet:
        deleted = await fleet.clean(reference, check=False)
    if not as_json:
        print(f"deleted {amount(deleted.files, deleted.bytes)} of job {deleted.job}")
    elif not deleted.errors:
        print_json({"files": deleted.files, "bytes": deleted.bytes})
    raise_last(deleted.errors)


def _print_files(files: list[JobFileEntry], as_json: bool) -> None:
    if as_json:
        print_json([each._asdict() | {"path": _as_utf8(each.path)} for each in files])
        return
    rows = [
        [
            each.instance,
            size(each.size) if each.kind == "file" else each.kind,
            moment(each.modified_at),
            _as_utf8(each.path),
        ]
        for each in files
    ]
    print_table(["INSTANCE", "SIZE", "CHANGED", "PATH"], rows, ["PATH"])


def _as_utf8(path: str | Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
