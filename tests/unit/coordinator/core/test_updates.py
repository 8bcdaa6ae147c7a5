"""`update` changes what has not started, and `hold` keeps it from starting."""

import pytest

from gpufleet.schemas.inputs.config import Limits
from gpufleet.schemas.messages.link import BATCH
from gpufleet.schemas.units import GIB
from tests.support.rig import A100, EPOCH_TIME, Rig
from tests.unit.coordinator.core.test_restoring import restore

HOUR = 3600


def update(rig, job, by="alice", **changes):
    return rig.call("update", by, job=job, changes=changes)


def refusal(rig, job, by="alice", **changes):
    return rig.refusal("update", by, job=job, changes=changes)


def envs(agent):
    return {each.index: agent.specs[each.spec]["env"] for each in agent.assignments.values()}


def limits(agent):
    return [each.time_limit_s for each in agent.assignments.values()]


def test_a_waiting_job_starts_once_it_asks_for_what_is_free(rig):
    rig.add()
    rig.submit(gpus=2)
    job = rig.submit(gpus=4)
    view = update(rig, job, gpus=2, name="smaller", priority=-1)
    assert (view["state"], view["name"], view["priority"]) == ("running", "smaller", -1)
    assert (view["changed"]["at_once"], view["changed"]["later"]) == (["name", "priority"], ["gpus"])
    assert rig.call("job", job="smaller")["id"] == job


def test_what_runs_keeps_its_version_and_all_later_attempts_get_the_new_one(rig):
    agent = rig.add()
    job = rig.submit(array=4, max_parallel=2, env={"LR": "1"})
    changed = update(rig, job, env={"LR": "2"}, max_parallel=3, retries=1)["changed"]
    assert (changed["waiting"], changed["running"], changed["kept"]) == (2, 2, ["env"])
    rig.elect()
    rig.advance(1)
    assert envs(agent) == {0: {"LR": "1"}, 1: {"LR": "1"}, 2: {"LR": "2"}}
    rig.exit(f"{job}-0", 1)
    rig.exit(f"{job}-2")
    rig.advance(5)
    assert envs(agent) == {0: {"LR": "2"}, 1: {"LR": "1"}, 3: {"LR": "2"}}


def test_the_changes_of_a_retry_outlast_updates(rig):
    agent = rig.add()
    job = rig.submit(array=3, max_parallel=2, env={"LR": "1"})
    rig.exit(f"{job}-0", 1)
    rig.exit(f"{job}-1", 1)
    rig.call("retry", job=f"{job}-0", changes={"env": {"LR": "2"}})
    update(rig, job, env={"A": "1"})
    update(rig, job, env={"B": "1"}, retries=1)
    rig.exit(f"{job}-0", 1)
    rig.call("retry", job=f"{job}-1")
    rig.exit(f"{job}-2")
    rig.advance(5)
    assert envs(agent) == {0: {"LR": "2", "A": "1", "B": "1"}, 1: {"LR": "1", "A": "1", "B": "1"}}


def test_a_job_for_each_machine_is_counted_anew(rig):
    rig.add("a"), rig.add("b")
    job = rig.submit(strategy="each", after_ok=(first := rig.submit()))
    assert update(rig, job, on="a")["totals"]["instances"] == 1
    rig.exit(first)
    assert rig.where(job) == [("a", [])]


@pytest.mark.parametrize("has_failed", [False, True])
@pytest.mark.parametrize(
    ("changes", "machine"),
    [({"exclude": "a"}, "b"), ({"on": "b"}, "b"), ({"gpus": 2}, "b"), ({"cpus": 2}, "a")],
)
def test_an_instance_of_each_leaves_its_machine_if_it_no_longer_fits(rig, has_failed, changes, machine):
    rig.add("a", [A100]), rig.add("b")
    job = rig.submit(strategy="each", gpus=1, retries=1)
    index = rig.where(job).index(("a", [0]))
    if has_failed:
        rig.exit(f"{job}-{index}", 1)
    update(rig, job, **changes)
    if not has_failed:
        rig.exit(f"{job}-{index}", 1)
    rig.advance(5)
    assert rig.where(job)[index][0] == machine


def test_the_same_values_again_change_nothing(rig):
    rig.add()
    job, before = rig.submit(memory="1G", name="same"), dict(rig.stored)
    changed = update(rig, job, memory=GIB, name="same")["changed"]
    assert (changed["at_once"], changed["later"], rig.stored) == ([], [], before)


