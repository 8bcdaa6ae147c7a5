"""The commands other than `run`, against a real fleet."""

import json
import signal

from tests.support.json_schemas import validator
from tests.support.waiting import until


def check(document, schema):
    validator(schema).validate(document)
    return document


def narrow(text):
    assert [line for line in text.splitlines() if len(line) > 80] == []
    return text


def test_a_job_from_submit_to_stop(fleet, start):
    job = fleet.cli("submit", "--name", "[b]one", "--gpus", "a100:2", "sleep", "600").stdout.strip()
    fleet.task_pid(job)
    assert check(fleet.json("job", "[b]one"), "api.job.reply")["id"] == job
    assert [each["id"] for each in fleet.json("instances", job)] == [f"{job}-0"]
    _, row, legend = narrow(fleet.cli("jobs").stdout).splitlines()
    assert row.split()[:5] == [job, "[b]one", "admin", "running", "a100:2"]
    assert (row.split()[-1], legend) == ("gpu1.lab*", "* simulated")
    shown = fleet.cli("job", job).stdout
    assert "sleep 600" in shown and "gpu1.lab*" in shown

    fleet.cli("cancel", job, "--succeeded")
    assert fleet.json("wait", job)["state"] == "succeeded"
    assert fleet.json("jobs") == []
    assert job in [each["id"] for each in fleet.json("jobs", "--all")]


def test_wait_ends_with_the_tasks_code(fleet):
    assert fleet.cli("wait", fleet.submit("sh", "-c", "exit 3"), check=False).returncode == 3


def test_a_repeated_request_id_gives_the_first_job(fleet):
    first, second = (fleet.json("submit", "--request-id", "once", "true")["id"] for _ in range(2))
    assert first == second


def test_a_refusal_is_json_with_its_code(fleet, start):
    fleet.submit("sleep", 600, gpus=4)
    for args, code in [
        (["submit", "--no-queue", "--gpus", "1", "true"], "gpu_not_free"),
        (["job", "99999"], "not_found"),
        (["machines", "gpu1"], "not_found"),
    ]:
        done = fleet.cli("--json", *args, check=False)
        assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (1, code)


def test_logs_keep_the_streams_apart(fleet):
    job = fleet.wait(fleet.submit("sh", "-c", "seq 3; echo oops >&2"))["id"]
    done = fleet.cli("logs", job)
    assert (done.stdout, done.stderr) == ("1\n2\n3\n", "oops\n")
    assert fleet.cli("logs", job, "--tail", "1", "--instance", "0", "--follow").stdout == "3\n"
    assert f"{job}-0" in fleet.cli("logs", job, "--instance", "7", check=False).stderr


def test_another_users_logs_are_refused(fleet):
    job = fleet.wait(fleet.submit("echo", "secret"))["id"]
    done = fleet.cli("logs", job, "--context", fleet.user_file("ann"), check=False)
    assert (done.returncode, done.stdout) == (1, "")


def test_ctrl_c_in_logs_leaves_the_job_alone(fleet, start):
    job = fleet.submit("sh", "-c", "echo ready; exec sleep 600")
    logs = start("logs", "--follow", job)
    assert logs.stdout.readline() == "ready\n"
    assert fleet.cli("logs", job).stdout == "ready\n"
    logs.send_signal(signal.SIGINT)
    assert (logs.wait(), logs.stderr.read()) == (130, "")
    assert fleet.job(job)["state"] == "running"


def test_logs_follow_leaves_with_its_reader_though_the_job_is_silent(fleet, start):
    job = fleet.submit("sh", "-c", "echo ready; exec sleep 600")
    logs = start("logs", "--follow", job)
    assert logs.stdout.readline() == "ready\n"
    logs.stdout.close()
    assert (logs.wait(60), logs.stderr.read()) == (141, "")
    assert fleet.job(job)["state"] == "running"


def test_usage_is_a_chart_or_the_series(fleet, start):
    job = fleet.submit("sleep", 600, gpus=1)
    until(lambda: any(each["gpu_utilization"] for each in fleet.call("usage", {"job": job})["instances"]))
    (instance,) = check(fleet.json("usage", job, "--since", "5m"), "api.usage.reply")["instances"]
    assert instance["gpu_utilization"]
    assert {type(value) for _, value in instance["gpu_memory_used"] if value is not None} == {int}
    text = narrow(fleet.cli("usage", job).stdout)
    assert "gpu1.lab (simulated)" in text and "GPU memory" in text and "▁" in text


def test_simulated_hardware_is_marked_in_every_view(fleet):
    for args in (["nodes"], ["machines", "gpu1.lab"], ["gpus"], ["telemetry", "--count", "1"]):
        text = narrow(fleet.cli(*args).stdout)
        assert "gpu1.lab" in text and "simulated" in text, args
    assert [each["token"] for each in fleet.json("machines")] == ["gpu1_2elab"]
    assert [each["index"] for each in fleet.json("gpus")] == [0, 1, 2, 3]
    assert check(fleet.json("machines", "gpu1.lab"), "agent.status.reply")["simulated"]


def test_telemetry_is_one_document_a_line(fleet):
    lines = fleet.cli("telemetry", "--machine", "gpu1.lab", "--count", "2", "--json").stdout.splitlines()
    first, second = (check(json.loads(line), "telemetry") for line in lines)
    assert second["seq"] > first["seq"]


def test_the_local_fleet_is_found_without_a_context(fleet):
    assert fleet.json("status", env={"GPUFLEET_CONTEXT": None})["leader"] == fleet.leader()


def test_status_gives_its_document_even_without_coordinators(fleet):
    assert fleet.leader() in fleet.cli("status").stdout
    for process in fleet.processes():
        if process["role"] == "coordinator":
            fleet.kill("coordinator", process["name"], signal.SIGTERM)
    try:
        done = fleet.cli("status", "--json", check=False)
    finally:
        fleet.up()
    assert (done.returncode, check(json.loads(done.stdout), "api.status.reply")["leader"]) == (3, None)
