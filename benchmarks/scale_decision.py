"""What a placement costs in the core alone, in a full fleet with a long queue, on a simulated clock.

`python -m benchmarks.scale_decision --help` runs other sizes.
"""

import argparse
import gc
import heapq
import json
import random
import statistics
import time

import msgspec
from msgspec.structs import replace

from benchmarks.common import summary
from benchmarks.scale_machines import GPUS_EACH, Machine
from gpufleet.coordinator.core.api.core import Core
from gpufleet.coordinator.core.model.effects import Call, Tell
from gpufleet.coordinator.core.model.fleet import Now
from gpufleet.coordinator.core.model.state import StoredState
from gpufleet.schemas.inputs.config import CoordinatorConfig
from gpufleet.schemas.inputs.reader import read
from gpufleet.schemas.inputs.request import JobRequest
from gpufleet.schemas.messages.link import DesiredSet, Ending
from gpufleet.schemas.messages.views import Event
from gpufleet.schemas.records import Identity

MACHINES, QUEUED_PER_MACHINE, USERS = 5000, 20, 8
ROUNDS, DECISIONS = 3, 1500
MODELS = {"h100": "NVIDIA H100 80GB HBM3", "a100": "NVIDIA A100-SXM4-80GB"}
SIZES = {1: 50, 2: 20, 4: 14, 8: 11, 16: 4, 32: 1}  # GPUs: weight
HOUR, START = 3600, 1_800_000_000.0
LIMITS_S = [4 * HOUR, 24 * HOUR]


class Model:
    """The real core. Tasks end at random within their limits, and a new job comes for each that starts."""

    def __init__(self, machines):
        self.rng, self.now = random.Random(1), Now(START, 0.0)
        settings, identity = CoordinatorConfig(silent_after=1e9), Identity(fleet="bench", archive_key="key")
        self.core = Core(StoredState(), 1, settings, self.now, identity)
        models = list(MODELS.values())
        crowd = (Machine(number, models[number % len(models)]) for number in range(machines))
        self.machines = {machine.name: machine for machine in crowd}
        self.queued = machines * QUEUED_PER_MACHINE
        self.limits_s, self.ends_at, self.endings = {}, {}, []
        for machine in self.machines.values():
            self.core.report(machine.name, machine.report(self.now.wall), self.now)
        self._top_up()

    def decide(self):
        """Ends the next task. Gives the seconds until its consequences are ready to commit, and how many."""
        at, name, key = heapq.heappop(self.endings)
        self.now, machine = Now(START + at, at), self.machines[name]
        ending = Ending(cause="exited", at=self.now.wall, exit_code=0)
        machine.attempts = machine.attempts | {key: replace(machine.attempts[key], ending=ending)}
        report = machine.report(self.now.wall)
        self.core.tick(self.now)
        began = time.thread_time()
        self.core.report(name, report, self.now)
        batch = self.core.take_batch(self.now)
        took_s = time.thread_time() - began
        self._perform(batch)
        self._top_up()
        return took_s, len({e.id for e in batch.effects if isinstance(e, Event) and e.change == "placed"})

    def _top_up(self):
        while len(self.core.fleet.queue.lane_of) < self.queued:
            self._submit()
            self._perform(self.core.take_batch(self.now))

    def _submit(self):
        rng = self.rng
        gpus, limit_s = rng.choices(list(SIZES), list(SIZES.values()))[0], rng.choice(LIMITS_S)
        request = {
            "command": ["train"],
            "gpus": {"model": rng.choice(list(MODELS)), "count": min(gpus, GPUS_EACH)},
            "nodes": gpus // GPUS_EACH if gpus > GPUS_EACH else None,
            "time": limit_s,
        }
        self.limits_s[self.core.fleet.state.identity.next_job] = limit_s
        call = Call(f"user{rng.randrange(USERS)}", "submit", read(JobRequest, request), "reply")
        if refusal := self.core.call(call, self.now):
            raise refusal

    def _perform(self, batch):
        for name, message in (effect for effect in batch.effects if isinstance(effect, Tell)):
            machine = self.machines[name]
            before = set(machine.attempts)
            if machine.receive(msgspec.json.decode(msgspec.json.encode(message), type=DesiredSet)):
                self.core.report(name, machine.report(self.now.wall), self.now)
            for key in sorted(machine.attempts.keys() - before):
                job = int(key.partition("-")[0])
                ends_at = self.now.mono + self.rng.uniform(0, self.limits_s[job])
                heapq.heappush(self.endings, (self.ends_at.setdefault(job, ends_at), name, key))


def _decisions_ms(model):
    """Only ends that start something count, each with the whole cost of all that it starts."""
    samples = []
    while len(samples) < DECISIONS:
        took_s, jobs = model.decide()
        if jobs:
            samples.append(took_s * 1000)
    return summary(samples)


def measure(machines=MACHINES):
    gc.disable()  # it would walk the stand-ins too
    try:
        large, small = Model(machines), Model(machines // 10)
        rounds = [(_decisions_ms(large), _decisions_ms(small)) for _ in range(ROUNDS)]
    finally:
        gc.enable()
    figures = {
        name: {key: statistics.median(each[which][key] for each in rounds) for key in ("p50", "p99")}
        for which, name in enumerate(["decision_ms", "at_a_tenth_ms"])
    }
    ratios = {
        key: round(statistics.median(ours[key] / tenth[key] for ours, tenth in rounds), 2)
        for key in ("p50", "p99")
    }
    return {
        "simulated_machines": machines,
        "queued": large.queued,
        "kinds": len(large.core.fleet.queue.lanes),
        **figures,
        "ratio": ratios,
        "holds": {"p99": figures["decision_ms"]["p99"] <= 5, "ratio": max(ratios.values()) <= 2},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=MACHINES)
    print(json.dumps(measure(**vars(parser.parse_args()))))
