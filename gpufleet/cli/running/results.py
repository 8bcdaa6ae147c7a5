"""Finds a job's results, and says what they are. Only the machines know, so those that ran it are asked."""

import asyncio
from typing import NamedTuple

from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import Unreachable
from gpufleet.cli.running.job_watch import Roll
from gpufleet.console.job_words import size_of
from gpufleet.console.tables import Document, moment
from gpufleet.name_lists import some
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.units import format_size, plural

MAX_MACHINES_AT_ONCE = 64
MAX_INSTANCES_SUMMED = 20_000  # reading more of them would hold up `job` and `wait`
DOUBT_AFTER_S = 1.0  # how long an agent has to answer before the leader is asked about its machine
WALK_S = 20.0  # an agent may have to look through a large directory


class Results(NamedTuple):
    instances: list[Document]
    kept: list[Document]  # each attempt's, as its agent describes them
    silent: dict[str, FleetError]  # by machine

    def latest(self) -> list[Document]:
        """Each instance's newest, which hold what its earlier attempts made too."""
        by_instance = {each["instance"]: each for each in sorted(self.kept, key=lambda each: each["attempt"])}
        return [by_instance[each["id"]] for each in self.instances if each["id"] in by_instance]

    def out_of_reach(self) -> dict[str, str]:
        """The instances that may have newer files on a machine that is silent, each with that machine."""
        known = {each["instance"]: each["attempt"] for each in self.latest()}
        return {
            instance["id"]: machine
            for instance in self.instances
            for attempt, machine in _attempts(instance)
            if machine in self.silent and attempt > known.get(instance["id"], 0)
        }


async def find_results(fleet: Requester, job: Document, instance: str | None = None) -> Results:
    listed = (await Roll().refresh(fleet, job))["instances"]
    found = Results([each for each in listed if instance in (None, each["id"])], [], {})
    turns = asyncio.Semaphore(MAX_MACHINES_AT_ONCE)

    async def ask(machine: str) -> None:
        async with turns:
            try:
                found.kept.extend(await _kept_on(fleet, machine, {"job": job["id"], "instance": instance}))
            except FleetError as error:
                found.silent[machine] = error

    await asyncio.gather(*map(ask, {machine for each in found.instances for _, machine in _attempts(each)}))
    if refusal := next((error for error in found.silent.values() if error.code == "forbidden"), None):
        raise refusal
    return found


async def told_results(fleet: Requester, job: Document) -> tuple[Document, list[str]]:
    """The job with its `results`, if it has any that the caller may fetch, and lines about them."""
    if not job.get("keeps_results"):
        return job, []
    if size_of(job) > MAX_INSTANCES_SUMMED:
        return job, [f"`gpufleet fetch {job['id']} --list` shows any files that job {job['id']} has made"]
    try:
        results = await find_results(fleet, job)
    except FleetError as error:
        return job, [] if error.code == "forbidden" else [f"cannot look for its files: {error.message}"]
    latest = [each for each in results.latest() if each["files"]]
    lines = [_summary(job["id"], latest)] if latest else []
    lines += [f"{each['instance']}: {each['notice']}" for each in results.latest() if each["notice"]][:1]
    if machines := sorted(set(results.out_of_reach().values())):
        lines.append(f"job {job['id']} may have files on {some(machines)}, which cannot be asked now")
    return job | {"results": latest} if latest else job, lines


def amount(files: int, size: int) -> str:
    return f"{plural(files, 'file')} ({format_size(size)})"


def _summary(job_id: str, latest: list[Document]) -> str:
    made = amount(sum(each["files"] for each in latest), sum(each["bytes"] for each in latest))
    where = some(sorted({each["machine"] for each in latest}))
    expiries = [each["kept_until"] for each in latest if each["kept_until"]]
    until = f"until {moment(min(expiries), '%Y-%m-%d %H:%M')}" if expiries else "while it runs and after"
    return f"job {job_id} has {made}, kept on {where} {until}; copy them with `gpufleet fetch {job_id}`"


def _attempts(instance: Document) -> list[tuple[int, str]]:
    """The number and machine of each that was placed."""
    placed = [each for each in (*instance["earlier"], instance) if each["machine"]]
    return [(each["attempt"], each["machine"]) for each in placed]


async def _kept_on(fleet: Requester, machine: str, request: Document) -> list[Document]:
    kept: list[Document] = []
    cursor = None
    while True:
        page = await _unless_silent(fleet, machine, request | {"cursor": cursor})
        kept += page["items"]
        if (cursor := page["next"]) is None:
            return kept


async def _unless_silent(fleet: Requester, machine: str, request: Document) -> Document:
    """Waits for an agent only as long as the leader hears from it."""
    asking = asyncio.create_task(fleet.call_agent(machine, "results", request, takes_s=WALK_S))
    try:
        while not (await asyncio.wait([asking], timeout=DOUBT_AFTER_S))[0]:
            if (await fleet.call("machine", {"machine": machine}))["state"] != "ready":
                raise Unreachable(f"the agent on {machine} does not answer; see `gpufleet machines`")
        page: Document = asking.result()
        return page
    finally:
        asking.cancel()
