"""`gpufleet exec`, against a real fleet."""

import json
import os
import signal

import pytest

from gpufleet.cli.commands.jobs.exec import exit_status
from gpufleet.client.jobs.exec import ExecOutcome
from tests.support.fleet import machine, running
from tests.support.waiting import until


@pytest.fixture
def job(fleet, start):
    job = fleet.submit("sleep", 600, array=2)
    until(lambda: fleet.call("job", {"job": job})["counts"].get("running") == 2)
    return job


def test_output_is_labelled_and_the_failing_instance_is_named(fleet, job):
    script = "echo out $GPUFLEET_INDEX; exit $((GPUFLEET_INDEX * 7))"
    done = fleet.cli("exec", job, "--", "sh", "-c", script, check=False)
    assert sorted(done.stdout.splitlines()) == [f"[{job}-0] out 0", f"[{job}-1] out 1"]
    assert done.returncode == 7
    assert done.stderr == f"gpufleet: {job}-1 on gpu1.lab: failed: exited with code 7\n"


def test_one_instance_gives_its_bytes_unchanged(fleet, job, tmp_path):
    (tmp_path / "data").write_bytes(data := os.urandom(1_000_000))
    assert (
        fleet.cli("exec", job, "--instance", "1", "--", "cat", tmp_path / "data", text=False).stdout == data
    )


def test_json_gives_each_result_and_a_time_limit_is_124(fleet, job):
    script = "echo a; echo b >&2; [ $GPUFLEET_INDEX = 0 ] || sleep 600"
    done = fleet.cli("exec", job, "--json", "--time", "1s", "--", "sh", "-c", script, check=False)
    results = [
        (each["state"], each["stdout"], each["stderr"]) for each in json.loads(done.stdout)["instances"]
    ]
    assert (done.returncode, results) == (124, [("succeeded", "a\n", "b\n"), ("timed_out", "a\n", "b\n")])


def test_ctrl_c_ends_the_commands_and_not_the_job(fleet, job, start):
    process = start("exec", job, "--", "sh", "-c", "echo $$; exec sleep 600")
    pids = [int(process.stdout.readline().split()[1]) for _ in range(2)]
    process.send_signal(signal.SIGINT)
    assert process.wait() == 143 and not any(map(running, pids))
    assert fleet.call("job", {"job": job})["counts"]["running"] == 2


@pytest.mark.parametrize(
    ("states", "status"),
    [
        (["ended", "succeeded"], 0),
        (["ended"], 125),
        (["succeeded", "unreachable"], 125),
        (["not_running"], 125),
    ],
)
def test_an_instance_that_was_missed_is_a_failure_unless_it_had_ended(states, status):
    assert exit_status([ExecOutcome(id="1-0", machine=None, state=state) for state in states]) == status


@pytest.mark.slow
def test_a_machine_that_does_not_answer_is_named_and_holds_up_no_other(make_fleet):
    fleet = make_fleet([machine("a"), machine("b")], coordinators=1)
    fleet.up()
    job = fleet.submit("sleep", 600, nodes=2)
    until(lambda: fleet.job(job)["counts"].get("running") == 2)
    first = fleet.job(job)["instances"][0]["machine"]
    fleet.kill("agent", first)
    with fleet.spawn("exec", job, "--", "echo", "here") as process:
        assert process.stdout.readline() == f"[{job}-1] here\n"
        assert process.wait() == 125
        assert f"{job}-0 on {first}: unreachable" in process.stderr.read()


def test_input_is_passed_whole_with_its_end(fleet, job, tmp_path):
    (tmp_path / "data").write_bytes(data := os.urandom(1_000_000))
    with (tmp_path / "data").open("rb") as file:
        done = fleet.cli("exec", "-i", job, "--instance", "0", "--", "cat", stdin=file, text=False)
    assert done.stdout == data


def test_a_command_runs_in_each_replica_of_a_service_and_restarts_none(fleet):
    fleet.cli("service", "create", "chat", "--count", 2, "--env", "MODE=fast", "--", "sleep", 600)
    until(lambda: fleet.job("chat")["counts"].get("running") == 2)
    done = fleet.cli("exec", "chat", "--", "sh", "-c", "echo $MODE $PORT; exit 4", check=False)
    replicas = fleet.job("chat")["instances"]
    fleet.cli("service", "delete", "chat")
    expected = [f"[{each['id']}] fast {each['address'].rpartition(':')[2]}" for each in replicas]
    assert (done.returncode, sorted(done.stdout.splitlines())) == (4, expected)
    assert [(each["state"], each["attempt"]) for each in replicas] == [("running", 1)] * 2
