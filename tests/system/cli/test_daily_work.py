"""Changing, holding, finding and reviving jobs, on a real fleet that archives them at once."""

import pytest

import gpufleet
from tests.support.fleet import Fleet, machine
from tests.support.waiting import until

SETTINGS = {"GPUFLEET_COORDINATOR_ARCHIVE_AFTER": "0s", "GPUFLEET_COORDINATOR_ARCHIVE_SETTLE": "0s"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), [machine()], coordinators=1, env=SETTINGS) as fleet:
        yield fleet


@pytest.fixture
def client(fleet):
    with gpufleet.connect(fleet.context_file) as client:
        yield client
    fleet.stop_all()


def archived(fleet):
    """Returns once no ended job is left in etcd."""
    until(lambda: not any(job["ended_at"] for job in fleet.call("jobs", {"all": True})["items"]))


def test_a_sweep_is_held_updated_and_cut_short(fleet, client):
    job = fleet.submit(
        "sh", "-c", "test $GPUFLEET_INDEX = 0 && sleep 600; exit $CODE", array=3, max_parallel=1
    )
    fleet.task_pid(job)
    assert "held by admin" in fleet.cli("hold", job).stdout
    assert "held by admin; 0/3 done" in fleet.cli("jobs").stdout
    assert fleet.cli("stop", f"{job}-2").stdout == f"{job}-2 was stopped by admin\n"
    assert fleet.cli(
        "update", job, "--env", "CODE=7", "--time", "1h", "--unset", "max-parallel"
    ).stdout.splitlines() == [
        f"changed --max-parallel of job {job}",
        f"changed --env, --time for 1 waiting instance and later attempts of job {job}",
        "set the time limit of 1 running instance to 1h",
        "left --env as it was for 1 running instance",
    ]
    fleet.cli("release", job)
    assert fleet.cli("wait", f"{job}-1", check=False).returncode == 7
    assert client.update(job, time=0.001).changed.overdue == 1
    assert fleet.cli("wait", f"{job}-0", check=False).returncode == 124


def test_a_chain_comes_back_from_the_archive(fleet, client, tmp_path):
    done = client.submit(["true"]).wait()
    first = client.submit(["sh", "-c", f"echo no data; test -e {tmp_path}/data"], name="prepare")
    second = client.submit(["sh", "-c", "echo $LR"], after_ok=[first, done], env={"LR": 2})
    third = client.submit(["true"], after_ok=second).wait()
    archived(fleet)
    said = fleet.cli("why", third.id).stdout
    assert f"job {first.id} (prepare) failed" in said and f"`gpufleet logs {first.id} --tail 20`" in said
    assert f"`gpufleet retry {first.id} --downstream`" in said

    last = client.submit(["true"], after_ok=third)
    (tmp_path / "data").touch()
    said = fleet.cli("retry", "prepare", "--downstream").stdout
    assert f"revived 3 skipped jobs: {second.id}, {third.id}, {last.id}" in said
    assert (last.wait().state, second.logs()) == ("succeeded", "2\n")


def test_a_job_that_has_been_archived_keeps_its_name(fleet, client):
    job = client.submit(["sleep", 600], name="first").stop().wait()
    archived(fleet)
    with pytest.raises(gpufleet.Error, match="keeps its name"):
        job.retry().update(name="second")


def test_the_output_of_an_element_that_runs_far_ahead_of_its_turn_is_found(client):
    job = client.submit(["echo", "{index}"], array=5000, after_ok=client.submit(["sleep", 600])).stop()
    job.retry(instance=4000, after_ok=[])
    assert client.wait(f"{job.id}-4000").instance.state == "succeeded"
    assert job.logs() == f"[{job.id}-4000] 4000\n"


def test_the_newest_jobs_are_found_in_whatever_order_they_ended(fleet, client):
    blocker = fleet.submit("sleep", 600, name="order-first")
    jobs = [fleet.submit("true", name=f"order-{n % 2}", after_ok=blocker) for n in range(130)]
    of_bob = fleet.submit("true", user="bob", name="order-1", after_ok=blocker)
    for batch in (jobs[-3:], jobs[1:-3]):  # the newest are archived first, more than a page from the end
        for job in batch:
            client.stop(job)
        archived(fleet)

    def listed(**filters):
        return [job.id for job in client.jobs(**filters)]

    assert [job["id"] for job in fleet.json("jobs", "--all", "--limit", 3)] == [of_bob, jobs[-1], jobs[-2]]
    flags = ["--mine", "--name", "order-[1]", "--state", "Stopped,failed", "--since", "1h", "--limit", 2]
    assert [job["id"] for job in fleet.json("jobs", *flags)] == [jobs[-1], jobs[-3]]
    assert listed(all=True, name="order-*") == [of_bob, *reversed(jobs), blocker]
    assert listed(all=True, since=client.job(jobs[-2]).submitted_at, mine=True) == [jobs[-1], jobs[-2]]
    assert (listed(), listed(user="bob")) == ([of_bob, jobs[0], blocker], [of_bob])
    assert listed(limit=2, newest_first=False) == [blocker, jobs[0]]

    assert fleet.cli("stop", "--name", "order-?").stdout == f"stopped job {jobs[0]} (order-0)\n"
    assert "no live task of admin matches" in fleet.cli("stop", "--name", "order-?").stdout
    assert client.stop_matching(user="bob").stopped == [of_bob]


def test_an_archived_sweep_goes_on_without_its_failed_element(fleet, client):
    job = client.submit(
        ["sh", "-c", "exit {index}"], array=2, after_any=(gate := client.submit(["sleep", 600]))
    )
    after = client.submit(["true"], after_ok=job)
    gate.stop(), after.wait()
    archived(fleet)
    assert f"`gpufleet retry {job.id} --downstream`" in fleet.cli("stop", f"{job.id}-1", "--succeeded").stdout
    fleet.cli("retry", job.id, "--downstream")
    assert after.wait().state == "succeeded"
    assert "`gpufleet stop --name 't-*'`" in fleet.cli("stop", "t-*", check=False).stderr


def test_a_retry_has_its_own_output_file_and_a_hint_that_keeps_downstream(fleet, client, tmp_path):
    (script := tmp_path / "prep.sh").write_text("echo old; exit 1")
    job = client.submit(["sh", script], output=tmp_path / "{attempt}.log").wait()
    script.write_text("echo new")
    said = fleet.cli("retry", job.id, "--downstream").stderr
    assert f"retry {job.id} --downstream -- sh" in " ".join(said.split())
    client.wait(job.id)
    assert [(tmp_path / f"{attempt}.log").read_text() for attempt in (1, 2)] == ["old\n", "old\n"]
