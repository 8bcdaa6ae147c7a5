"""Retries and request ids from the command line, on a real fleet of two machines."""

import json

import pytest

from tests.support.fleet import Fleet, machine
from tests.support.waiting import until

SETTINGS = {"GPUFLEET_COORDINATOR_ARCHIVE_AFTER": "1s", "GPUFLEET_COORDINATOR_ARCHIVE_SETTLE": "0s"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    machines = [machine("gpu1", gpus=2), machine("gpu2", gpus=2)]
    with Fleet(tmp_path_factory.mktemp("fleet"), machines, coordinators=1, env=SETTINGS) as fleet:
        yield fleet


def test_a_retry_leaves_the_machine_on_which_it_failed(fleet):
    script = "echo $GPUFLEET_MACHINE; test $GPUFLEET_MACHINE != gpu1"
    assert fleet.cli("run", "--retries", 3, "--", "sh", "-c", script).stdout == "gpu1\ngpu2\n"


@pytest.mark.parametrize("retries", [0, 1])
def test_a_sweep_avoids_the_machine_on_which_only_it_fails(fleet, tmp_path, retries):
    script = f"test $GPUFLEET_MACHINE != gpu1 && until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    job = fleet.submit("sh", "-c", script, gpus=1, array=16, retries=retries)
    until(lambda: job in [each["job"] for each in fleet.items("warnings")])
    assert f"job {job} failed" in (said := fleet.cli("warnings").stdout) and "gpu1" in said
    (tmp_path / "go").touch()
    assert fleet.wait(job)["counts"].get("failed", 0) <= (0 if retries else 4)


def test_a_retry_changes_only_what_it_retries_and_the_archive_remembers(fleet, tmp_path):
    script = f"""cd {tmp_path}; echo $GPUFLEET_INDEX $LR >> ran
        case $GPUFLEET_INDEX$LR in 01) exit 1;; 11) until [ -e go ]; do sleep 0.05; done;; esac"""
    job = fleet.submit("sh", "-c", script, array=3, max_parallel=1, env={"LR": "1"})
    until(lambda: fleet.job(job)["counts"].get("failed"))
    fleet.cli("retry", job, "--env", "LR=2", "--time", "1h")
    (tmp_path / "go").touch()
    assert fleet.wait(job)["state"] == "succeeded"
    assert sorted((tmp_path / "ran").read_text().splitlines()) == ["0 1", "0 2", "1 1", "2 1"]

    until(lambda: job not in [each["id"] for each in fleet.call("jobs", {"all": True})["items"]])
    view = fleet.json("job", job)
    assert [each["version"] for each in view["instances"]] == [2, 1, 1]
    assert view["instances"][0]["earlier"][0]["version"] == view["version"] == 1
    assert (view["request"].get("time"), view["other_requests"]["2"]["time"]) == (None, 3600)
    assert view["request"]["env"] == view["other_requests"]["2"]["env"] == {"LR": "(hidden)"}


def test_a_request_id_answers_a_repeat_and_refuses_another_request(fleet):
    submit = ["submit", "--request-id", "nightly", "--"]
    first = fleet.cli(*submit, "true", env={"WINDOW": "1"}, umask=0o022).stdout
    assert fleet.cli(*submit, "true", env={"OTHER": "2"}, umask=0o077).stdout == first
    done = fleet.cli(*submit, "false", check=False)
    assert done.returncode and "was used for another request" in done.stderr


@pytest.mark.parametrize(("existing", "added"), [(2, 10), (0, None)])
def test_an_offline_plan_counts_the_instances_that_exist(fleet, tmp_path, existing, added):
    machines = [machine("a", 4), machine("b", 4), machine("c", 2, existing=existing)]
    (path := tmp_path / "fleet.json").write_text(json.dumps({"machines": machines}))
    flags = ["--gpus", 1, "--strategy", "fill", "--count", 4, "--max-machines", 3]
    done = fleet.cli("plan", "--json", "--fleet", path, *flags, check=False)
    if added:
        assert len(json.loads(done.stdout)["placements"]) == added
    else:
        assert "never_fits" in done.stdout + done.stderr
