"""Gangs, sweeps, retries, plans and the admin's commands, against one fleet of three machines."""

import asyncio
import json
import stat

import pytest

from gpufleet import connect_async
from gpufleet.bus.context import load_context
from gpufleet.client.jobs.watch import with_instances
from gpufleet.schemas.errors import FleetError
from tests.support.fleet import Fleet, machine
from tests.support.servers import admits
from tests.support.waiting import eventually, finish, until

MACHINES = [
    machine("a1", gpus=2, labels={"site": "hq"}),
    machine("a2", gpus=2, labels={"site": "hq"}),
    machine(
        "desk", gpus=1, model="NVIDIA GeForce RTX 4090", gpu_memory="24G", pool="desks", max_shared_cores=1
    ),
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), MACHINES, coordinators=1) as fleet:
        yield fleet


@pytest.fixture(autouse=True)
def _idle_afterwards(start):
    """`start` ends every job."""


def refusal(fleet, *args):
    done = fleet.cli("--json", *args, check=False)
    return done.returncode, json.loads(done.stdout)["error"]["code"]


def test_each_rank_of_a_sweep_of_gangs_has_its_own_numbers_logs_and_files(fleet, tmp_path):
    (upload := tmp_path / "upload").mkdir()
    (upload / "job.sh").write_text('echo "$1 $GPUFLEET_INDEX $NODE_RANK $GPUFLEET_INSTANCE" | tee made\n')
    flags = ["--name", "gangs", "--array", "5,20%1", "--nodes", "2", "--gpus", "a100:1", "--upload", upload]
    files = ["--output", tmp_path / "{index}-{rank}.out", "--error", tmp_path / "{rank}.err"]
    command = ["sh", "-c", "echo {index} >&2; sh job.sh {index}/{rank}"]
    job = fleet.cli("submit", *flags, *files, "--", *command, cwd=tmp_path).stdout.strip()
    fleet.cli("wait", f"{job}-20")
    lines = {(n, rank): f"{n}/{rank} {n} {rank} {job}-{n}r{rank}\n" for n in (5, 20) for rank in (0, 1)}
    assert {(n, rank): (tmp_path / f"{n}-{rank}.out").read_text() for n, rank in lines} == lines
    assert (tmp_path / "1.err").read_text() == "5\n20\n"
    assert fleet.cli("logs", f"{job}-5r1").stdout == lines[5, 1]
    shown = fleet.cli("logs", f"{job}-20").stdout
    assert [line in shown for line in lines.values()] == [False, False, True, True]
    fleet.cli("fetch", f"{job}-5", "--into", tmp_path / "got")
    assert [(tmp_path / f"got/{job}-5r{rank}/made").read_text() for rank in (0, 1)] == [
        lines[5, 0],
        lines[5, 1],
    ]
    assert "2/2 done" in fleet.cli("job", job).stdout
    assert f"{job}-20r1" in fleet.cli("--json", "usage", job).stdout
    assert refusal(fleet, "logs", f"{job}-6")[1] == "not_found"


def test_a_gangs_ranks_find_each_other_and_one_failure_ends_them_all(fleet, tmp_path):
    script = (
        'echo "$NODE_RANK $NNODES $MASTER_ADDR:$MASTER_PORT"; touch "rank$NODE_RANK"; '
        '[ "$NODE_RANK" = 0 ] && exec sleep 600; until [ -e rank0 ]; do sleep 0.02; done; exit 7'
    )
    flags = ["--name", "gang", "--nodes", "2", "--gpus", "a100:2"]
    done = fleet.cli("run", *flags, "sh", "-c", script, cwd=tmp_path, check=False)
    job = fleet.job("gang")["id"]
    first, second = sorted(map(str.split, done.stdout.splitlines()))
    assert (first[:3], second[:3]) == ([f"[{job}-0]", "0", "2"], [f"[{job}-1]", "1", "2"])
    assert first[3] == second[3] and first[3].rpartition(":")[2].isdigit()
    assert done.returncode == 7 and "2 machines, 4 GPUs" in done.stderr
    assert [each["state"] for each in fleet.json("instances", job)] == ["stopped", "failed"]


