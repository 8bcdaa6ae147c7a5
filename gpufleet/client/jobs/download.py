"""Copies the chosen files of several attempts into one folder, through lost connections."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpufleet.bus.connection import Unreachable
from gpufleet.bus.files.folder import Folder, stays_inside
from gpufleet.bus.files.transfer import Ask, Copied, Transfer, entries_of
from gpufleet.client.agent import READ_S, WALK_S
from gpufleet.client.values import Document, JobLike, PathLike
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.results import FileEntry, ResultsView, from_wire
from gpufleet.schemas.messages.views import JobView
from gpufleet.schemas.units import some

if TYPE_CHECKING:
    from gpufleet.client.fleet import AsyncFleet

PATIENCE_S = 600.0  # for a link that is lost in the middle of a copy


class PathFilter:
    """The paths that the caller named. Each is a file, a folder or a pattern."""

    def __init__(self, typed: Iterable[PathLike | Iterable[PathLike]]) -> None:
        self._patterns = [posixpath.normpath(path) for each in typed for path in _listed(each)]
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


def _listed(paths: PathLike | Iterable[PathLike]) -> Iterable[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def asker_for(fleet: AsyncFleet, source: ResultsView) -> Ask:
    """Sends verbs about one attempt to its agent, and repeats them while that does not answer."""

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


class Download:
    """Copies instances' results into a folder. With `apart`, each gets a folder of its own in there."""

    def __init__(
        self, fleet: AsyncFleet, selection: PathFilter, folder: Path, *, apart: bool, force: bool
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
                total += sum(
                    [entry.size async for entry in self._selection.of(asker_for(self._fleet, source))]
                )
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
        ask = asker_for(self._fleet, source)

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
