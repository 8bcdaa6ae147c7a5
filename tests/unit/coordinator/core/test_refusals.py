"""Requests under an id that was used, what a refusal leaves behind, and machines that are short of disk."""

import msgspec
import pytest

from tests.support.rig import A100

FIRST = {"command": ["train"], "env": {"LR": "1", "TERM": "a"}, "inherited": ["TERM"], "umask": 18}
FIRST |= {"grid": {"a": "1,2", "b": "3"}, "request_id": "one"}


def test_a_repeat_from_another_shell_gets_the_first_answer(rig):
    rig.add()
    first = rig.call("submit", **FIRST)
    rig.advance(61, step=4)
    rig.elect()
    shell = {
        "env": {"SSH_TTY": "b", "LR": "1"},
        "inherited": ["SSH_TTY"],
        "umask": 63,
        "ulimits": {"nofile": 9},
    }
    assert rig.call("submit", **FIRST | shell) == first


@pytest.mark.parametrize(
    "change",
    [
        {"command": ["other"]},
        {"env": {"LR": "2", "TERM": "a"}},
        {"gpus": 1},
        {"workdir": "/elsewhere"},
        {"grid": {"b": "3", "a": "1,2"}},
        {"script": {"argument": 0, "sha256": "0" * 64}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_job_under_the_same_id_is_refused(rig, change):
    rig.add()
    rig.call("submit", **FIRST)
    error = rig.refusal("submit", **FIRST | change)
    assert error.code == "already_exists" and "another request (submit of job 1)" in error.message


@pytest.mark.parametrize(
    ("verb", "first", "second"),
    [
        ("stop", {"job": 1}, {"job": 2}),
        ("retry", {"job": 1, "changes": {"env": {"A": "1"}}}, {"job": 1, "changes": {"env": {"A": "2"}}}),
        ("machine-drain", {"machine": "gpu1"}, {"machine": "gpu1", "deadline": "1h"}),
    ],
)
def test_the_same_holds_for_other_verbs(rig, verb, first, second):
    rig.add()
    rig.exit(rig.submit(), 1)
    rig.submit()
    answer = rig.call(verb, "admin", request_id="one", **first)
    assert rig.refusal(verb, "admin", request_id="one", **second).code == "already_exists"
    assert rig.call(verb, "admin", request_id="one", **first) == answer


def test_a_receipt_without_a_fingerprint_still_answers(rig):
    rig.add()
    first = rig.call("submit", **FIRST)
    receipt = msgspec.json.decode(rig.stored[key := "receipt/alice\tone"])
    del receipt["fingerprint"]
    rig.stored[key] = msgspec.json.encode(receipt)
    rig.elect()
    assert rig.call("submit", **FIRST) == first


@pytest.mark.parametrize(
    ("verb", "keys"), [("submit", {"no_queue": True}), ("service-create", {"name": "a"})]
)
def test_a_refused_job_gives_no_other_job_a_turn(rig, verb, keys):
    rig.add(cards=[A100] * 2)
    first = rig.submit("alice", gpus=1)
    rig.advance(10)
    rig.submit("alice", gpus=2)
    assert rig.core.fleet.queue.reservations == {}
    assert rig.refusal(verb, "alice", command=["x"], gpus=1, **keys).code == "gpu_not_free"
    lighter = rig.submit("bob", gpus=2)
    rig.exit(first)
    assert rig.states(lighter) == ["running"]


def test_a_machine_short_of_disk_keeps_its_work_and_takes_no_more(rig):
    agent = rig.add()
    before = rig.submit()
    agent.more["disk_problem"] = "only 1G of disk is free"
    rig.beat()
    reply = rig.call("submit", command=["train"])
    job = reply["id"]
    assert reply["skipped"] == [{"machine": "gpu1", "reason": "short of disk"}]
    rig.elect()
    rig.advance(4)
    assert rig.states(before, job) == ["running", "pending"]
    assert rig.job(job)["reason"] == "waiting for 1 CPU; gpu1 is short of disk"
    assert "gpu1 is short of disk (only 1G of disk is free)" in rig.call("why", job=job)["summary"]
    assert rig.call("machine", machine="gpu1")["problems"] == ["takes no new work: only 1G of disk is free"]
    assert "short of disk" in rig.refusal("submit", command=["x"], no_queue=True).message
    agent.more.clear()
    rig.beat()
    assert rig.states(job) == ["running"]
