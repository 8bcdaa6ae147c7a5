"""Asks the fleet for all that `gpufleet report` counts: jobs, their instances, and usage history."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from gpufleet.bus.background import in_background
from gpufleet.client.fleet import AsyncFleet
from gpufleet.report.sums import Holding, TimeSpan, holdings_of, meter, steps_of, within
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.api import AskUsage
from gpufleet.schemas.messages.history import UNIX_FROM
from gpufleet.schemas.messages.views import JobView, MachineView

AT_ONCE = 4  # as many usage queries as the leader serves together
QUERY_S = 30.0  # reading the archive or old history can take this long
FINE_STEP_S, COARSE_STEP_S = 10, 60
FINE_FOR_S = 23 * 3600  # raw samples are kept for a day
POINTS_PER_ANSWER = 8000  # the instances in an answer share these
FEWEST_PER_ANSWER, MOST_PER_ANSWER = 4, 200

T = TypeVar("T")


class Ledger:
    def __init__(self, fleet: AsyncFleet, machines: list[MachineView], now: float) -> None:
        self._fleet = fleet
        self._machines = {machine.name: machine for machine in machines}
        self._now = now
        self.progress = "listing the jobs"  # shown to the user if the report is slow

    @classmethod
    async def open(cls, fleet: AsyncFleet) -> "Ledger":
        machines, now = await fleet.machines(), time.time()
        fleet.min_takes_s = QUERY_S
        if machines:  # the records use the leader's clock, which may differ from ours
            now = (await anext(fleet.usage_pages(AskUsage(machine=machines[0].name, since=1, limit=1)))).until
        return cls(fleet, machines, now)

    def unix(self, moment: float) -> float:
        """A result of `parse_moment`, as Unix time and no later than now."""
        return min(moment, self._now) if moment >= UNIX_FROM else self._now - moment

    async def holdings(self, period: TimeSpan, user: str | None) -> list[Holding]:
        jobs = {}  # by id, as one that moves to the archive meanwhile is listed twice
        listed = 0
        # Page by page, since the archive is far larger than what a report keeps of it.
        async for page in self._fleet.job_pages(all=True, user=user):
            for job in page.items:
                listed += 1
                self.progress = f"listing the jobs: {listed} so far"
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

    async def _of_job(self, job: JobView, period: TimeSpan) -> list[Holding]:
        instances = job.instances
        if job.kind == "service" or len(instances) < job.size:
            pages = self._fleet.instance_pages(job, all=True)
            instances = [each async for page in pages for each in page.items if each.gpus or each.earlier]
        lives = {}
        for each in instances:
            if life := within(period, job.submitted_at if each.earlier else each.started_at, each.ended_at):
                lives[each.id] = each, life[0]
        if not lives:
            return []
        holdings = []
        async for page in self._fleet.usage_pages(self._query(job, [life for _, life in lives.values()])):
            for usage in page.instances:
                if found := lives.pop(usage.id, None):
                    holdings += holdings_of(job, found[0], usage, self._machines, period)
        for instance, _ in lives.values():
            holdings += holdings_of(job, instance, None, self._machines, period)
        return holdings

    def _query(self, job: JobView, lives: list[TimeSpan]) -> AskUsage:
        since, until, step_s = self._covering(lives)
        points = max(end - start for start, end in lives) / step_s + 1
        limit = max(FEWEST_PER_ANSWER, min(int(POINTS_PER_ANSWER / points), MOST_PER_ANSWER))
        return AskUsage(job=job.id, since=since, until=until, step=step_s, limit=limit)

    async def _meter(self, card: str, holdings: list[Holding]) -> None:
        since, until, step_s = self._covering([span for each in holdings for span in each.spans])
        query = AskUsage(gpu=card, since=since, until=until, step=step_s, limit=1)
        [gpu] = (await anext(self._fleet.usage_pages(query))).gpus
        power = steps_of(gpu.power, gpu.step or step_s)
        for holding in holdings:
            meter(holding, power)

    def _covering(self, spans: list[TimeSpan]) -> tuple[float, float, int]:
        """A query's range and step. The leader takes a longer step if the answer needs it."""
        since, until = min(span.start for span in spans), max(span.end for span in spans)
        return since, until, FINE_STEP_S if self._now - since < FINE_FOR_S else COARSE_STEP_S

    async def _each(self, items: Collection[T], work: Callable[[T], Awaitable[None]], what: str) -> None:
        """Works on AT_ONCE items at a time, and skips a job or GPU that was removed after it was listed."""
        rest = enumerate(items, 1)

        async def worker() -> None:
            for number, item in rest:
                self.progress = f"reading {what}: {number} of {len(items)}"
                try:
                    await work(item)
                except FleetError as error:
                    if error.code != "not_found":
                        raise

        async with in_background(*(worker() for _ in range(AT_ONCE))) as workers:
            await asyncio.gather(*workers)
