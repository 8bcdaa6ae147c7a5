"""A task is what its user submitted: from the real command line to the real process."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.fleet import GPUFLEET
from tests.support.waiting import until
from tests.unit.client.test_upload_packing import tree
from tests.unit.client.test_upload_selection import repository

SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def logs(fleet, job):
    fleet.wait(job)
    return fleet.cli("logs", job).stdout


def test_a_plain_job_keeps_its_braces(fleet):
    assert fleet.cli("run", "--", sys.executable, "-c", "index=7; print(f'{index}')").stdout == "7\n"


def test_a_grid_replaces_only_what_is_ours(fleet):
    grid = ["--grid", "layers=[64,64],[128,128]", "--grid", "rank=8..9"]
    code = 'rank=shell; echo "{layers} {rank} ${rank} {{rank}} $MINE"'
    output = fleet.cli("run", *grid, "--", "sh", "-c", code, env={"MINE": "{index}"}).stdout
    assert sorted(line.split(maxsplit=1)[1] for line in output.splitlines()) == [
        f"{layers} {rank} shell {{rank}} {{index}}" for layers in ("[128,128]", "[64,64]") for rank in (8, 9)
    ]


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("submit --env A=1 B=2 -- printenv", "--env A=1 --env B=2"),
        ("service create --env a=1 b=2 -- printenv", "--env a=1 --env b=2"),
        ("submit --on gpu1 gpu2 --gpus 1 -- printenv", "'gpu2' stands before `--`"),
        ("submit -- A=1 printenv", "--env A=1"),
    ],
)
def test_a_stray_word_is_refused_with_the_fix(fleet, line, fix):
    done = fleet.cli(*line.split(), check=False)
    assert done.returncode == 2 and fix in done.stderr


def test_a_script_on_standard_input_is_refused_and_a_loop_keeps_its_input(fleet):
    code = """
        echo 'echo piped' | $0 submit -- bash 2>&1
        echo 'echo piped' | $0 run -- bash -c "$(cat)"
        printf 'a\\nb\\n' | while read word; do $0 run -- echo $word; done
    """
    done = subprocess.run(
        ["bash", "-c", code, GPUFLEET], env=os.environ | fleet.env, capture_output=True, text=True
    )
    refusal, *lines = done.stdout.splitlines()
    assert '-- bash -c "$(cat)"' in refusal and lines == ["piped", "a", "b"]


def test_each_job_runs_the_text_that_it_was_submitted_with_and_a_retry_keeps_it(fleet, tmp_path):
    gate, jobs = fleet.submit("sleep", "600"), []
    for text in ("echo one; exit 1", "echo two"):
        tree(tmp_path, {"job.sh": text})
        jobs.append(
            int(fleet.cli("submit", "--after-any", gate, "--", "bash", "job.sh", cwd=tmp_path).stdout)
        )
    fleet.call("stop", {"job": gate})
    assert [logs(fleet, job) for job in jobs] == ["one\n", "two\n"]
    assert f"`gpufleet retry {jobs[0]} -- bash job.sh`" in fleet.cli("retry", jobs[0]).stderr
    assert fleet.wait(jobs[0])["state"] == "failed"
    fleet.cli("retry", jobs[0], "--", "bash", "job.sh")
    assert logs(fleet, jobs[0]).split() == ["one", "one", "two"]


def test_an_upload_has_tracked_files_and_no_secrets_and_a_dataset_goes_whole(fleet, tmp_path):
    code = tree(
        repository(tmp_path / "code", {"a.json": "", ".gitignore": "*.json"}), {".env": "", "b.json": ""}
    )
    data = tree(tmp_path / "data", {".gitignore": "*", "x.env": ""})
    listing = 'export LC_ALL=C; ls -A; ls -A "$GPUFLEET_DATASET"'
    done = fleet.cli("run", "--upload", code, "--dataset", data, "--", "sh", "-c", listing)
    assert done.stdout.split() == [".gitignore", "a.json", ".gitignore", "x.env"]
    assert "not sent: .env (may hold secrets); b.json (ignored). " in done.stderr


def test_the_callers_umask_and_soft_limits_are_sent(fleet):
    code = "umask 027; ulimit -Sn 300; ulimit -Ss 4096; ulimit -Sl 32; $0 submit -- true"
    job = subprocess.check_output(["bash", "-c", code, GPUFLEET], env=os.environ | fleet.env)
    request = fleet.job(int(job))["request"]
    assert (request["umask"], request["ulimits"]) == (
        0o027,
        {"nofile": 300, "stack": 2**22, "memlock": 2**15},
    )


def test_what_python_printed_outlasts_a_stop(fleet, tmp_path):
    code = "import time; print('epoch 1'); open('printed', 'w'); time.sleep(600)"
    job = fleet.submit(sys.executable, "-c", code, workdir=str(tmp_path))
    until((tmp_path / "printed").exists)
    fleet.call("stop", {"job": job})  # the same SIGTERM as at a time limit
    assert logs(fleet, job) == "epoch 1\n"


def test_a_job_that_a_job_submits_is_the_same_users_and_has_nothing_of_its_booking(fleet, tmp_path):
    tree(tmp_path, {"child.sh": 'exec "$@"'})
    flags = [
        "--context",
        fleet.user_file("ana"),
        "--cpus",
        4,
        "--gpus",
        2,
        "--port",
        "auto",
        "--upload",
        tmp_path,
    ]
    code = 'echo $GPUFLEET_CPUS $OMP_NUM_THREADS $PET_NPROC_PER_NODE; MINE=1 "$@"; echo $PWD $TMPDIR'
    child = [GPUFLEET, "submit", "--", "sh", "child.sh", *SHOW]
    shell = {
        "OMP_NUM_THREADS": None,
        "PORT": None,
        "TMPDIR": tmp_path / "missing",
        "TMP": tmp_path / "missing",
    }
    told, job, folders = fleet.cli(
        "run", *flags, "--", "sh", "-c", code, "sh", *child, env=shell
    ).stdout.splitlines()
    env, view = json.loads(logs(fleet, job)), fleet.job(job)
    assert (told, view["user"], env["MINE"], env["GPUFLEET_CPUS"]) == ("4 4 2", "ana", "1", "1")
    assert not env.keys() & {"PORT", "OMP_NUM_THREADS", "PET_NPROC_PER_NODE"}
    assert not [folder for folder in folders.split() if folder in json.dumps(view["request"])]


def test_a_task_does_not_act_through_the_context_of_another_user(fleet):
    done = fleet.cli(
        "submit", "--", "true", env={"GPUFLEET_USER": "gone", "GPUFLEET_CONTEXT": None}, check=False
    )
    assert done.returncode == 1 and "this task is gone's" in done.stderr
