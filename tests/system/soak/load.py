"""The soak's users, who know the fleet only through its API and note all that they are told."""

import asyncio
import contextlib
import fcntl
import itertools
import random
import shutil
import time
from collections import Counter
from pathlib import Path

from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.views import ENDED
from tests.system.soak.site import ARCHIVE_AFTER_S, ARCHIVE_SETTLE_S, GPUS_PER_MACHINE, MACHINES, USERS
from tests.system.soak.verdicts import End, Job, parse_lines

JOBS_PER_S = 6
MAX_UNDER_WAY = 120
CALM_TIME_SHARE = 0.02  # of its usual length, so that processors limit the load and GPUs do not
RECHECK_AFTER_S = ARCHIVE_AFTER_S + ARCHIVE_SETTLE_S + 10
SERVICE_SIZE = 3
UPDATE_GAP_S = 10

# By kind: its weight, the most seconds that it works, its exit codes, and its request.
MIX = {
    "short": (40, 0.5, "0", {"gpus": 1}),
    "cpu": (10, 0.2, "0", {"cpus": 1, "memory": "1G"}),
    "wide": (5, 1, "0", {"gpus": 3}),
    "share": (14, 2, "0", {"gpus": 1, "vram": "20G"}),
    "array": (6, 0.4, "0", {"gpus": 1, "array": 6}),
    "gang": (6, 2, "0", {"gpus": 2, "nodes": 2}),
    "long": (2, 40, "0", {"gpus": 1}),
    "cancelled": (9, 10, "0", {"gpus": 1}),
    "failing": (4, 0.5, "3", {"gpus": 1}),
    "retried": (4, 0.5, "3,0", {"gpus": 1, "retries": 1}),
}