def test_a_grid_runs_each_combination(fleet):
    flags = ["--name", "grid", "--grid", "lr=0.10,1e-3", "--grid", "seed=1,2", "--max-parallel", "2"]
    done = fleet.cli("run", *flags, "--env", "SEED={seed}", "sh", "-c", "echo {index} {lr} $SEED {other}")
    assert sorted(line.partition(" ")[2] for line in done.stdout.splitlines()) == [
        "0 0.10 1 {other}",
        "1 0.10 2 {other}",
        "2 1e-3 1 {other}",
        "3 1e-3 2 {other}",
    ]
    assert "lr=1e-3 seed=2" in fleet.cli("instances", "grid").stdout
    assert "4/4 done" in fleet.cli("jobs", "--all").stdout


def test_an_array_of_several_pages_loses_no_output(fleet):
    done = fleet.cli("run", "--name", "many", "--array", "230", "--cpus", "0.25", "echo", "{index}")
    assert sorted(int(line.split()[1]) for line in done.stdout.splitlines()) == list(range(230))
    assert fleet.cli("logs", "many", "--instance", "229").stdout == "229\n"


def test_only_the_pages_that_have_begun_are_read(fleet):
    job = fleet.submit("sleep", 600, array=5000, max_parallel=1)
    fleet.task_pid(job)

    async def look():
        async with connect_async(fleet.context()) as connection:
            return await with_instances(connection, await connection.job(job))

    assert len(finish(look()).instances) == 400


def test_each_attempts_output_is_shown(fleet):
    script = 'echo "try $GPUFLEET_ATTEMPT"; [ -n "$FIXED" ]'
    done = fleet.cli("run", "--name", "flaky", "--retries", "2", "sh", "-c", script, check=False)
    assert (done.returncode, done.stdout) == (1, "try 1\ntry 2\ntry 3\n")
    assert done.stderr.count("trying again") == 2
    fleet.cli("retry", "flaky", "--env", "FIXED=1")
    assert fleet.json("wait", "flaky")["state"] == "succeeded"
    assert fleet.cli("logs", "flaky").stdout == "try 1\ntry 2\ntry 3\ntry 4\n"
    assert fleet.cli("logs", "flaky", "--previous").stdout == "try 3\n"
    assert fleet.cli("logs", "flaky", "--tail", "5").stdout == "try 4\n"


def test_a_time_limit_ends_with_124(fleet):
    done = fleet.cli("run", "--name", "slow", "--time", "300ms", "sleep", "600", check=False)
    assert done.returncode == 124 and "time limit" in done.stderr
    assert fleet.cli("wait", "slow", check=False).returncode == 124


def test_why_names_the_holder_and_a_waiting_job_can_step_back(fleet):
    holder = fleet.submit("sleep", 600, gpus="4090:1", time="1h")
    job = fleet.submit("true", gpus="4090:1")
    said = fleet.cli("why", job).stdout.splitlines()
    assert "4090" in said[0] and said[-1].split()[:3] == ["desk", holder, "admin"]
    assert fleet.json("priority", job, "-15")["priority"] == -15


def test_a_drained_machine_finishes_its_work_and_takes_no_more(fleet, start, tmp_path):
    job = fleet.submit("sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.02; done", on="a1")
    fleet.task_pid(job)
    try:
        drain = start("machine", "drain", "a1", "--wait")
        assert "waiting for 1 instance on a1" in drain.stderr.readline()
        assert "ready,draining" in fleet.cli("machines").stdout
        assert "skipped a1 (draining)" in fleet.cli("submit", "-l", "site=hq", "true").stderr
        (tmp_path / "go").touch()
        assert (drain.wait(), fleet.job(job)["state"]) == (0, "succeeded")
        fleet.cli("machine", "resume", "a1")
        job = fleet.submit("sleep", 600, on="a1")
        fleet.cli("machine", "drain", "a1", "--deadline", "0s", "--wait")
        assert fleet.wait(job)["state"] != "succeeded"
    finally:
        assert not fleet.json("machine", "resume", "a1")["draining"]


