"""Lists, copies and deletes the files that a job made."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gpufleet.bus.connection import Unreachable
from gpufleet.bus.files.folder import Folder, stays_inside
from gpufleet.bus.files.transfer import Ask, Copied, Transfer, entries_of
from gpufleet.client.agent import READ_S, WALK_S
from gpufleet.client.jobs.results import FoundResults, find_results
from gpufleet.client.jobs.targets import locate
from gpufleet.client.values import Document, JobLike, PathLike
from gpufleet.name_lists import some
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.results import MAX_INSTANCES_CLEANED, FileEntry, ResultsView, from_wire
from gpufleet.schemas.messages.views import JobView
from gpufleet.schemas.wire import ENDED

if TYPE_CHECKING:
    from gpufleet.client.fleet import AsyncFleet

PATIENCE_S = 600.0  # for a link that is lost in the middle of a copy


class Fetched(NamedTuple):
    folder: Path | None  # None only with `errors`, if there was nothing to copy
    files: int
    bytes: int
    unchanged: int  # files that were there already
    errors: list[FleetError]


class JobFileEntry(NamedTuple):
    instance: str
    path: str
    kind: str  # file, link or unreadable
    size: int
    modified_at: float | None


class FileList(NamedTuple):
    files: list[JobFileEntry]
    errors: list[FleetError]


class Deleted(NamedTuple):
    job: str
    files: int
    bytes: int
    errors: list[FleetError]


T = TypeVar("T", Fetched, FileList, Deleted)


def checked(result: T, check: bool) -> T:
    """With `check`, raises the last error, with the others as its notes."""
    if check and result.errors:
        for other in result.errors[:-1]:
            result.errors[-1].add_note(other.message)
        raise result.errors[-1]
    return result


async def fetch(
    fleet: AsyncFleet,
    reference: JobLike,
    paths: Iterable[PathLike],
    into: PathLike | None,
    force: bool,
    attempt: int | None,
) -> Fetched:
    job, instance = await locate(fleet, reference)
    sources, errors = await _find_sources(fleet, job, instance, attempt)
    if not sources:
        return Fetched(None, 0, 0, 0, errors or [FleetError("not_found", _why_none(job, attempt))])
    selection, folder = _PathFilter(paths), Path(os.path.expanduser(into or f"gpufleet-{job.id}"))
    copy = _Copy(fleet, selection, folder, apart=instance is None and job.size > 1, force=force)
    copied = await copy.run(sources)
    errors += copy.errors() + selection.errors(job, reference)
    return Fetched(folder, copied.files, copied.bytes, copied.unchanged, errors)


async def list_files(
    fleet: AsyncFleet, reference: JobLike, paths: Iterable[PathLike], attempt: int | None
) -> FileList:
    job, instance = await locate(fleet, reference)
    sources, errors = await _find_sources(fleet, job, instance, attempt)
    selection = _PathFilter(paths)
    files = [
        JobFileEntry(
            source.instance, from_wire(entry.path), entry.kind, entry.size, entry.modified_ns / 1e9 or None
        )
        for source in sources
        async for entry in selection.of(_asker(fleet, source))
        if entry.kind != "folder"
    ]
    return FileList(files, errors + (selection.errors(job, reference) if sources else []))


async def clean(fleet: AsyncFleet, reference: JobLike) -> Deleted:
    job, instance = await locate(fleet, reference)
    results = await find_results(fleet, job, instance)
    ended = {each.id for each in results.instances if each.state in ENDED}
    by_machine: dict[str, list[str]] = {}
    for each in results.kept:
        if each.instance in ended:
            by_machine.setdefault(each.machine, []).append(each.instance)
    answers = [
        await fleet.agent(machine).results_clean(instances=tuple(ids[first : first + MAX_INSTANCES_CLEANED]))
        for machine, ids in by_machine.items()
        for first in range(0, len(ids), MAX_INSTANCES_CLEANED)
    ]
    errors: list[FleetError] = [
        Unreachable(f"any files on {machine} stay: {error.message}")
        for machine, error in results.silent.items()
    ]
    if busy := [each.instance for each in results.latest() if each.instance not in ended]:
        errors.append(
            FleetError("busy", f"the files of {some(busy)} stay until it ends; wait, or stop the job")
        )
    return Deleted(job.id, sum(each.files for each in answers), sum(each.bytes for each in answers), errors)


class _PathFilter:
    """The paths that the caller named. Each is a file, a folder or a pattern."""

    def __init__(self, typed: Iterable[PathLike]) -> None:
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

    def errors(self, job: JobView, reference: JobLike) -> list[FleetError]:
        listing = f"see `gpufleet fetch {job.id if isinstance(reference, JobView) else reference} --list`"
        problem = f"job {job.id} has no {some(self.unmatched)}; {listing}"
        return [FleetError("not_found", problem)] if self.unmatched else []


async def _find_sources(
    fleet: AsyncFleet, job: JobView, instance: str | None, attempt: int | None
) -> tuple[list[ResultsView], list[FleetError]]:
    """The attempts that have files, and why others cannot be reached."""
    sources, errors = _sources(await find_results(fleet, job, instance), attempt)
    # An agent counts the files when the attempt ends, and says 0 if it could not look. So ask again.
    return [
        each
        for each in sources
        if each.files or each.kept_until is None or (await _asker(fleet, each)("results-list", {}))["items"]
    ], errors


def _sources(results: FoundResults, attempt: int | None) -> tuple[list[ResultsView], list[FleetError]]:
    """Older files never stand in for newer ones that cannot be reached."""
    if attempt is not None:
        found = [each for each in results.kept if each.attempt == attempt]
        return found, [] if found else list(results.silent.values())
    hidden, errors = results.out_of_reach(), list[FleetError]()
    for machine in sorted(set(hidden.values())):
        ids = [instance for instance, where in hidden.items() if where == machine]
        lines = [f"cannot get the files of {some(ids)}: {results.silent[machine].message}"]
        lines += [
            f"older ones can be had with `gpufleet fetch {each.instance} --attempt {each.attempt}`"
            for each in results.latest()
            if each.instance == ids[0]
        ]
        errors.append(Unreachable("\n".join(lines)))
    return [each for each in results.latest() if each.instance not in hidden], errors


def _why_none(job: JobView, attempt: int | None) -> str:
    request, has_none = job.request, f"job {job.id} has no files to fetch"
    if job.kind == "service":
        return f"{job.name} is a service, and only a task's files are kept"
    if request.workdir and not job.keeps_results:
        return f"{has_none}: it works in {request.workdir}, and what it writes is there"
    if not job.keeps_results:
        return f"{has_none}: it works inside its image; give it a directory with --upload"
    if attempt is not None:
        return f"{has_none} from attempt {attempt}; they may have passed to a later attempt"
    if job.state not in ENDED:
        return f"{has_none} yet"
    return f"{has_none}: it made none, or they were cleaned or have expired"


def _asker(fleet: AsyncFleet, source: ResultsView) -> Ask:
    async def ask(verb: str, request: Document) -> Any:
        request = request | {"instance": source.instance, "attempt": source.attempt}
        deadline, told = time.monotonic() + PATIENCE_S, False
        while True:
            try:
                takes_s = READ_S if verb == "results-read" else WALK_S
                return await fleet.call_agent(source.machine, verb, request, takes_s=takes_s)
            except Unreachable as error:
                if fleet.client.is_closed or time.monotonic() > deadline:
                    raise Unreachable(
                        f"{error.message}\nthe same command goes on where this one stopped"
                    ) from None
                if not told:
                    fleet.notify(f"{error.message}; the copy will go on when it does")
                told = True

    return ask


class _Copy:
    """Copies instances' results into a folder. With `apart`, each gets a folder of its own in there."""

    def __init__(
        self, fleet: AsyncFleet, selection: _PathFilter, folder: Path, *, apart: bool, force: bool
    ) -> None:
        self._fleet = fleet
        self._selection = selection
        self._folder = folder
        self._apart = apart
        self._force = force
        self._copied = Copied()
        self._outward: list[str] = []
        self._running: list[str] = []

    async def run(self, sources: list[ResultsView]) -> Copied:
        total = 0
        for source in sources:
            if self._selection.is_all:
                total += source.bytes
            else:
                total += sum([entry.size async for entry in self._selection.of(_asker(self._fleet, source))])
        try:
            with self._fleet.progress("fetching", total) as advance:
                for source in sources:
                    await self._copy(source, advance)
        except OSError as error:
            raise FleetError("invalid_request", f"cannot write to {self._folder}: {error.strerror}") from None
        if self._outward:
            self._fleet.notify(f"left out links that lead out of the folder: {some(self._outward)}")
        if self._running:
            self._fleet.notify(
                f"{some(self._running)} still runs, so a file that it was writing may be incomplete"
            )
        return self._copied

    async def _copy(self, source: ResultsView, advance: Callable[[int], None]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        root, prefix = self._folder.resolve(), f"{source.instance}/" if self._apart else ""
        if self._apart:
            with (outer := Folder(root)).parent_of(source.instance) as (parent, name):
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
        if source.kept_until is None:
            self._running.append(source.instance)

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
