"""`gpufleet fetch` and `gpufleet clean`."""

import fnmatch
import os
import posixpath
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any

from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import Unreachable
from gpufleet.bus.files.folder import Folder, stays_inside
from gpufleet.bus.files.transfer import Ask, Copied, Transfer, entries_of
from gpufleet.cli.connection import ContextFlag, JsonFlag, connected
from gpufleet.cli.parameters import Argument, Option
from gpufleet.cli.running.results import WALK_S, Results, amount, find_results
from gpufleet.cli.running.targets import JobOrInstance, chosen
from gpufleet.console.exits import raise_last
from gpufleet.console.job_words import size_of
from gpufleet.console.progress import byte_progress
from gpufleet.console.tables import Document, moment, print_json, print_table, size
from gpufleet.console.terminal import say
from gpufleet.name_lists import some
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.messages.results import MAX_INSTANCES_CLEANED, FileEntry, from_wire
from gpufleet.schemas.units import plural
from gpufleet.schemas.wire import ENDED

READ_S = 3.0
PATIENCE_S = 600.0  # for a link that is lost in the middle of a copy
DELETE_S = 300.0


async def fetch(
    reference: JobOrInstance,
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]", help="Only these files, folders or patterns.")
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
    selection = _Selection(paths or [])
    async with connected(context) as fleet:
        job, instance = await chosen(fleet, reference, None)
        sources, errors = _sources(job, await find_results(fleet, job, instance), attempt)
        sources = [
            each
            for each in sources
            if each["files"] or each["kept_until"] is None or await _has_any(fleet, each)
        ]
        if only_list:
            await _list(fleet, sources, selection, as_json)
        elif sources:
            folder = Path(os.path.expanduser(into or f"gpufleet-{job['id']}"))
            apart = instance is None and size_of(job) > 1
            copy = _Copy(fleet, selection, folder, apart=apart, force=force)
            await copy.run(sources)
            errors += copy.errors()
            copy.tell(as_json and not (errors or selection.unmatched))
    if selection.unmatched and sources:
        listing = f"see `gpufleet fetch {reference} --list`"
        errors.append(
            FleetError("not_found", f"job {job['id']} has no {some(selection.unmatched)}; {listing}")
        )
    if not (sources or errors or only_list):
        errors.append(FleetError("not_found", _why_none(job, attempt)))
    raise_last(errors)


