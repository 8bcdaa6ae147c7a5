"""Tasks on the test hosts that keep their own record of having run, and end when a test says so."""

import time
import uuid
from pathlib import Path

from tests.support.waiting import until
from tests.support.witness import Witness
from tests.system.hosts.deployment import WITNESSES

PATIENCE_S = 90


class Task:
    """Runs as alice on gpu1. Its submission is repeated, under one request id, until the fleet answers."""

    def __init__(self, fleet, name, *flags, hold=True, on="gpu1"):
        self.name = f"{name}-{uuid.uuid4().hex[:6]}"
        self._fleet = fleet
        self._host = fleet.hosts[on]
        self._witness = Witness(self._host.path(WITNESSES))
        words = ["--name", self.name, "--request-id", self.name, "--on", on, "--cpus", "0.1", *flags]
        words += ["--no-inherit-env", "--", *Witness(Path(WITNESSES)).command(self.name, hold)]
        self.id = until(lambda: fleet.try_to_ask("submit", *words, user="alice"), PATIENCE_S, "a submission")[
            "id"
        ]

    def runs(self):
        return self._witness.runs(self.name)

    def started(self):
        until(self.runs, PATIENCE_S, f"{self.name} to run")
        self.reaches("running")
        return self

    def process(self):
        """Its pid, its owner and its start time, or None once it has gone."""
        pid = self._witness.pid(self.name)
        stat = self._host.path(f"/proc/{pid}/stat")
        if not stat.exists():
            return None
        owner = self._host.run(f"stat -c %U /proc/{pid}").stdout.strip()
        return pid, owner, stat.read_text().rpartition(")")[2].split()[19]

    def job(self):
        return self._fleet.try_to_ask("job", self.id) or {}

    def reaches(self, state):
        def shown():
            job = self.job()
            return job.get("state") == state and job["counts"].get(state) and job

        return until(shown, PATIENCE_S, f"{self.name} to be {state}")

    def release(self, exit_code=0):
        self._witness.release(self.name, exit_code)

    def ends_truly(self, exit_code):
        """It ran once, and the fleet knows the code that it is now told to end with."""
        self.release(exit_code)
        (instance,) = self.reaches("failed" if exit_code else "succeeded")["instances"]
        assert (instance["exit_code"], instance["attempt"], self.runs()) == (exit_code, 1, 1)

    def history(self, series="gpu_utilization"):
        usage = self._fleet.try_to_ask("usage", self.id) or {"instances": []}
        return [point for instance in usage["instances"] for point in instance[series]]

    def history_goes_on(self):
        """Its history, once that has a sample from after this call."""
        now = time.time()

        def grown():
            history = self.history()
            return history and history[-1][0] > now and history

        return until(grown, PATIENCE_S, f"new samples of {self.name}")
