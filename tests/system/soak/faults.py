"""The faults: a plan that follows from the seed alone, and what carries each out and heals it."""

import asyncio
import contextlib
import errno
import itertools
import os
import random
import signal
import time
from typing import NamedTuple

from gpufleet.edge_agent.storage.state_dir import AGENT_JOURNAL, KEEPER_JOURNAL
from tests.system.soak.site import COORDINATORS, ETCDS, HOSTS, MACHINES, NATS_SERVERS, SMALL_DISKS
from tests.system.soak.verdicts import Harm

MEAN_GAP_S = 7.0
LEADER = "leader"  # whichever coordinator was elected last
# One of each kind is never ended, since a restart would hide its leaks.
SPARED = {"etcd1", "nats1", "coordinator1", "gpu1-agent", "gpu1-keeper"}

_DAEMONS = {
    "etcd": ETCDS,
    "nats": NATS_SERVERS,
    "coordinator": (*COORDINATORS, LEADER, LEADER, LEADER),
    "agent": tuple(f"{name}-agent" for name in MACHINES),
    "keeper": tuple(f"{name}-keeper" for name in MACHINES),
}
_CUTS = ("isolate", "split", "partial cut", "one-way cut")
_DECK = [
    *itertools.product(("kill", "freeze", "restart"), _DAEMONS),
    *((kind, None) for kind in (*_CUTS, "torn journal", "full disk") * 2),
]


class Fault(NamedTuple):
    at_s: float
    lasts_s: float
    kind: str
    targets: tuple[str, ...]  # daemons or hosts
    others: tuple[str, ...] = ()  # the hosts on the far side of a cut
    fraction: float = 0.0  # how much of a torn line reached the disk


def plan(seed, length_s):
    """Each kind comes up once before any comes again. Faults overlap, and some take a quorum away."""
    rng = random.Random(f"faults {seed}")
    times_s = sorted(rng.uniform(0, length_s) for _ in range(round(length_s / MEAN_GAP_S)))
    deck, faults = [], []
    for at_s in times_s:
        deck = deck or rng.sample(_DECK, len(_DECK))
        kind, role = deck.pop()
        lasts_s = rng.uniform(*rng.choices([(0, 2), (2, 8), (8, 25)], [4, 5, 1])[0])
        if kind in _CUTS:
            lasts_s += 2
        faults.append(Fault(at_s, lasts_s, kind, *_aim(rng, kind, role), rng.random()))
    return faults


def _aim(rng, kind, role):
    if role:
        names = [name for name in _DAEMONS[role] if kind == "freeze" or name not in SPARED]
        return tuple(sorted(set(rng.sample(names, rng.choice([1, 1, 1, 2]))))), ()
    if kind == "torn journal":
        return (rng.choice([name for name in MACHINES if f"{name}-agent" not in SPARED]),), ()
    if kind == "full disk":
        return (rng.choice(list(SMALL_DISKS)),), ()
    if kind == "isolate":
        return (rng.choice([*HOSTS, LEADER, LEADER]),), HOSTS
    if kind == "split":  # a third of the control plane, and a machine with it
        near = tuple(map(rng.choice, (ETCDS, NATS_SERVERS, _DAEMONS["coordinator"], MACHINES)))
        return near, HOSTS
    one, peers = rng.choice(
        [
            ((LEADER,), ETCDS),
            ((LEADER,), NATS_SERVERS),
            (ETCDS, ETCDS),
            (NATS_SERVERS, NATS_SERVERS),
            (MACHINES, NATS_SERVERS),
        ]
    )
    near = rng.choice(one)
    peers = [peer for peer in peers if peer != near]
    sides = [(near,), tuple(rng.sample(peers, rng.randint(1, len(peers) - (kind == "partial cut"))))]
    return rng.sample(sides, 2)


