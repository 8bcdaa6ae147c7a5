"""Asks the public API for all that `gpufleet report` counts: jobs, their instances, and usage history."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any, TypeVar

import msgspec

from gpufleet.bus.caller import Requester
from gpufleet.report.sums import Holding, Span, holdings_of, meter, steps_of, within
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.history import UNIX_FROM
from gpufleet.schemas.messages.views import InstanceUsage, InstanceView, JobView, MachineView, UsageView

AT_ONCE = 4  # as many usage queries as the leader serves together
QUERY_S = 30.0
PAGE = 1000
FINE_STEP_S, COARSE_STEP_S = 10, 60
FINE_FOR_S = 23 * 3600  # single samples are kept for a day
POINTS_PER_ANSWER = 8000  # which its instances share
FEWEST_PER_ANSWER, MOST_PER_ANSWER = 4, 200

T = TypeVar("T")


class Ledger:
    def __init__(self, fleet: Requester, machines: list[MachineView], now: float) -> None:
        self._fleet = fleet
        self._machines = {machine.name: machine for machine in machines}
        self._now = now
        self.progress = "listing the jobs"  # in words, for whoever waits

    @classmethod
    async def open(cls, fleet: Requester) -> "Ledger":
        machines = msgspec.convert(await fleet.items("machines", {"limit": PAGE}), list[MachineView])
        now = time.time()
        if machines:  # the records are on the leader's clock, which ours may not match
            request = {"machine": machines[0].name, "since": 1, "limit": 1}
            now = (await fleet.call("usage", request, takes_s=QUERY_S))["until"]
        return cls(fleet, machines, now)

    def unix(self, moment: float) -> float:
        """A moment of `parse_moment`, as Unix time and no later than now."""
        return min(moment, self._now) if moment >= UNIX_FROM else self._now - moment

    async def holdings(self, period: Span, user: str | None) -> list[Holding]:
        jobs = {}  # by id, as one that moves to the archive meanwhile is listed twice
        listed = 0
        async for item in self._listed("jobs", {"all": True, "user": user}):
            listed += 1
            self.progress = f"listing the jobs: {listed} so far"
            job = msgspec.convert(item, JobView)
            may_hold = job.request.gpus or job.request.vram or job.kind == "service"
            if may_hold and within(period, job.submitted_at, job.ended_at):
                jobs[job.id] = job

        holdings: list[Holding] = []

        async def add(job: JobView) -> None:
            holdings.extend(await self._of_job(job, period))

        await self._each(jobs.values(), add, "the history of jobs")
        by_card: dict[str, list[Holding]] = {}
        for holding in holdings:
            if holding.index is not None and holding.model is not None:
                by_card.setdefault(f"{holding.machine}:{holding.index}", []).append(holding)
        await self._each(by_card, lambda card: self._meter(card, by_card[card]), "the power of GPUs")
        return holdings

    async def _listed(self, verb: str, request: dict[str, Any]) -> AsyncIterator[Any]:
        """Page by page, since the archive is far larger than what a report keeps of it."""
        page: dict[str, Any] = {"next": None}
        while True:
            more = {"cursor": page["next"], "limit": PAGE}
            page = await self._fleet.call(verb, request | more, takes_s=QUERY_S)
            for item in page["items"]:
                yield item
            if page["next"] is None:
                return

    async def _of_job(self, job: JobView, period: Span) -> list[Holding]:
        instances = job.instances
        if job.kind == "service" or len(instances) < sum(job.counts.values()):
            listed = self._listed("instances", {"job": job.id, "all": True})
            instances = [
                msgspec.convert(each, InstanceView)
                async for each in listed
                if each["gpus"] or each["earlier"]
            ]
        lives = {}
        for each in instances:
            if life := within(period, job.submitted_at if each.earlier else each.started_at, each.ended_at):
                lives[each.id] = each, life[0]
        if not lives:
            return []
        holdings = []
        async for usage in self._usage(job, [life for _, life in lives.values()]):
            if found := lives.pop(usage.id, None):
                holdings += holdings_of(job, found[0], usage, self._machines, period)
        for instance, _ in lives.values():
            holdings += holdings_of(job, instance, None, self._machines, period)
        return holdings

    async def _usage(self, job: JobView, lives: list[Span]) -> AsyncIterator[InstanceUsage]:
        request: dict[str, Any] = self._covering(lives) | {"job": job.id}
        points = max(end - start for start, end in lives) / request["step"] + 1
        request["limit"] = max(FEWEST_PER_ANSWER, min(int(POINTS_PER_ANSWER / points), MOST_PER_ANSWER))
        while True:
            view = msgspec.convert(await self._fleet.call("usage", request, takes_s=QUERY_S), UsageView)
            for usage in view.instances:
                yield usage
            if view.next is None:
                return
            request["cursor"] = view.next

    async def _meter(self, card: str, holdings: list[Holding]) -> None:
        request = self._covering([span for each in holdings for span in each.spans])
        answer = await self._fleet.call("usage", request | {"gpu": card, "limit": 1}, takes_s=QUERY_S)
        [gpu] = msgspec.convert(answer, UsageView).gpus
        power = steps_of(gpu.power, gpu.step or request["step"])
        for holding in holdings:
            meter(holding, power)

    def _covering(self, spans: list[Span]) -> dict[str, Any]:
        """A query's range and step. The leader takes a longer step if the answer needs it."""
        since, until = min(span.start for span in spans), max(span.end for span in spans)
        step_s = FINE_STEP_S if self._now - since < FINE_FOR_S else COARSE_STEP_S
        return {"since": since, "until": until, "step": step_s}

    async def _each(self, items: Collection[T], work: Callable[[T], Awaitable[None]], what: str) -> None:
        """A few at a time. What has left the fleet since it was listed is passed over."""
        rest = enumerate(items, 1)

        async def worker() -> None:
            for number, item in rest:
                self.progress = f"reading {what}: {number} of {len(items)}"
                try:
                    await work(item)
                except FleetError as error:
                    if error.code != "not_found":
                        raise

        workers = [asyncio.create_task(worker()) for _ in range(AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for task in workers:
                task.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