@pytest.mark.parametrize(
    ("by", "changes", "code", "words"),
    [
        ("alice", {"array": 9, "nodes": 2}, "invalid_request", "cannot change nodes, array"),
        ("alice", {}, "invalid_request", "empty"),
        ("alice", {"gpus": 64}, "never_fits", "64 GPUs"),
        ("alice", {"priority": 1}, "forbidden", "admin"),
        ("alice", {"max_parallel": 2}, "invalid_request", "only with array"),
        ("alice", {"name": "17"}, "invalid_request", "all digits"),
        ("alice", {"ready": "tcp"}, "invalid_request", "ready"),
        ("alice", {"secret": "ABSENT"}, "not_found", "ABSENT"),
        ("alice", {"tiem": "1h"}, "invalid_request", "'time'"),
        ("admin", {"secret": "TOKEN"}, "forbidden", "only alice"),
        ("bob", {"time": "1h"}, "forbidden", "belongs to alice"),
    ],
)
def test_an_update_is_checked_as_a_submission_is(rig, by, changes, code, words):
    rig.add()
    rig.call("secret-set", name="TOKEN", value="x")
    rig.submit(gpus=4)
    error = refusal(rig, rig.submit(gpus=1), by, **changes)
    assert (error.code, words in error.message) == (code, True), error.message


@pytest.mark.parametrize(("verb", "keys"), [("update", {"changes": {"time": "1h"}}), ("hold", {})])
def test_services_ended_jobs_and_single_elements_are_refused(rig, verb, keys):
    rig.add()
    rig.exit(ended := rig.submit())
    rig.call("service-create", name="chat", command=["serve"])
    for job, words in [
        ("chat", "is a service"),
        (ended, "has ended"),
        (rig.submit(array=2) + "-1", "whole job"),
    ]:
        assert words in rig.refusal(verb, job=job, **keys).message


def test_a_job_keeps_the_values_of_its_secrets(rig):
    agent = rig.add()
    rig.call("secret-set", name="TOKEN", value="old")
    job = rig.submit(array=2, max_parallel=1, secret="TOKEN")
    rig.call("secret-remove", name="TOKEN")
    update(rig, job, max_parallel=2)
    assert envs(agent) == {0: {"TOKEN": "old"}, 1: {"TOKEN": "old"}}


def test_a_new_name_does_not_reach_what_runs_even_under_a_new_leader(rig):
    agent = rig.add(abilities=(BATCH,))
    job = rig.submit(array=2, max_parallel=1, output="{name}.log")
    update(rig, job, name="later", max_parallel=2)
    rig.elect()
    rig.advance(1)
    assert [agent.specs[each.spec]["name"] for each in agent.assignments.values()] == ["train", "later"]


def test_dependencies_are_replaced_also_by_later_jobs_but_form_no_circle(rig):
    rig.add()
    first = rig.submit()
    job = rig.submit(after_ok=first)
    last, later = rig.submit(after_any=job), rig.submit(name="again")
    assert update(rig, job, after_ok="again")["request"]["after_ok"] == [later]
    assert "neither would run" in refusal(rig, job, after_any=last).message
    assert "itself" in refusal(rig, job, after_ok=job).message
    assert "runs" in refusal(rig, later, after_ok=first).message
    rig.exit(first, 1)
    assert "would be skipped" in refusal(rig, job, after_ok=first).message
    assert rig.states(job) == ["pending"]
    assert update(rig, job, after_ok=None)["state"] == "running"


def test_updates_count_towards_a_users_limits():
    rig = Rig(limits=Limits(dependencies_per_user=1, stored_per_user=5000))
    rig.add()
    first, second = rig.submit(), rig.submit()
    job = rig.submit(after_ok=first)
    assert "dependencies_per_user" in refusal(rig, job, after_any=second).message
    update(rig, job, after_ok=second, env={"A": "x" * 5000})
    assert "stored_per_user" in refusal(rig, job, memory="1G").message


