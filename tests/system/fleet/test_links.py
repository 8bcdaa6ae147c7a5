"""A real fleet behind bad links and wrong clocks: work goes on, and results and history catch up."""

import os
import signal
import subprocess
import time
from itertools import pairwise

import msgspec
import pytest

from gpufleet.edge_agent.history.spool import Message
from gpufleet.schemas.messages.history import Chunk
from tests.support.checkout import CHECKOUT
from tests.support.fleet import Fleet, machine, running
from tests.support.link import Link
from tests.support.tools import require
from tests.support.waiting import until
from tests.support.witness import Witness

INTERVAL_S = 0.25
SILENT_AFTER_S = 3
SETTINGS = {
    "GPUFLEET_AGENT_TELEMETRY_INTERVAL": f"{INTERVAL_S}s",
    "GPUFLEET_AGENT_HISTORY_CHUNK": "2s",
    "GPUFLEET_COORDINATOR_SILENT_AFTER": f"{SILENT_AFTER_S}s",
}
GAP_S = 1.9  # less than a chunk, and far more than a busy machine delays a sample


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path / "fleet", [machine("edge"), machine("spare")], 1, SETTINGS) as fleet:
        yield fleet


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path)


def view_of(fleet, name="edge"):
    return fleet.call("machine", {"machine": name})


def history(fleet, job):
    return [at for at, _ in fleet.call("usage", {"job": job})["instances"][0]["cpu_utilization"]]


def spooled(fleet, job):
    """The times of the job's samples in each chunk that waits on disk."""
    paths = sorted((fleet.state_dir("edge") / "history/spool").glob("samples-" + "[0-9]" * 12))
    messages = [
        each for path in paths for each in msgspec.msgpack.decode(path.read_bytes(), type=list[Message])
    ]
    chunks = [msgspec.msgpack.decode(body, type=Chunk) for _, body in messages]
    return [[ms / 1000 for ms in each.table().times_ms] for each in chunks if each.series[-1] == f"{job}-0"]


@pytest.mark.slow
def test_history_and_results_catch_up_after_a_long_cut_with_a_restart(fleet, witness):
    with Link(fleet, "edge") as link:
        long, short = (fleet.submit(*witness.command(name), gpus=1, on="edge") for name in ("long", "short"))
        pid = witness.pid("long")
        until(lambda: len(history(fleet, long)) > 3)
        link.cut()
        until(lambda: view_of(fleet)["state"] == "silent")
        until(lambda: len(spooled(fleet, long)) >= 2)
        fleet.kill("agent", "edge")
        killed_at = time.time()
        witness.release("short", 7)
        until(lambda: not running(witness.pid("short")))
        link.start_agent()
        until(lambda: sum(chunk[0] > killed_at for chunk in spooled(fleet, long)) >= 2)
        waited = {at for chunk in spooled(fleet, long) for at in chunk}
        assert not {at for at in waited if at > killed_at} & set(history(fleet, long))
        link.heal()

        assert fleet.wait(short)["exit_code"] == 7
        healed_at = time.time()
        until(lambda: not any((fleet.state_dir("edge") / "history/spool").iterdir()))
        times = until(lambda: (times := history(fleet, long))[-1] > healed_at + 1 and times)
        assert (fleet.task_pid(long), witness.runs("long"), witness.runs("short")) == (pid, 1, 1)
    assert waited <= set(times)
    before, after = [at for at in times if at < killed_at], [at for at in times if at > killed_at]
    assert killed_at - before[-1] < GAP_S  # the time without an agent is the only gap
    for run in (before, after):
        assert all(0 < later - earlier < GAP_S for earlier, later in pairwise(run))
        # A sample is never early, so a double under another time would show as one too many.
        assert len(run) <= (run[-1] - run[0]) / INTERVAL_S + 2


def test_a_bus_that_is_frozen_past_the_silence_limit_reschedules_nothing(fleet, witness):
    names = ["task", "replaceable"]
    jobs = [
        fleet.submit(*witness.command(name), gpus=1, retries=1, on_silence=policy)
        for name, policy in zip(names, ["wait", "replace"], strict=True)
    ]
    pids = [fleet.task_pid(job) for job in jobs]
    os.kill(nats := fleet.pid("nats"), signal.SIGSTOP)
    try:
        time.sleep(2 * SILENT_AFTER_S)  # the fault itself
    finally:
        os.kill(nats, signal.SIGCONT)
    thawed_at = time.time()
    until(lambda: all(each["state"] == "ready" for each in fleet.items("machines")))
    until(lambda: all(max(history(fleet, job), default=0) > thawed_at + 1 for job in jobs))
    assert [fleet.task_pid(job) for job in jobs] == pids
    assert [fleet.job(job)["instances"][0]["attempt"] for job in jobs] == [1, 1]
    assert [witness.runs(name) for name in names] == [1, 1]
    assert all(later - earlier < GAP_S for earlier, later in pairwise(history(fleet, jobs[0])))


@pytest.mark.slow
@pytest.mark.parametrize(("wrong", "direction"), [("ten minutes", "ahead"), ("1970", "behind")])
def test_a_machine_with_a_wrong_clock_is_alive_and_its_history_is_found(
    fleet, witness, tmp_path, wrong, direction
):
    require("cc")
    shift_s = 600 if wrong == "ten minutes" else 100 - int(time.time())
    source, library = CHECKOUT / "tests/support/clock.c", tmp_path / "clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-DSHIFT_S={shift_s}", "-o", library, source], check=True)
    folder = fleet.state_dir("edge") / "history"
    os.kill(fleet.pid("agent", "edge"), signal.SIGSTOP)  # or it would start a keeper with the right clock
    fleet.kill("keeper", "edge")
    with Link(fleet, "edge", {"LD_PRELOAD": str(library)}) as link:
        job = fleet.submit(*witness.command("task"), gpus=1, on="edge")
        until(lambda: history(fleet, job))
        assert view_of(fleet)["state"] == "ready"
        assert any("clock" in each and direction in each for each in view_of(fleet)["problems"])

        link.cut()
        fleet.kill("agent", "edge")
        (folder / "clock.json").unlink()  # as after a reboot, it has heard no leader
        restarted_at = time.time()
        link.start_agent()
        until(lambda: (folder / "held").exists() and (folder / "held").stat().st_size > 10_000)
        healed_at = time.time()
        link.heal()
        until(lambda: sum(restarted_at < at < healed_at for at in history(fleet, job)) >= 3)
