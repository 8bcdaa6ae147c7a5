"""A task's life in the core, from submission to its end."""

import pytest

from tests.support.rig import A100, T4, Rig

TRAIN = {"command": ["train"]}


def test_a_task_holds_its_gpus_until_it_exits(rig):
    rig.add()
    first, second, third = (rig.submit(gpus="a100:2") for _ in range(3))
    assert rig.states(first, second, third) == ["running", "running", "pending"]
    assert rig.where(first) + rig.where(second) == [("gpu1", [0, 1]), ("gpu1", [2, 3])]
    assert "2 a100 GPUs" in rig.job(third)["reason"]

    rig.exit(first)
    assert rig.states(first, third) == ["succeeded", "running"]
    assert rig.where(third) == [("gpu1", [0, 1])]
    assert [e.change for e in rig.events if e.id == first] == ["submitted", "placed", "running", "succeeded"]


@pytest.mark.parametrize(
    ("cause", "exit_code", "state", "job_exit_code"),
    [
        ("exited", 0, "succeeded", 0),
        ("exited", 7, "failed", 7),
        ("signalled", 137, "failed", 137),
        ("start_failed", 127, "failed", 127),
        ("interrupted", 0, "failed", 125),
        ("unknown", None, "failed", 125),
    ],
)
def test_the_job_ends_as_its_attempt_did(rig, cause, exit_code, state, job_exit_code):
    rig.add()
    rig.exit(job := rig.submit(), exit_code, cause)
    view = rig.job(job)
    assert (view["state"], view["exit_code"], view["counts"]) == (state, job_exit_code, {state: 1})
    assert view["instances"][0]["exit_code"] == exit_code


@pytest.mark.parametrize("asks", [["any:1", "a100:1"], ["a100:1", "any:1"], 2])
def test_unlike_cards_are_assigned_in_whichever_way_fits(rig, asks):
    rig.add(cards=[A100, T4])
    assert rig.where(rig.submit(gpus=asks)) == [("gpu1", [0, 1])]


def test_a_task_goes_where_it_leaves_least_room(rig):
    rig.add("big", [A100] * 8)
    rig.add("small", [A100] * 2)
    assert rig.where(rig.submit(gpus=2)) == [("small", [0, 1])]


def test_cpus_and_memory_are_booked(rig):
    rig.add(cpus=4, memory=16)
    jobs = [rig.submit(cpus=3), rig.submit(cpus=1.5), rig.submit(cpus=0.5, memory="10G")]
    jobs.append(rig.submit(cpus=0.5, memory="10G"))
    assert rig.states(*jobs) == ["running", "pending", "running", "pending"]


def test_no_queue_refuses_with_what_is_short(rig):
    rig.add(cpus=4)
    rig.submit(gpus=3, cpus=3)
    assert rig.refusal("submit", **TRAIN, gpus=2, no_queue=True).code == "gpu_not_free"
    assert rig.refusal("submit", **TRAIN, gpus=1, cpus=2, no_queue=True).code == "insufficient_resources"
    assert rig.states(rig.submit(gpus=1, no_queue=True)) == ["running"]


def test_what_can_never_fit_is_refused_with_what_exists(rig):
    assert "no machine has joined" in rig.refusal("submit", **TRAIN).message
    rig.add(cards=[("NVIDIA L40", 48)])
    error = rig.refusal("submit", **TRAIN, gpus="l4:1")
    assert error.code == "never_fits"
    assert "NVIDIA L40" in error.message


def test_a_stopped_task_keeps_its_gpus_until_it_is_gone(rig):
    rig.add(cards=[A100]).stops_at_once = False
    old, new = rig.submit(gpus=1), rig.submit(gpus=1)
    assert rig.call("stop", job=old)["counts"] == {"stopping": 1}
    rig.elect()
    rig.advance(3)
    assert rig.states(old, new) == ["running", "pending"]

    rig.exit(old, 143, "signalled")
    assert rig.states(old, new) == ["stopped", "running"]
    assert (rig.job(old)["exit_code"], rig.job(old)["reason"]) == (143, "stopped by alice")