async def clean(reference: JobOrInstance, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Delete a job's files from the machines.

    The files of instances that still run, or wait for another attempt, stay.
    """
    async with connected(context) as fleet:
        job, instance = await chosen(fleet, reference, None)
        results = await find_results(fleet, job, instance)
        ended = {each["id"] for each in results.instances if each["state"] in ENDED}
        by_machine: dict[str, list[str]] = {}
        for each in results.kept:
            if each["instance"] in ended:
                by_machine.setdefault(each["machine"], []).append(each["instance"])
        deleted = {"files": 0, "bytes": 0}
        for machine, ids in by_machine.items():
            for first in range(0, len(ids), MAX_INSTANCES_CLEANED):
                request = {"instances": ids[first : first + MAX_INSTANCES_CLEANED]}
                answer = await fleet.call_agent(machine, "results-clean", request, takes_s=DELETE_S)
                deleted = {key: count + answer[key] for key, count in deleted.items()}
    errors: list[FleetError] = [
        Unreachable(f"any files on {machine} stay: {error.message}")
        for machine, error in results.silent.items()
    ]
    if busy := [each["instance"] for each in results.latest() if each["instance"] not in ended]:
        errors.append(
            FleetError("busy", f"the files of {some(busy)} stay until it ends; wait, or stop the job")
        )
    if not as_json:
        print(f"deleted {amount(deleted['files'], deleted['bytes'])} of job {job['id']}")
    elif not errors:
        print_json(deleted)
    raise_last(errors)


class _Selection:
    """The paths that the caller named. Each is a file, a folder or a pattern."""

    def __init__(self, typed: list[str]) -> None:
        self._patterns = [posixpath.normpath(each) for each in typed]
        self.unmatched = list(self._patterns)

    @property
    def is_all(self) -> bool:
        return not self._patterns

    def wants(self, path: str) -> bool:
        hits = [
            each
            for each in self._patterns
            if each == "."
            or (path + "/").startswith(each + "/")
            or fnmatch.fnmatchcase(path, each)
            or fnmatch.fnmatchcase(path, each + "/*")
        ]
        self.unmatched = [each for each in self.unmatched if each not in hits]
        return bool(hits) or self.is_all

    async def of(self, ask: Ask) -> AsyncIterator[FileEntry]:
        async for entry in entries_of(ask):
            if self.wants(from_wire(entry.path)):
                yield entry


def _sources(job: Document, results: Results, attempt: int | None) -> tuple[list[Document], list[FleetError]]:
    """Older files never stand in for newer ones that cannot be reached."""
    if attempt is not None:
        found = [each for each in results.kept if each["attempt"] == attempt]
        return found, [] if found else list(results.silent.values())
    hidden, errors = results.out_of_reach(), list[FleetError]()
    for machine in sorted(set(hidden.values())):
        ids = [instance for instance, where in hidden.items() if where == machine]
        lines = [f"cannot get the files of {some(ids)}: {results.silent[machine].message}"]
        lines += [
            f"older ones can be had with `gpufleet fetch {each['instance']} --attempt {each['attempt']}`"
            for each in results.latest()
            if each["instance"] == ids[0]
        ]
        errors.append(Unreachable("\n".join(lines)))
    return [each for each in results.latest() if each["instance"] not in hidden], errors


def _why_none(job: Document, attempt: int | None) -> str:
    request, has_none = job["request"], f"job {job['id']} has no files to fetch"
    if job["kind"] == "service":
        return f"{job['name']} is a service, and only a task's files are kept"
    if request.get("workdir") and not job["keeps_results"]:
        return f"{has_none}: it works in {request['workdir']}, and what it writes is there"
    if not job["keeps_results"]:
        return f"{has_none}: it works inside its image; give it a directory with --upload"
    if attempt is not None:
        return f"{has_none} from attempt {attempt}; they may have passed to a later attempt"
    if job["state"] not in ENDED:
        return f"{has_none} yet"
    return f"{has_none}: it made none, or they were cleaned or have expired"


def _asker(fleet: Requester, source: Document) -> Ask:
    async def ask(verb: str, request: Document) -> Any:
        request = request | {"instance": source["instance"], "attempt": source["attempt"]}
        deadline, told = time.monotonic() + PATIENCE_S, False
        while True:
            try:
                takes_s = READ_S if verb == "results-read" else WALK_S
                return await fleet.call_agent(source["machine"], verb, request, takes_s=takes_s)
            except Unreachable as error:
                if fleet.client.is_closed or time.monotonic() > deadline:
                    raise Unreachable(
                        f"{error.message}\nthe same command goes on where this one stopped"
                    ) from None
                if not told:
                    say(f"{error.message}; the copy will go on when it does")
                told = True

    return ask


async def _has_any(fleet: Requester, source: Document) -> bool:
    """An agent's count is from the attempt's end, and is 0 if it could not look."""
    return bool((await _asker(fleet, source)("results-list", {}))["items"])


async def _list(fleet: Requester, sources: list[Document], selection: _Selection, as_json: bool) -> None:
    listed = [
        {
            "instance": source["instance"],
            "path": os.fsencode(from_wire(entry.path)).decode(errors="backslashreplace"),
            "kind": entry.kind,
            "size": entry.size,
            "modified_at": entry.modified_ns / 1e9 or None,
        }
        for source in sources
        async for entry in selection.of(_asker(fleet, source))
        if entry.kind != "folder"
    ]
    if as_json:
        print_json(listed)
        return
    rows = [
        [
            each["instance"],
            size(each["size"]) if each["kind"] == "file" else each["kind"],
            moment(each["modified_at"]),
            each["path"],
        ]
        for each in map(Document, listed)
    ]
    print_table(["INSTANCE", "SIZE", "CHANGED", "PATH"], rows, ["PATH"])


class _Copy:
    """Copies instances' results into a folder. With `apart`, each gets a folder of its own in there."""

    def __init__(
        self, fleet: Requester, selection: _Selection, folder: Path, *, apart: bool, force: bool
    ) -> None:
        self._fleet = fleet
        self._selection = selection
        self._folder = folder
        self._apart = apart
        self._force = force
        self._copied = Copied()
        self._outward: list[str] = []
        self._running: list[str] = []

    async def run(self, sources: list[Document]) -> None:
        total = 0
        for source in sources:
            if self._selection.is_all:
                total += source["bytes"]
            else:
                total += sum([entry.size async for entry in self._selection.of(_asker(self._fleet, source))])
        try:
            with byte_progress("fetching", total) as advance:
                for source in sources:
                    await self._copy(source, advance)
        except OSError as error:
            raise FleetError("invalid_request", f"cannot write to {self._folder}: {error.strerror}") from None

    async def _copy(self, source: Document, advance: Callable[[int], None]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        root, prefix = self._folder.resolve(), f"{source['instance']}/" if self._apart else ""
        if self._apart:
            with (outer := Folder(root)).parent_of(source["instance"]) as (parent, name):
                outer.make_folder(parent, name, force=self._force)
            root /= name
        ask = _asker(self._fleet, source)

        async def safe_entries() -> AsyncIterator[FileEntry]:
            async for entry in self._selection.of(ask):
                if entry.kind == "link" and not stays_inside(from_wire(entry.path), from_wire(entry.target)):
                    self._outward.append(f"{prefix}{from_wire(entry.path)} -> {from_wire(entry.target)}")
                else:
                    yield entry

        copied = await Transfer(ask, Folder(root), advance, force=self._force).copy(safe_entries())
        self._copied.add(copied, prefix)
        if source["kept_until"] is None:
            self._running.append(source["instance"])

    def errors(self) -> list[FleetError]:
        failed, in_the_way = self._copied.failed, self._copied.in_the_way
        errors = []
        if failed:
            reasons = some([f"{path} ({why})" for path, why in failed.items()])
            errors.append(FleetError("forbidden", f"could not copy {reasons}"))
        if in_the_way:
            remedy = "a folder is never replaced" if self._force else "add --force to replace, or use --into"
            problem = f"{self._folder} has something else at {some(sorted(in_the_way))}, which stays as it is"
            errors.append(FleetError("already_exists", f"{problem}; {remedy}"))
        return errors

    def tell(self, as_json: bool) -> None:
        copied = self._copied
        if self._outward:
            say(f"left out links that lead out of the folder: {some(self._outward)}")
        if self._running:
            say(f"{some(self._running)} still runs, so a file that it was writing may be incomplete")
        if as_json:
            counts = {"files": copied.files, "bytes": copied.bytes, "unchanged": copied.unchanged}
            print_json({"folder": os.fsencode(self._folder).decode(errors="backslashreplace")} | counts)
            return
        already = f"; {plural(copied.unchanged, 'file')} there already" if copied.unchanged else ""
        say(f"fetched {amount(copied.files, copied.bytes)} into {self._folder}{already}")