class Witnesses:
    """The folder that witness.sh writes to."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        (folder / "lines").touch()
        self._script = shutil.copy(Path(__file__).with_name("witness.sh"), folder)
        self._gate = (folder / "gate").open("w")
        fcntl.flock(self._gate, fcntl.LOCK_EX)

    def command(self, name, seconds, codes="0", shared=False):
        lock = "--shared" if shared else "--exclusive"
        return ["bash", self._script, str(self._folder), name, lock, str(seconds), codes]

    def open_gate(self):
        self._gate.close()

    def lines(self):
        return parse_lines((self._folder / "lines").read_text().rpartition("\n")[0])

    def locked(self):
        """Ask only when no task should start, for a task would take this look for a clash."""
        return [path.stem for path in self._folder.glob("*.lock") if _is_locked(path)]


def _is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Load:
    def __init__(self, fleets, witnesses, group, seed, calm):
        self.jobs = []
        self.counts = Counter()
        self._fleets = fleets  # by user
        self._witnesses = witnesses
        self._group = group
        self._rng = random.Random(f"load {seed}")
        self._calm = calm
        self._room = asyncio.Semaphore(MAX_UNDER_WAY)
        self._request_ids = itertools.count()
        self._services = []

    async def ask(self, user, verb, request=None, takes_s=0):
        """Repeats the request, with the same request id, until its outcome is known.

        Each repeat waits longer. Else a slow leader's every answer comes too late, until the id has expired.
        """
        extra_s = 0
        while True:
            try:
                return await self._fleets[user].call(verb, request, takes_s=takes_s + extra_s)
            except FleetError as error:
                if error.code not in ("unavailable", "busy"):
                    raise
                self.counts["requests repeated"] += 1
            extra_s = min(extra_s + 1, 5)
            await asyncio.sleep(0.3)

    async def change(self, user, verb, request):
        return await self.ask(user, verb, request | {"request_id": f"r{next(self._request_ids)}"})

    async def begin(self):
        """A task on each machine and a service that must live through it all, and a service to update."""
        for machine in MACHINES:
            job = await self._submit("admin", f"anchor-{machine}", "gate", {"gpus": 1, "on": [machine]})
            self._group.create_task(self._follow("admin", job))
        for name, more in [("steady", {"on_silence": "wait"}), ("updated", {"count": SERVICE_SIZE})]:
            self.jobs.append(job := Job(name, service=True))
            request = {"name": name, "command": self._witnesses.command(name, "infinity"), "gpus": 1} | more
            job.id = (await self.change("admin", "service-create", request))["id"]
            self._services.append(job)

    async def keep_submitting(self):
        kinds, weights = list(MIX), [weight for weight, *_ in MIX.values()]
        for number in itertools.count():
            (kind,) = self._rng.choices(kinds, weights)
            seconds = self._rng.uniform(0, MIX[kind][1]) * (CALM_TIME_SHARE if self._calm else 1)
            user, stop_after_s = self._rng.choice(USERS), seconds * self._rng.random() ** 4
            await self._room.acquire()
            self._group.create_task(self._one_job(user, kind, f"{kind}-{number}", seconds, stop_after_s))
            if not self._calm:
                await asyncio.sleep(self._rng.expovariate(JOBS_PER_S))

    async def keep_updating(self):
        job = self._services[-1]
        job.stop_asked_at = time.time()  # from here on its instances are meant to be replaced
        for round_ in itertools.count():
            await asyncio.sleep(UPDATE_GAP_S)
            if not await self._unsettled_update(job):
                changes = {"env": {"ROUND": str(round_)}}
                await self.change("admin", "service-update", {"job": job.id, "changes": changes})
                self.counts["service updates"] += 1

    async def unsettled_services(self):
        """Each service must be whole, on one version, and have just as many live witnesses."""
        problems = []
        for job, size in zip(self._services, (1, SERVICE_SIZE), strict=True):
            view = await self.ask("admin", "job", {"job": job.id})
            shown = [(i["ready"], i["version"]) for i in view["instances"]]
            events = Counter(line.event for line in self._witnesses.lines() if line.job == job.name)
            live = events["started"] - events["stopped"]
            if shown != [(True, view["service"]["version"])] * size or live != size:
                problems.append(
                    f"{job.name} has {live} processes and the instances {shown}, and needs {size}"
                )
            if await self._unsettled_update(job):
                problems.append(f"the update of {job.name} does not end")
        return problems

    async def wind_down(self):
        self._witnesses.open_gate()
        for job in self._services:
            job.stop_asked_at = job.stop_asked_at or time.time()
            await self.change("admin", "service-delete", {"job": job.id})
            self._group.create_task(self._follow("admin", job))

    async def fill_the_fleet(self):
        """A job for every GPU at once, which cannot start while any booking is left."""
        request = {"gpus": GPUS_PER_MACHINE, "nodes": len(MACHINES)}
        await self._follow("admin", await self._submit("admin", "everything", 1, request))

    def unended(self):
        return [job for job in self.jobs if not (job.state or job.missing)]

    async def _unsettled_update(self, job):
        updates = (await self.ask("admin", "job", {"job": job.id}))["service"]["updates"]
        return any(update["state"] in ("running", "rolling_back") for update in updates)

    async def _submit(self, user, name, seconds, request, codes="0"):
        job = Job(
            name,
            instances=request.get("array") or request.get("nodes") or 1,
            attempts=1 + request.get("retries", 0),
            gpus=request.get("gpus", 0),
            due="succeeded" if codes.endswith("0") else "failed",
            gang="nodes" in request,
        )
        self.jobs.append(job)
        command = self._witnesses.command(name, seconds, codes, shared="vram" in request)
        job.id = (await self.change(user, "submit", request | {"name": name, "command": command}))["id"]
        return job

    async def _one_job(self, user, kind, name, seconds, stop_after_s):
        _, _, codes, request = MIX[kind]
        try:
            job = await self._submit(user, name, f"{seconds:.3f}", request, codes)
            if kind == "cancelled":
                await asyncio.sleep(stop_after_s)
                job.stop_asked_at = time.time()
                with _looking_for(job):
                    await self.change(user, "stop", {"job": job.id})
            await self._follow(user, job)
        finally:
            self._room.release()
        if not self._calm:  # at full load the small archive may have dropped it by then
            await asyncio.sleep(RECHECK_AFTER_S)
            await self._recheck(user, job)

    async def _follow(self, user, job):
        with _looking_for(job):
            while not (job.state or job.missing):
                view = await self.ask(user, "wait", {"job": job.id, "timeout": 3}, takes_s=3)
                if view["name"] != job.name:
                    job.missing = f"its id was given to {view['name']}"
                elif view["state"] in ENDED:
                    job.state = view["state"]
                    job.ends = [End(i["id"], *(i[key] for key in End._fields[1:])) for i in view["instances"]]

    async def _recheck(self, user, job):
        """By now the job has usually moved to the archive."""
        with _looking_for(job):
            view = await self.ask(user, "job", {"job": job.id})
            if (view["name"], view["state"]) != (job.name, job.state):
                job.missing = f"it had ended as {job.state}, and later was {view['name']}, {view['state']}"
            self.counts["jobs looked up again"] += 1


@contextlib.contextmanager
def _looking_for(job):
    try:
        yield
    except FleetError as error:
        if error.code != "not_found":
            raise
        job.missing = f"at {time.strftime('%H:%M:%S', time.gmtime())} the answer was: {error.message}"