@pytest.mark.parametrize("succeeded", [False, True])
def test_stop_ends_running_and_waiting_jobs_alike(rig, succeeded):
    rig.add(cards=[A100])
    running, waiting = rig.submit(gpus=1), rig.submit(gpus=1)
    for job in (waiting, running, running):
        rig.call("stop", job=job, succeeded=succeeded)
    state = "succeeded" if succeeded else "stopped"
    assert [rig.job(job)["counts"] for job in (running, waiting)] == [{state: 1}] * 2
    assert [rig.job(job)["exit_code"] for job in (running, waiting)] == ([0, 0] if succeeded else [143, 125])


def test_only_the_owner_or_an_admin_stops_a_job_or_sees_its_environment(rig):
    rig.add()
    job = rig.submit(env={"TOKEN": "secret"})
    assert rig.call("job", job=job)["request"]["env"] == {"TOKEN": "secret"}
    assert "secret" not in str([rig.call("job", "bob", job=job), rig.call("jobs", "bob"), rig.events])
    assert rig.refusal("stop", "bob", job=job).code == "forbidden"
    assert rig.refusal("jobs", "watcher").code == "forbidden"
    rig.call("stop", "admin", job=job)
    assert rig.states(job) == ["stopped"]


def test_a_repeated_request_gets_the_first_answer_for_a_day(rig):
    rig.add()
    first = rig.call("submit", **TRAIN, request_id="r")
    rig.exit(first["id"])
    rig.elect()
    assert rig.call("submit", **TRAIN, request_id="r") == first
    assert rig.refusal("stop", job="1", request_id="r").code == "already_exists"
    assert rig.submit("bob", request_id="r") == "2"
    rig.advance(86_401, step=3600)
    assert rig.submit(request_id="r") == "3"


def test_answers_are_kept_for_as_long_as_the_settings_say():
    rig = Rig(request_id_age=60)
    rig.add()
    rig.submit(request_id="r")
    rig.advance(59)
    assert rig.submit(request_id="r") == "1"
    rig.advance(2)
    assert rig.submit(request_id="r") == "2"


def test_a_name_means_the_live_job_and_else_the_latest_to_end(rig):
    rig.add()
    first, second = rig.submit(name="fit"), rig.submit(name="fit")
    assert rig.refusal("job", job="fit").code == "ambiguous"
    rig.exit(second)
    assert rig.call("job", job="fit")["id"] == first
    rig.advance(1)
    rig.exit(first)
    assert rig.call("job", job="fit")["id"] == first
    assert rig.refusal("job", job="99").code == "not_found"


@pytest.mark.parametrize(("program", "name"), [("/usr/bin/python3.11", "python3.11"), ("./42", "job-42")])
def test_a_job_is_named_after_its_program(rig, program, name):
    rig.add()
    assert rig.job(rig.submit(command=[program]))["name"] == name


def test_wait_answers_at_the_end_or_at_its_timeout(rig):
    rig.add()
    job = rig.submit()
    patient, hasty = rig.send("wait", job=job), rig.send("wait", job=job, timeout="2s")
    rig.advance(3)
    assert rig.answer(hasty)["state"] == "running"
    assert patient not in rig.answers
    rig.exit(job, 3)
    assert rig.answer(patient)["exit_code"] == 3


@pytest.mark.parametrize(("verb", "total"), [("jobs", 7), ("machines", 3), ("gpus", 12)])
def test_pages_give_each_item_once(rig, verb, total):
    for name in ("a", "a:1", "b.lab"):
        rig.add(name)
    for _ in range(7):
        rig.submit()
    items, cursor = [], None
    while cursor := (page := rig.call(verb, limit=2, cursor=cursor))["next"]:
        items += page["items"]
    assert items + page["items"] == rig.call(verb)["items"]
    assert len(items + page["items"]) == total