def test_pools_quotas_and_aliases_are_set_listed_and_cleared(fleet):
    settings = fleet.json("pool", "set", "desks", "max_jobs_per_gpu=2", "default_memory=1G")["settings"]
    assert (settings["max_jobs_per_gpu"], settings["default_memory"]) == (2, 2**30)
    row = fleet.cli("pool", "list").stdout.splitlines()[-1].split()
    assert row == ["desks", "1", "pack", "2", "1G", "warn", "at", "30m", "warn"]
    settings = fleet.json("pool", "set", "desks", "max_jobs_per_gpu=", "default_memory=")["settings"]
    assert (settings["max_jobs_per_gpu"], settings["default_memory"]) == (4, None)

    fleet.cli("quota", "set", "ana", "--gpus", "a100:1", "--gpus", "2")
    assert "a100:1,2" in fleet.cli("quota", "list").stdout
    assert fleet.json("quota", "set", "ana", "--clear")["gpus"] == []

    fleet.cli("alias", "set", "gamer", "4090")
    assert fleet.json("plan", "--gpus", "gamer")["placements"][0]["machine"] == "desk"
    fleet.cli("alias", "remove", "gamer")
    assert fleet.json("alias", "list") == []


@pytest.mark.parametrize(
    "flags",
    ["--span --gpus a100:3", "--count 3 --strategy auto --vram 6G", "--on desk --cpu-mode pin --cpus 0.3"],
)
def test_a_plan_is_the_same_live_and_offline(fleet, flags):
    live = fleet.json("plan", *flags.split())
    offline = ["plan", "--fleet", "fleet.yaml", *flags.split()]
    assert live["placements"] and live == fleet.json(*offline, env={"GPUFLEET_CONTEXT": "absent.json"})
    assert f"room for {live['capacity']}" in fleet.cli(*offline).stdout


def test_a_plan_that_cannot_fit_is_refused(fleet):
    assert refusal(fleet, "plan", "--fleet", "fleet.yaml", "--gpus", "l4") == (1, "never_fits")


def test_a_user_works_once_added_and_is_cut_off_once_removed(fleet, tmp_path):
    file = tmp_path / "bo.json"
    fleet.cli("user", "add", "bo b", "--output", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert fleet.json("submit", "--context", file, "true")["user"] == "bo b"
    assert refusal(fleet, "machine", "drain", "a1", "--context", file) == (1, "forbidden")
    assert refusal(fleet, "user", "add", "bo b", "--output", file) == (1, "already_exists")

    async def removed_while_connected():
        async with connect_async(load_context(file)) as connection:
            await asyncio.to_thread(fleet.cli, "user", "remove", "bo b")
            await eventually(lambda: not connection.client.is_connected)

    finish(removed_while_connected())
    assert not finish(admits(load_context(file)))
    fleet.cli("user", "add", "bo b", "--role", "admin", "--output", file)
    until(lambda: fleet.cli("machine", "resume", "a1", "--context", file, check=False).returncode == 0)
    fleet.cli("user", "remove", "bo b")


def test_a_refused_change_of_users_loses_nothing(fleet, tmp_path):
    assert refusal(fleet, "user", "remove", "admin") == (1, "forbidden")
    assert refusal(fleet, "user", "add", "cy", "--output", fleet.context_file) == (1, "already_exists")
    assert refusal(fleet, "user", "add", "cy", "--output", tmp_path / "no/folder") == (1, "invalid_request")
    assert refusal(fleet, "user", "remove", "cy") == (1, "not_found")
    assert fleet.json("status")["leader"]


def test_a_removed_machine_leaves_the_list(fleet):
    fleet.cli("machine", "drain", "a2", "--wait")
    assert fleet.json("machine", "remove", "a2")["state"] == "removed"
    with pytest.raises(FleetError, match="a2"):
        fleet.call("machine", {"machine": "a2"})
