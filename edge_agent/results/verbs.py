"""Answers requests for results. They come from users, and from the agent that will run the next attempt."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import msgspec

from gpufleet.edge_agent.core.places import Place, tag
from gpufleet.edge_agent.logs.log_reader import check_instance
from gpufleet.edge_agent.results import workspace
from gpufleet.edge_agent.results.store import ResultStore
from gpufleet.edge_agent.results.workspace import Tally
from gpufleet.schemas import ids
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.results import (
    Cleaned,
    CleanResults,
    DigestFile,
    FileEntry,
    ListFiles,
    ListResults,
    ReadFile,
    ResultsView,
    from_wire,
)
from gpufleet.schemas.messages.views import Page

# Pages are small, so that they do not delay reports on the same connection.
MAX_ATTEMPTS_PER_PAGE = 200
MAX_PAGE_BYTES = 64 * 1024
MAX_WALKS = 2

Request = ListResults | ListFiles | ReadFile | DigestFile | CleanResults
Allowed = Callable[[Place], bool]


def for_user(user: str, admins: tuple[str, ...]) -> Allowed:
    return lambda place: user in admins or place.user == tag(user)


def for_key(key: str) -> Allowed:
    return lambda place: place.key == tag(key)


class ResultVerbs:
    def __init__(self, machine: str, store: ResultStore) -> None:
        self._machine = machine
        self._store = store
        self._walks = asyncio.Semaphore(MAX_WALKS)

    async def serve(self, request: Request, allowed: Allowed) -> object:
        try:
            if isinstance(request, ListResults):
                return await self._list_results(request, allowed)
            if isinstance(request, CleanResults):
                return await self._clean(request, allowed)
            place = await self._find(request, allowed)
            if isinstance(request, ListFiles):
                async with self._walks:
                    answer: object = await asyncio.to_thread(_page, self._store.folder(place), request.cursor)
            else:
                answer = await asyncio.to_thread(workspace.read, self._store.folder(place), request)
            await self._find(request, allowed)  # again, or a folder deleted meanwhile would look empty
        except OSError as error:
            raise FleetError("internal", f"{self._machine} cannot read the files: {error.strerror}") from None
        return answer

    async def _find(self, request: ListFiles | ReadFile | DigestFile, allowed: Allowed) -> Place:
        place = (await self._store.of_job(_job_of(request.instance))).get(
            f"{request.instance}.{request.attempt}"
        )
        if place is None:
            which = f"attempt {request.attempt} of {request.instance}"
            why = "they were cleaned, have expired, or have passed to a later attempt"
            raise FleetError("not_found", f"{which} has no files on {self._machine}: {why}")
        return _checked([place], allowed)[0]

    async def _list_results(self, request: ListResults, allowed: Allowed) -> Page[ResultsView]:
        await self._store.close_ended()
        found = _checked(list((await self._store.of_job(_number(request.job))).values()), allowed)
        wanted = sorted(
            (
                place
                for place in found
                if ids.is_meant(place.instance, request.instance) and place.run_key > (request.cursor or "")
            ),
            key=lambda place: place.run_key,
        )
        page, in_use = wanted[:MAX_ATTEMPTS_PER_PAGE], self._store.in_use()
        views = []
        for place in page:
            tally, notice = await self._tally(place), workspace.notice_of(self._store.folder(place))
            if tally.files or tally.ended_at or place in in_use or notice is not None:
                views.append(
                    ResultsView(
                        instance=place.instance,
                        attempt=place.attempt,
                        machine=self._machine,
                        files=tally.files,
                        bytes=tally.bytes,
                        kept_until=None if place in in_use else self._store.expiry_of(tally),
                        notice=notice or None,
                    )
                )
        return Page(views, page[-1].run_key if len(wanted) > len(page) else None)

    async def _clean(self, request: CleanResults, allowed: Allowed) -> Cleaned:
        instances, doomed = set(request.instances), []
        for job in set(map(_job_of, instances)):
            of_job = _checked(list((await self._store.of_job(job)).values()), allowed)
            doomed += [place for place in of_job if place.instance in instances]
        in_use = self._store.in_use()
        doomed = [place for place in doomed if place not in in_use]
        tallies = [await self._tally(place) for place in doomed]
        await self._store.delete(doomed)
        return Cleaned(files=sum(each.files for each in tallies), bytes=sum(each.bytes for each in tallies))

    async def _tally(self, place: Place) -> Tally:
        if end := self._store.ends.get(place):
            return end
        async with self._walks:
            return await asyncio.to_thread(workspace.tally, self._store.folder(place))


def _checked(found: list[Place], allowed: Allowed) -> list[Place]:
    if not all(map(allowed, found)):
        raise FleetError("forbidden", f"only its owner and admins may use the files of job {found[0].job}")
    return found


def _job_of(instance: str) -> int:
    check_instance(instance)
    return _number(instance.partition("-")[0])


def _number(job: str) -> int:
    if not (job.isascii() and job.isdigit()):
        raise FleetError("invalid_request", f"job: {job!r} is not a job's id; an agent knows no names")
    return int(job)


def _page(folder: Path, cursor: str | None) -> Page[FileEntry]:
    items: list[FileEntry] = []
    size = 0
    for entry in workspace.entries(folder, cursor and from_wire(cursor)):
        if size >= MAX_PAGE_BYTES:
            return Page(items, items[-1].path)
        items.append(entry)
        size += len(msgspec.json.encode(entry))
    return Page(items, None)
