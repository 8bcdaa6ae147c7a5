"""A real fleet under the death of its parts. The tasks themselves are the witnesses."""

import os
import signal
import threading

import pytest

from gpufleet.coordinator.etcd.client import Etcd
from gpufleet.local import servers
from tests.support.fleet import Fleet, running
from tests.support.waiting import finish, until
from tests.support.witness import Witness


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), env={"GPUFLEET_AGENT_TELEMETRY_INTERVAL": "0.2s"}) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    """After each test, whatever it killed is started again and its jobs are stopped."""
    yield shared
    shared.up().stop_all()


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path)


def test_a_standby_takes_over_from_a_killed_leader_and_nothing_is_lost(fleet, witness):
    earlier = len(fleet.items("jobs", {"all": True}))
    held = fleet.submit(*witness.command("held"), gpus=2)
    pid, leader = witness.pid("held"), fleet.leader()
    acknowledged, done = [], threading.Event()

    def keep_submitting():
        while not done.wait(0.01):
            name = f"n{len(acknowledged)}"
            acknowledged.append((name, fleet.submit(*witness.command(name, hold=False), gpus=1)))

    submitter = threading.Thread(target=keep_submitting)
    submitter.start()
    try:
        until(lambda: len(acknowledged) >= 10)
        fleet.kill("coordinator", leader)
        at_death = len(acknowledged)
        until(lambda: len(acknowledged) >= at_death + 10)
    finally:
        done.set()
        submitter.join()

    assert fleet.leader() != leader
    assert fleet.task_pid(held) == pid
    for name, job in acknowledged:
        assert (fleet.wait(job)["state"], witness.runs(name)) == ("succeeded", 1)
    assert len(fleet.items("jobs", {"all": True})) == earlier + len(acknowledged) + 1
    witness.release("held", 7)
    assert (fleet.wait(held)["exit_code"], witness.runs("held")) == (7, 1)


def test_a_leader_frozen_past_its_lease_changes_nothing_when_it_resumes(fleet, witness):
    frozen = fleet.leader()
    os.kill(pid := fleet.pid("coordinator", frozen), signal.SIGSTOP)
    try:
        # The frozen leader is still subscribed, so these requests also wait in its socket.
        until(lambda: fleet.leader() != frozen)
        held = fleet.submit(*witness.command("held"), gpus=4)
        fleet.call("submit", {"command": witness.command("queued"), "gpus": 4})
        fleet.task_pid(held)
        before = finish(records(fleet)), fleet.call("status")["epoch"]
    finally:
        os.kill(pid, signal.SIGCONT)
    until(lambda: frozen in [view["name"] for view in fleet.call("status")["coordinators"]])
    assert (finish(records(fleet)), fleet.call("status")["epoch"]) == before
    assert (witness.runs("held"), witness.runs("queued")) == (1, 0)


async def records(fleet):
    etcd = Etcd([servers.etcd_endpoint(fleet.dir / "etcd")])
    try:
        return [entry async for _, page in etcd.pages(b"/gpufleet/records/") for entry in page]
    finally:
        await etcd.close()


def test_tasks_outlive_their_agent_and_report_their_true_exit_codes(fleet, witness):
    stays, ends = (fleet.submit(*witness.command(name), gpus=1) for name in ("stays", "ends"))
    pids = witness.pid("stays"), witness.pid("ends")
    fleet.kill("agent")
    witness.release("ends", 42)
    until(lambda: not running(pids[1]))

    fleet.up()
    assert fleet.wait(ends)["instances"][0]["exit_code"] == 42
    assert fleet.task_pid(stays) == pids[0]
    witness.release("stays", 0)
    assert fleet.wait(stays)["state"] == "succeeded"
    assert (witness.runs("stays"), witness.runs("ends")) == (1, 1)


@pytest.mark.parametrize("role", ["nats", "etcd"])
def test_work_goes_on_while_a_server_is_down(fleet, witness, role):
    first, second = (fleet.submit(*witness.command(name), gpus=4) for name in ("first", "second"))
    pid = witness.pid("first")
    fleet.kill(role)
    witness.release("first", 5)
    until(lambda: not running(pid))

    fleet.up()
    assert fleet.wait(first)["exit_code"] == 5
    assert fleet.task_pid(second) == witness.pid("second")


def test_jobs_and_history_are_all_there_after_down_and_up(fleet, witness):
    def series(job):
        return fleet.call("usage", {"job": job})["instances"][0]["gpu_utilization"]

    ended, cut_short, queued = (fleet.submit(*witness.command(name), gpus=4) for name in "abc")
    until(lambda: len(series(ended)) >= 3)
    witness.release("a", 3)
    before = fleet.wait(ended)
    until(lambda: len(series(cut_short)) >= 3)
    history = {job: series(job) for job in (ended, cut_short)}
    fleet.down()
    assert not running(witness.pid("b"))

    fleet.up()
    assert fleet.job(ended) == before
    for job, points in history.items():
        assert series(job)[: len(points)] == points
    assert fleet.wait(cut_short)["state"] == "failed"
    assert fleet.task_pid(queued) == witness.pid("c")
    assert [witness.runs(name) for name in "abc"] == [1, 1, 1]


def test_archived_jobs_leave_etcd_and_can_still_be_read(make_fleet):
    settings = {"GPUFLEET_COORDINATOR_ARCHIVE_AFTER": "0s", "GPUFLEET_COORDINATOR_ARCHIVE_SETTLE": "1s"}
    fleet = make_fleet(coordinators=1, env=settings).up()
    ended = [fleet.wait(fleet.submit("echo", number, name="a.b *")) for number in range(3)]
    live = fleet.submit("sleep", 600)

    def stored_jobs():
        return [entry.key for entry in finish(records(fleet)) if b"/records/job/" in entry.key]

    until(lambda: stored_jobs() == [b"/gpufleet/records/job/" + live.encode()])
    assert [fleet.job(job["id"]) for job in ended] == ended
    assert fleet.job("a.b *") == ended[-1]
    assert fleet.items("jobs", {"all": True, "limit": 2})[1:] == ended
    assert fleet.cli("logs", ended[1]["id"]).stdout == "1\n"
    assert "no job named" in fleet.cli("job", "other", check=False).stderr
