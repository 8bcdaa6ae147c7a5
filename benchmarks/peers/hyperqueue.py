"""HyperQueue through its Python API: a server and a worker in one process, with no journal."""

import contextlib
import os
import sys
import time

from benchmarks.common import scratch
from benchmarks.peers.hosting import CACHE, ON_LOOPBACK, daemon, set_up
from tests.support.waiting import until

VERSION = "0.27.0"
_PACKAGES = CACHE / f"hyperqueue-{VERSION}"
_NO_LOGS = {"stdout": None, "stderr": None}
_SERVE = """
import os, signal, sys
from hyperqueue.cluster import LocalCluster, WorkerConfig
del os.environ["LD_PRELOAD"]  # or each task would load it
cluster = LocalCluster(os.path.abspath("server"), WorkerConfig(cores=int(sys.argv[1])))
open("ready", "w").close()
signal.pause()
"""


def install():
    if not _PACKAGES.exists():
        set_up(
            sys.executable, "-m", "pip", "install", "--quiet", "--target", _PACKAGES, f"hyperqueue=={VERSION}"
        )


@contextlib.contextmanager
def running(slots):
    sys.path.append(str(_PACKAGES))
    environment = os.environ | ON_LOOPBACK | {"PYTHONPATH": str(_PACKAGES)}
    with scratch() as folder:
        (folder / "server").mkdir()
        with daemon([sys.executable, "-c", _SERVE, str(slots)], folder / "log", env=environment) as server:
            until(lambda: (folder / "ready").exists() or server.poll() is not None, what="HyperQueue")
            yield HyperQueue(folder, server, slots)


class HyperQueue:
    """Has the methods of `benchmarks.ours.Gpufleet`. Only an array's tasks get log files."""

    def __init__(self, folder, server, slots):
        import hyperqueue.ffi.protocol

        self._api, self._folder, self._server, self._slots = hyperqueue, folder, server, slots
        self._client = hyperqueue.Client(folder / "server")
        self._unchecked = []

    def processes(self):
        return {"server_and_worker": [self._server]}

    def submit(self, command, count=1):
        job = self._job(command, count)
        began_ns = time.time_ns()
        self._submit(job)
        return began_ns

    def submit_array(self, command, count, last):
        job, logs = self._api.Job(), f"{self._folder}/job-%{{JOB_ID}}/%{{TASK_ID}}"
        tasks = [job.program(command, stdout=f"{logs}.out", stderr=f"{logs}.err") for _ in range(count)]
        job.program(last, deps=tasks, **_NO_LOGS)
        began_ns = time.time_ns()
        self._submit(job)
        return began_ns

    def submit_separately(self, command, count, last):
        jobs = [self._job(command) for _ in range(count)]
        whole_machine = self._api.ffi.protocol.ResourceRequest(cpus=self._slots)
        jobs.append(self._job(last, priority=-1, resources=whole_machine))
        began_ns = time.time_ns()
        for job in jobs:
            self._submit(job)
        return began_ns

    def settle(self):
        """Its own wait answers only on whole seconds, so that is left to `check`."""

    def check(self):
        jobs, self._unchecked = self._unchecked, []
        if failed := self._client.connection.wait_for_jobs(jobs, lambda _: None):
            raise RuntimeError(f"HyperQueue failed the jobs {failed}")

    def _job(self, command, count=1, **options):
        job = self._api.Job()
        for _ in range(count):
            job.program(command, **_NO_LOGS, **options)
        return job

    def _submit(self, job):
        self._unchecked.append(self._client.submit(job).id)
