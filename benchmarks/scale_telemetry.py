"""Telemetry from 1,000 simulated machines: whether JetStream has it all, and what it costs a real task.

`python -m benchmarks.scale_telemetry --help` runs other sizes.
"""

import argparse
import contextlib
import json
import random
import statistics
import time

from benchmarks.common import Stamp, ratios, temporary_fleet, verdict
from benchmarks.scale import PER_JOB, fill
from benchmarks.scale_machines import GPUS_EACH, stand_ins
from gpufleet.bus import subjects
from gpufleet.bus.streams import TELEMETRY_STREAM
from tests.support.fleet import machine
from tests.support.waiting import until

MACHINES, ROUNDS, SAMPLES = 1000, 3, 60
REAL = "real"


def measure(machines=MACHINES):
    pauses = random.Random(1)
    with temporary_fleet([machine(REAL)]) as fleet:
        alone = [_submit_to_start_ms(fleet, pauses) for _ in range(ROUNDS)]
        with stand_ins(fleet, machines) as crowd:
            fill([fleet.context()], crowd, machines * GPUS_EACH, PER_JOB)
            without, loaded, sending_s = [], [], 0.0
            for _ in range(ROUNDS):
                without.append(_submit_to_start_ms(fleet, pauses))
                crowd.send_telemetry(True)
                began = time.monotonic()
                loaded.append(_submit_to_start_ms(fleet, pauses))
                sent = crowd.send_telemetry(False)["samples"]
                sending_s += time.monotonic() - began
            with contextlib.suppress(AssertionError):  # what is still missing then is lost
                until(lambda: _stored(fleet) >= sent, timeout_s=5)
            stored = _stored(fleet)
    return {
        "simulated_machines": machines,
        "samples_per_s": round(sent / sending_s),
        "samples": {"sent": sent, "stored": stored, "holds": stored == sent > 0},
        "submit_to_start_p50_ms": {
            name: round(statistics.median(rounds), 2)
            for name, rounds in [("alone", alone), ("heartbeats_only", without), ("with_telemetry", loaded)]
        },
        "times_alone": verdict(ratios(loaded, alone), at_most=2),
    }


def _submit_to_start_ms(fleet, pauses):
    samples = []
    for _ in range(SAMPLES):
        time.sleep(pauses.uniform(0, 0.2))  # so as not to fall in step with a periodic loop
        stamp, began_ns = Stamp(fleet.folder), time.time_ns()
        fleet.submit(*stamp.command, gpus=1, on=[REAL])
        samples.append(stamp.seconds_since(began_ns) * 1000)
    return statistics.median(samples)


def _stored(fleet):
    def ask(connection):
        return connection.client.jetstream().stream_info(TELEMETRY_STREAM, subjects_filter=">")

    counts = fleet.ask("admin", ask).state.subjects
    return sum(count for subject, count in counts.items() if subject != subjects.telemetry(REAL))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=MACHINES)
    print(json.dumps(measure(**vars(parser.parse_args()))))