def test_the_owner_lowers_a_running_limit_and_only_an_admin_raises_it(rig):
    agent = rig.add(abilities=(BATCH,))
    job, waiting = rig.submit(gpus=4, time="4h"), rig.submit(gpus=1)
    rig.advance(2)

    def starts_by():
        return rig.call("why", job=waiting)["starts_by"]

    assert starts_by() == EPOCH_TIME + 4 * HOUR + 10
    assert update(rig, job, time="1h")["changed"]["retimed"] == 1
    assert (limits(agent), starts_by()) == ([HOUR], EPOCH_TIME + HOUR + 10)
    assert {refusal(rig, job, time=longer).code for longer in ("2h", None)} == {"forbidden"}
    assert update(rig, job, "admin", time="8h")["instances"][0]["time_limit"] == 8 * HOUR
    assert (limits(agent), starts_by()) == ([8 * HOUR], EPOCH_TIME + 8 * HOUR + 10)
    assert update(rig, job, "admin", time=None)["instances"][0]["time_limit"] is starts_by() is None
    assert limits(agent)[0] > 10**9
    assert update(rig, job, time="1s")["changed"]["overdue"] == 1


def test_a_lower_limit_at_once_keeps_a_later_job_from_delaying_a_reservation(rig):
    rig.add(abilities=(BATCH,))
    job = rig.submit(gpus=2, time="4h")
    rig.submit(gpus=4)
    rig.submit(gpus=1)  # it tries to pass, so the reservation is made
    update(rig, job, time="1h")
    assert rig.states(rig.submit(gpus=1, time="2h"), rig.submit(gpus=1, time="30m")) == ["pending", "running"]


@pytest.mark.parametrize("more", [{"array": 2, "max_parallel": 1}, {"retries": 1}, {"requeue": 1}])
def test_the_owners_raise_is_for_later_attempts(rig, more):
    agent = rig.add(abilities=(BATCH,))
    job = rig.submit(time="1h", **more)
    changed = update(rig, job, time="2h")["changed"]
    assert (changed["later"], changed["kept"], changed["retimed"], limits(agent)) == (
        ["time"],
        ["time"],
        0,
        [None],
    )
    rig.exit(job, 143, "time_limit")
    rig.advance(2)
    assert [each["time_limit"] for each in rig.job(job)["instances"]][-1] == 2 * HOUR


def test_a_limit_is_not_changed_on_a_machine_that_would_ignore_it(rig):
    rig.add()
    assert "gpu1 cannot change" in refusal(rig, rig.submit(time="4h"), time="1h").message


def test_a_hold_stops_nothing_and_starts_nothing(rig):
    rig.add()
    job = rig.submit(array=3, max_parallel=1, retries=1)
    assert rig.call("hold", job=job)["counts"] == {"running": 1, "pending": 2}
    rig.exit(job, 1)
    rig.elect()
    rig.advance(5)
    assert (rig.job(job)["counts"], rig.job(job)["held_by"]) == ({"pending": 3}, "alice")
    assert rig.call("why", job=job)["summary"] == f"held by alice, until `gpufleet release {job}`"
    assert rig.call("release", job=job) == {"released": [job]}
    assert rig.call("release", job=job) == {"released": []}
    assert rig.job(job)["counts"] == {"running": 1, "pending": 2}


def test_a_held_job_loses_its_reservation(rig):
    rig.add()
    rig.submit(gpus=2)
    large, small = rig.submit(gpus=4), rig.submit(gpus=1)
    assert rig.states(small) == ["pending"]
    rig.call("hold", job=large)
    assert rig.states(small) == ["running"]


def test_the_owner_cannot_get_round_an_admins_hold(rig):
    rig.add()
    job = rig.submit()
    assert {rig.refusal(verb, "bob", job=job).code for verb in ("hold", "release")} == {"forbidden"}
    assert [rig.call("hold", by, job=job)["held_by"] for by in ("alice", "admin", "alice")] == [
        "alice",
        "admin",
        "admin",
    ]
    assert "held by admin" in rig.refusal("release", job=job).message
    rig.call("stop", job=job)
    rig.call("release", job=job)
    assert "held by admin, until an admin" in rig.call("retry", job=job)["reason"]
    rig.call("release", "admin", job=job)
    assert rig.states(job) == ["running"]


def test_the_end_of_a_restore_leaves_the_holds_of_users(rig):
    rig.add(cards=[A100])
    first, held, other = (rig.submit(gpus=1) for _ in range(3))
    rig.call("hold", job=held)
    restore(rig, dict(rig.stored))
    rig.exit(first)
    assert rig.refusal("release", job=held).code == rig.refusal("release", all=True).code == "forbidden"
    rig.call("release", "admin", all=True)
    assert (rig.states(held, other), rig.job(held)["held_by"]) == (["pending", "running"], "alice")
    assert rig.call("release", job=held) == {"released": [held]}