class Saboteur:
    def __init__(self, site):
        self.done = []  # each fault's kind, with the role of its targets
        self.harms = []
        self._site = site

    async def carry_out(self, faults):
        """Returns when the last has healed."""
        began = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for fault in faults:
                await asyncio.sleep(began + fault.at_s - time.monotonic())
                group.create_task(self._inflict(self._resolved(fault)))

    def _resolved(self, fault):
        leader = self._site.elected()[-1]
        targets, others = (
            tuple(sorted({leader if name == LEADER else name for name in names}))
            for names in (fault.targets, fault.others)
        )
        if fault.kind in ("kill", "restart") and SPARED.intersection(targets):
            fault = fault._replace(kind="freeze")
        return fault._replace(targets=targets, others=tuple(name for name in others if name not in targets))

    async def _inflict(self, fault):
        act = {
            "kill": self._end,
            "restart": self._end,
            "freeze": self._freeze,
            "torn journal": self._tear,
            "full disk": self._fill,
        }.get(fault.kind, self._cut)
        async with act(fault):
            self._note("begins", fault)
            await asyncio.sleep(0 if fault.kind == "restart" else fault.lasts_s)
        self._note("healed", fault)
        role = self._site.daemons[fault.targets[0]].role if act in (self._end, self._freeze) else ""
        self.done.append((fault.kind, role))

    def _note(self, what, fault):
        far = f" | {' '.join(fault.others)}" if fault.others else ""
        with (self._site.folder / "faults.log").open("a") as log:
            clock = time.strftime("%H:%M:%S", time.gmtime())
            print(f"{time.time():.3f} {clock} {what} {fault.kind}: {' '.join(fault.targets)}{far}", file=log)

    @contextlib.asynccontextmanager
    async def _claimed(self, names):
        async with contextlib.AsyncExitStack() as stack:
            daemons = [self._site.daemons[name] for name in sorted(names)]
            for daemon in daemons:
                await stack.enter_async_context(daemon.claim)
            yield daemons

    @contextlib.contextmanager
    def _harming(self, cause, machines):
        began = time.time()
        yield
        self.harms += [Harm(cause, machine, began, time.time()) for machine in machines]

    @contextlib.asynccontextmanager
    async def _down(self, names, how):
        async with self._claimed(names) as daemons:
            with self._harming("unknown", [daemon.host for daemon in daemons if daemon.role == "keeper"]):
                obeyed = await asyncio.gather(*(daemon.end(how) for daemon in daemons))
                self._site.mishaps += [
                    f"{daemon.name} did not end on {how.name}"
                    for daemon, ended in zip(daemons, obeyed, strict=True)
                    if not ended and daemon.role not in ("etcd", "nats")
                ]
                yield
            for daemon in daemons:
                daemon.start()

    def _end(self, fault):
        return self._down(fault.targets, signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM)

    @contextlib.asynccontextmanager
    async def _freeze(self, fault):
        async with self._claimed(fault.targets) as daemons:
            for daemon in daemons:
                daemon.send(signal.SIGSTOP)
            yield
            for daemon in daemons:
                daemon.send(signal.SIGCONT)

    @contextlib.asynccontextmanager
    async def _cut(self, fault):
        pairs = list(itertools.product(fault.targets, fault.others))
        if fault.kind != "one-way cut":
            pairs += [(far, near) for near, far in pairs]
        self._site.network.cut(pairs)
        yield
        self._site.network.mend(pairs)

    @contextlib.asynccontextmanager
    async def _tear(self, fault):
        """The agent and the keeper both die in the middle of writing a line."""
        (machine,) = fault.targets
        async with self._down([f"{machine}-agent", f"{machine}-keeper"], signal.SIGKILL):
            for name in (AGENT_JOURNAL, KEEPER_JOURNAL):
                with (self._site.data(machine) / name).open("r+b", buffering=0) as journal:
                    last = journal.read().rstrip(b"\n").rpartition(b"\n")[2]
                    with _until_full():
                        journal.write(last[: 1 + int(fault.fraction * (len(last) - 1))])
            yield

    @contextlib.asynccontextmanager
    async def _fill(self, fault):
        (host,) = fault.targets
        filler = self._site.data(host) / f"filler-{fault.at_s}"
        with self._harming("start_failed", [host]):
            filling = asyncio.create_task(_keep_full(filler))
            try:
                yield
            finally:
                filling.cancel()
                filler.unlink(missing_ok=True)
        if host in NATS_SERVERS:  # it has turned JetStream off until an admin restarts it
            async with self._down([host], signal.SIGTERM):
                pass


async def _keep_full(filler):
    """Also takes whatever room the host frees."""
    with filler.open("wb") as file:
        while True:
            disk = os.fstatvfs(file.fileno())
            if free := disk.f_bavail * disk.f_frsize:
                with _until_full():
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, free)
            await asyncio.sleep(0.05)


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
