"""How long a command takes from its start to its exit, beside the least that Python could do."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from benchmarks.common import in_turn, medians, ratios, temporary_fleet, verdict
from gpufleet.schemas.messages.telemetry import GpuReading, Sample
from tests.support.fleet import GPUFLEET

PEERS = []
SAMPLES = 20
JOBS = 10
# Each case's command, the one that it is compared with, and how many times as long it may take.
CASES = {
    "jobs": ([GPUFLEET, "jobs"], [sys.executable, Path(__file__).with_name("bare_request.py")], 1.5),
    "decode": ([GPUFLEET, "decode"], [sys.executable, "-c", "pass"], 4),
}


def measure(options):
    gpus = [GpuReading(index=n, uuid=f"GPU-{n:036}", model="NVIDIA A100-SXM4-80GB") for n in range(8)]
    message = msgspec.msgpack.encode(Sample(machine="gpu1", time=time.time(), seq=1, boot_id="0", gpus=gpus))
    with temporary_fleet() as fleet:
        for _ in range(JOBS):
            fleet.submit("/bin/sleep", "600", gpus=1)
        environment = os.environ | fleet.env
        for name, (command, floor, most) in CASES.items():
            if name in (options.case or CASES):
                pair = {"gpufleet": command, "floor": floor}
                _round(pair, 1, environment, message)
                rounds = [
                    _round(pair, options.size or SAMPLES, environment, message) for _ in range(options.rounds)
                ]
                times = ratios(*([each[who] for each in rounds] for who in pair))
                yield {"case": name, "ms": medians(rounds, 1), "times_floor": verdict(times, at_most=most)}


def _round(commands, count, environment, message):
    samples = {name: [] for name in commands}
    for number in range(count):
        for name in in_turn(commands, number):
            began = time.perf_counter()
            subprocess.run(commands[name], env=environment, input=message, stdout=subprocess.PIPE, check=True)
            samples[name].append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(each) for name, each in samples.items()}
