"""What the leader makes of `signal`, `output`, `exclude` and `runner`."""

import pytest

from gpufleet.schemas.messages.link import BATCH, IMAGES

RUNNER = {"name": "slurm", "settings": '{"tasks": 2}'}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"signal": "USR1@5m"}, "so give time"),
        ({"signal": "USR1@5m", "time": "5m"}, "must be longer than that, not 5m"),
        ({"signal": "USR1", "time": "1h"}, "such as USR1@5m"),
        ({"signal": "USR1@300", "time": "1h"}, "300 needs a unit"),
        ({"signal": "KILL@5m", "time": "1h"}, "'KILL' is not one of the signals"),
        ({"signal": 10, "time": "1h"}, "such as USR1@5m, not 10"),
        ({"output": "o-%j-{attempt}.log"}, "nothing replaces %j"),
        ({"output": "o-%4a.log"}, "use {job}, {name}, {index}, {attempt}"),
        ({"error": "x-{jobid}.log"}, "error: nothing replaces {jobid}"),
        ({"output": "${job}.log"}, "nothing replaces ${job}"),
        ({"output": "{rank}.log"}, "nothing replaces {rank}"),
        ({"exclude": ["gpu1,gpu2"]}, "repeat the flag, as in --exclude gpu1 --exclude gpu2"),
        ({"on": ["gpu1,gpu2"]}, "repeat the flag, as in --on gpu1 --on gpu2"),
        ({"requeue": 2}, "give time or requeue_exit"),
        ({"requeue_exit": 99}, "needs requeue"),
        ({"requeue": 2, "requeue_exit": 0}, "requeue_exit: expected int >= 1"),
        ({"output": "logs/"}, "is a folder"),
        ({"error": "a\0b"}, "must be printable"),
        ({"output": "log", "terminal": True}, "terminal"),
        ({"output": "log", "image": "debian"}, "give an absolute path, workdir or upload"),
        ({"runner": RUNNER, "image": "debian"}, "cannot have an image"),
        ({"runner": RUNNER | {"name": "os"}}, "'os' is not one of slurm"),
        ({"runner": RUNNER | {"settings": "é" * 40_000}}, "at most 65536 bytes"),
        ({"exclude": ["gpu11"]}, "no machine is named 'gpu11'; did you mean 'gpu1'?"),
        ({"exclude": ["gpu1"]}, "it excludes gpu1, and no other machine"),
    ],
)
def test_refusals_name_their_cause(rig, keys, words):
    rig.add(abilities=(BATCH, IMAGES))
    assert words in rig.refusal("submit", command=["train"], **keys).message


@pytest.mark.parametrize("keys", [{"runner": RUNNER}, {"output": "log"}])
def test_a_service_takes_neither_a_runner_nor_a_file(rig, keys):
    rig.add(abilities=(BATCH,))
    refusal = rig.refusal("service-create", name="chat", command=["serve"], **keys)
    assert "does not apply to a service" in refusal.message


@pytest.mark.parametrize(
    "keys",
    [{"signal": "sigusr1@5m"}, {"requeue": 1}, {"output": "log"}, {"error": "log"}, {"runner": RUNNER}],
)
def test_a_job_runs_only_where_its_keys_are_understood(rig, keys):
    rig.add("a")
    assert "restart the keepers" in rig.refusal("submit", command=["train"], time="1h", **keys).message
    rig.add("b", abilities=(BATCH,))
    assert rig.where(rig.submit(time="1h", **keys)) == [("b", [])]


def test_an_excluded_machine_is_never_used_and_is_named(rig):
    rig.add("a"), rig.add("b")
    assert [each["machine"] for each in rig.call("plan", exclude="a")["placements"]] == ["b"]
    first, second = rig.submit(gpus=4, exclude="a"), rig.submit(gpus=4, exclude="a")
    assert (rig.where(first)[0][0], rig.states(second)) == ("b", ["pending"])
    why = rig.call("why", job=second)
    assert why["machines"] == {"excluded": 1, "GPUs busy": 1} and "it excludes a" in why["summary"]
    assert "the job excludes a" in rig.refusal("submit", command=["x"], nodes=2, exclude="a").message


def test_a_retry_keeps_an_excluded_machine_that_has_left(rig):
    gone, _ = rig.add("a"), rig.add("b")
    job = rig.submit(exclude="a")
    rig.exit(job, 1)
    gone.connected = False
    rig.call("machine-remove", "admin", machine="a")
    assert "no machine is named 'c'" in rig.refusal("retry", job=job, changes={"exclude": "c"}).message
    assert rig.call("retry", job=job)["request"]["exclude"] == ["a"]


def test_only_an_attempt_that_follows_one_that_ran_appends_to_its_files(rig):
    agent = rig.add(abilities=(BATCH,))
    job = rig.submit(output="log", retries=1)
    appends = []
    for cause in ("refused", "exited", "exited"):
        appends += [each.appends for each in agent.assignments.values()]
        rig.exit(job, 1, cause)
        rig.advance(3)
    assert appends == [False, False, True]


@pytest.mark.parametrize(
    ("changes", "runner"),
    [
        ({"memory": "1G"}, RUNNER),
        ({"command": ["other"]}, None),
        ({"command": ["other"], "runner": RUNNER | {"settings": "{}"}}, RUNNER | {"settings": "{}"}),
    ],
)
def test_a_retry_with_another_command_drops_the_runner_unless_it_sends_one(rig, changes, runner):
    agent = rig.add(abilities=(BATCH,))
    job = rig.submit(runner=RUNNER)
    rig.exit(job, 1)
    assert "runner" not in rig.call("retry", job=job, changes=changes)["request"]  # listings stay small
    (assignment,) = agent.assignments.values()
    assert agent.specs[assignment.spec].get("runner") == runner


def test_a_files_name_may_hold_the_jobs_own_placeholders_and_a_percent_sign(rig):
    rig.add(abilities=(BATCH,))
    job = rig.submit(grid={"lr": [1]}, nodes=1, output="10%sample/{lr}-{rank}-{port}-{{job}}")
    assert rig.states(job) == ["running"]
