"""Stays with a service until an update has an outcome, or until its instances are ready."""

import asyncio
import time
from collections.abc import AsyncIterator

import msgspec

from gpufleet.client.fleet import AsyncFleet
from gpufleet.client.values import typed
from gpufleet.console.service_words import condition, under_way, update_line, update_news
from gpufleet.console.tables import Document
from gpufleet.console.terminal import say
from gpufleet.name_lists import some
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.request import DEFAULT_READY_TIMEOUT_S
from gpufleet.schemas.messages.views import JobView
from gpufleet.schemas.units import format_duration
from gpufleet.schemas.wire import ENDED

MAX_RESTARTS_AWAITED = 3


async def glimpses(fleet: AsyncFleet, job: Document) -> AsyncIterator[Document]:
    async for view in fleet.watch(typed(job, JobView)):
        yield msgspec.to_builtins(view)


async def call_in_turn(fleet: AsyncFleet, verb: str, request: Document) -> Document:
    """Sends a request that an update under way refuses, once there is none."""
    while True:
        try:
            job: Document = await fleet.call(verb, request)
            return job
        except FleetError as error:
            if error.code != "busy":
                raise
        say(f"{request['job']} is busy with another update; waiting for its end")
        async for job in glimpses(fleet, await fleet.call("job", {"job": request["job"]})):
            if not any(map(under_way, job["service"]["updates"])):
                break


async def until_updated(fleet: AsyncFleet, job: Document) -> tuple[Document, Document]:
    """The service, and its latest update once that has succeeded. Any other outcome is `update_failed`."""
    number, before = job["service"]["updates"][-1]["number"], None
    try:
        async for view in glimpses(fleet, job):
            update = next((each for each in view["service"]["updates"] if each["number"] == number), None)
            if update is None:
                problem = f"later updates have hidden this one's outcome; see `gpufleet job {job['id']}`"
                raise FleetError("update_failed", problem, failed=[])
            for line in update_news(before, update):
                say(line)
            before = update
            if update["state"] == "succeeded":
                return view, update
            if not under_way(update):
                raise _failure(view, update)
    except asyncio.CancelledError:
        say(f"the update goes on; to end it, use `gpufleet service rollback {job['id']}`")
        raise
    raise FleetError("update_failed", f"{job['name']} was deleted meanwhile", failed=[])


def _failure(job: Document, update: Document) -> FleetError:
    lines, failed = [update_line(update)], update["failed"]
    if job["state"] not in ENDED and update["state"] == "failed":
        lines.append(f"{job['name']} is on version {job['service']['version']}: {condition(job)}")
    if failed:
        lines.append(f"failed: {some(failed)}; see `gpufleet logs {job['id']} --instance {failed[0]}`")
    return FleetError("update_failed", "\n".join(lines), failed=failed)


async def until_ready(fleet: AsyncFleet, job: Document) -> Document:
    """Gives up on an instance that keeps ending, or when none more gets ready for `ready_timeout`."""
    timeout_s = job["request"].get("ready_timeout", DEFAULT_READY_TIMEOUT_S)
    first_attempts: dict[str, int] = {}
    most_ready, deadline, told = -1, 0.0, None
    async for view in glimpses(fleet, job):
        service = view["service"]
        if view["state"] in ENDED or service["paused"]:
            break
        if service["ready"] >= service["size"]:
            return view | {"added": job["added"], "skipped": job["skipped"]}
        if service["ready"] > most_ready:
            most_ready, deadline = service["ready"], time.monotonic() + timeout_s
        unready = [each for each in view["instances"] if not each["ready"] and each["state"] != "stopping"]
        for each in unready:
            if (
                each["attempt"] - first_attempts.setdefault(each["id"], each["attempt"])
                >= MAX_RESTARTS_AWAITED
            ):
                raise _not_ready(view, [each], f"keeps ending: {each['earlier'][-1]['reason']}")
        if unready and time.monotonic() > deadline:
            raise _not_ready(view, unready, f"was not ready within {format_duration(timeout_s)}")
        if (line := f"waiting for {view['name']}: {condition(view)}") != told:
            say(told := line)
    raise FleetError("not_found", f"{job['name']} was paused or deleted before it was ready")


def _not_ready(job: Document, unready: list[Document], problem: str) -> FleetError:
    first = unready[0]["id"]
    remedy = f"the service remains; see `gpufleet logs {job['id']} --instance {first}`"
    return FleetError("unavailable", f"{first} {problem}\n{remedy}", failed=[each["id"] for each in unready])
