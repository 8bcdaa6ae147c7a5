"""The next attempt starts with the last one's files, on a real fleet."""

import json

import pytest

from gpufleet.bus import subjects
from gpufleet.bus.connection import close, connect
from gpufleet.local.directory import Directory
from tests.support.file_trees import contents, tree
from tests.support.waiting import finish, until

# Each attempt adds a line, and fails unless it is told to be the last.
STEP = 'mkdir -p ckpt; echo $GPUFLEET_MACHINE >> ckpt/steps; ln -sf $PWD/ckpt/steps latest; test -n "$LAST"'


def again(fleet, job, *flags):
    fleet.cli("retry", job, *flags)
    return fleet.wait(job)


def test_files_follow_the_attempts_from_machine_to_machine(fleet, tmp_path):
    job = fleet.submit("sh", "-c", STEP, on="gpu1", retries=1)
    fleet.wait(job)
    again(fleet, job, "--on", "gpu2", "--retries", "0")
    assert again(fleet, job, "--on", "gpu1", "--env", "LAST=1")["state"] == "succeeded"
    fleet.cli("fetch", job, "--into", tmp_path)
    assert contents(tmp_path) == {"ckpt/steps": "gpu1\ngpu1\ngpu2\ngpu1\n", "latest": "-> ckpt/steps"}
    assert "without" not in fleet.cli("logs", job).stderr
    fleet.cli("clean", job)
    assert not any(fleet.call_agent(name, "results", {"job": job})["items"] for name in ("gpu1", "gpu2"))


def test_new_code_wins_only_where_the_user_changed_it(fleet, tmp_path):
    code = tree(tmp_path / "code", {"code": "1", "both": "1", "state": "1"})
    script = 'test -n "$LAST" && exec cat code both state made; printf task | tee both state made; false'
    job = fleet.json("submit", "--upload", code, "--on", "gpu1", "--", "sh", "-c", script)["id"]
    fleet.wait(job)
    tree(code, {"code": "2", "both": "2"})
    again(fleet, job, "--upload", code, "--env", "LAST=1")
    assert fleet.cli("logs", job, "--tail", "1").stdout == "22tasktask"
    assert "starts without attempt 1's 'both'" in fleet.cli("wait", job).stderr
    fleet.cli("fetch", job, "--attempt", "1", "--into", tmp_path / "first")
    assert contents(tmp_path / "first") == {"both": "task"}


def test_files_that_a_later_attempt_deleted_do_not_come_back(fleet):
    job = fleet.submit("sh", "-c", "rm partial || ! touch partial", on="gpu1")
    fleet.wait(job)
    assert again(fleet, job, "--on", "gpu2")["state"] == "succeeded"
    until(lambda: list(fleet.state_dir("gpu2").glob(f"files/results/*/{job}-0.2.*/end")))
    assert "has no files" in fleet.cli("fetch", job, check=False).stderr


def test_a_machine_needs_the_jobs_key_and_cannot_delete(fleet):
    job = fleet.submit("touch", "made", on="gpu1")
    fleet.wait(job)

    async def ask(verb, request):
        client = await connect(Directory(fleet.dir).record().roster.machine_context("gpu2"), "test")
        try:
            subject = subjects.handover("gpu1", "gpu2", "0" * 32, verb)
            return json.loads((await client.request(subject, json.dumps(request).encode(), 10)).data)
        finally:
            await close(client)

    for verb, request in {
        "results": {"job": job},
        "results-read": {"instance": f"{job}-0", "attempt": 1, "path": "made"},
        "results-clean": {"instances": []},
        "logs": {"instance": f"{job}-0"},
    }.items():
        assert finish(ask(verb, request))["error"]["code"] == "forbidden"


@pytest.mark.slow
def test_an_attempt_says_so_if_the_last_machine_is_silent_and_nothing_is_lost(fleet, tmp_path):
    job = fleet.submit("sh", "-c", STEP, on="gpu2")
    fleet.wait(job)
    again(fleet, job, "--on", "gpu1")
    fleet.kill("agent", "gpu1")
    again(fleet, job, "--on", "gpu2")
    notice = "attempt 3 starts without any files of attempt 2 (gpu1 does not answer)"
    assert notice in fleet.cli("logs", job, "--tail", "1").stderr
    fleet.cli("fetch", job, "--into", tmp_path / "3")
    assert contents(tmp_path / "3")["ckpt/steps"] == "gpu2\ngpu2\n"

    fleet.up()
    until(lambda: fleet.call("machine", {"machine": "gpu1"})["state"] == "ready")
    assert again(fleet, job, "--env", "LAST=1")["state"] == "succeeded"
    assert notice in fleet.cli("wait", job).stderr
    fleet.cli("fetch", job, "--attempt", "2", "--into", tmp_path / "2")
    assert contents(tmp_path / "2")["ckpt/steps"] == "gpu2\ngpu1\n"


def test_older_files_do_not_pass_for_those_on_a_silent_machine(fleet, tmp_path):
    job = fleet.submit("sh", "-c", STEP, on="gpu1")
    fleet.wait(job)
    again(fleet, job, "--on", "gpu2")
    fleet.kill("agent", "gpu2")
    refused = fleet.cli("fetch", job, "--into", tmp_path, check=False)
    assert refused.returncode == 3 and f"gpufleet fetch {job}-0 --attempt 1" in refused.stderr
    assert contents(tmp_path) == {}
    assert "may have files on gpu2" in fleet.cli("job", job).stdout
