"""Results go when their time is up, and never to make room."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests.integration.edge_agent.test_logs import mounted
from tests.support.accounts import fleet_accounts
from tests.support.file_trees import contents
from tests.support.link import Link
from tests.support.waiting import until


def test_files_outlive_the_agent_and_go_when_their_time_is_up(fleet):
    job = fleet.submit("sh", "-c", "pwd; touch made", on="gpu2")
    fleet.wait(job)
    work = Path(fleet.cli("logs", job).stdout.strip())
    until((work.parent / "end").exists)
    before = fleet.call_agent("gpu2", "results", {"job": job})
    with Link(fleet, "gpu2", env={"GPUFLEET_AGENT_RESULTS_AGE": "14d"}):
        assert before["items"] and fleet.call_agent("gpu2", "results", {"job": job}) == before
    with Link(fleet, "gpu2", env={"GPUFLEET_AGENT_RESULTS_AGE": "1s"}):
        until(lambda: not work.parent.exists())


def test_the_directory_of_a_task_whose_records_are_lost_is_left_whole(make_fleet):
    fleet = make_fleet(coordinators=1).up()
    pid = fleet.task_pid(fleet.submit("sleep", "600"))
    try:
        work = Path(os.readlink(f"/proc/{pid}/cwd"))
        for role in ("agent", "keeper"):
            fleet.kill(role)
            (fleet.state_dir() / f"{role}.journal").unlink()
        fleet.up()
        until((work.parent / "end").exists)
        assert work.exists()
    finally:
        os.kill(pid, signal.SIGKILL)


def test_a_machine_short_of_disk_keeps_its_results_and_takes_no_new_work(fleet, tmp_path):
    with (
        mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=16m,mode=755") as disk,
        Link(fleet, "gpu1", env={"GPUFLEET_AGENT_FILES_DIR": str(disk)}),
    ):
        large = fleet.submit("sh", "-c", "head -c 14000000 /dev/zero > large", on="gpu1")
        fleet.wait(large)
        until(lambda: "nearly full" in str(fleet.call("machine", {"machine": "gpu1"})["problems"]))
        waiting = fleet.submit("true", on="gpu1")
        assert fleet.job(waiting)["state"] == "pending"
        assert "disk" in fleet.cli("why", waiting).stdout
        assert fleet.json("clean", large) == {"files": 1, "bytes": 14000000}
        assert fleet.wait(waiting)["state"] == "succeeded"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run tasks as another account")
def test_another_account_owns_what_its_attempts_start_with(fleet, tmp_path):
    script = 'echo $USER; mkdir -p d; echo $GPUFLEET_ATTEMPT | tee -a d/a >> b; test "$GPUFLEET_ATTEMPT" = 2'
    with tempfile.TemporaryDirectory() as folder:
        env = {"GPUFLEET_AGENT_RUN_AS_AGENT": "false", "GPUFLEET_AGENT_FILES_DIR": folder}
        with fleet_accounts(), Link(fleet, "gpu1", env=env):
            job = fleet.submit("sh", "-c", script, on="gpu1", retries=1)
            assert fleet.wait(job)["state"] == "succeeded"
            assert fleet.cli("logs", job).stdout.split() == ["fleet-admin"] * 2
            fleet.cli("fetch", job, "--into", tmp_path)
    assert contents(tmp_path) == {"d/a": "1\n2\n", "b": "1\n2\n"}
