"""Each limit that the core keeps, at its edge and past it."""

import msgspec
import pytest

from gpufleet.coordinator.core.api.waiters import MAX_ANSWERS_AT_ONCE
from gpufleet.coordinator.core.model.effects import Answer, Call
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.config import Limits
from gpufleet.schemas.inputs.reader import read_json
from gpufleet.schemas.inputs.request import JobRequest
from gpufleet.schemas.messages.api import WaitForJob
from tests.support.rig import A100, Rig

TRAIN = {"command": ["train"]}


def limited(**limits):
    rig = Rig(limits=Limits(**limits))
    rig.add(cards=[A100])
    return rig


def refused_by(rig, setting, verb="submit", by="alice", **request):
    error = rig.refusal(verb, by, **request or TRAIN)
    return error.code == "over_quota" and error.message.endswith(f"limits.{setting}")


def test_a_user_at_their_number_of_jobs_waits_for_one_to_end():
    rig = limited(jobs_per_user=2)
    failed = rig.submit()
    rig.exit(failed, 1)
    first = rig.call("submit", **TRAIN, request_id="r")
    rig.submit(array=1000, gpus=1)
    rig.elect()
    rig.beat()
    assert refused_by(rig, "jobs_per_user")
    assert refused_by(rig, "jobs_per_user", "retry", job=failed)
    assert refused_by(rig, "jobs_per_user", "service-create", **TRAIN, name="chat")
    assert rig.call("submit", **TRAIN, request_id="r") == first
    assert rig.states(rig.submit("bob")) == ["running"]
    rig.exit(first["id"])
    assert rig.states(rig.submit()) == ["running"]


def test_the_fleet_has_a_number_of_jobs_too():
    rig = limited(jobs=2)
    first, _ = rig.submit("alice"), rig.submit("bob")
    assert refused_by(rig, "jobs", by="carol")
    rig.call("stop", job=first)
    assert rig.submit("carol")


def test_dependencies_count_until_they_are_met():
    rig = limited(dependencies_per_user=3)
    first, second = rig.submit(), rig.submit()
    rig.submit(after_ok=[first, second])
    assert refused_by(rig, "dependencies_per_user", **TRAIN, after_any=[first, second])
    rig.submit(after_any=second)
    assert refused_by(rig, "dependencies_per_user", **TRAIN, after_any=second)
    assert rig.submit() and rig.submit("bob", after_any=second)
    rig.exit(first)
    assert rig.submit(after_any=second)


def test_one_user_cannot_fill_etcd_with_large_requests():
    env = {"A": "x" * 5000}
    size = len(msgspec.json.encode(JobRequest(command=("train",), env=env)))
    rig = limited(stored_per_user=size + 1)
    first, _ = rig.submit(env=env), rig.submit(env=env)
    assert refused_by(rig, "stored_per_user")
    rig.elect()
    assert refused_by(rig, "stored_per_user")
    assert rig.submit("bob", env=env)
    for key in (f"job/{first}", f"template/{first}/1"):
        rig.core.fleet.state.delete(key)
    assert rig.core.fleet.state.bytes_by_user["alice"] == size


def test_only_unlike_waiting_jobs_count_as_kinds():
    rig = limited(kinds_per_user=2)
    rig.submit(gpus=1, memory="9G")  # it runs
    jobs = [rig.submit(gpus=1, memory=size) for size in ("1G", "2G", "1G", "2G")]
    assert refused_by(rig, "kinds_per_user", **TRAIN, gpus=1, memory="3G")
    assert refused_by(rig, "kinds_per_user", "priority", job=jobs[0], priority=-1)
    assert rig.submit("bob", gpus=1, memory="3G")
    for job in jobs[::2]:
        rig.call("stop", job=job)
    assert rig.submit(gpus=1, memory="3G")


def test_many_kinds_make_for_shorter_turns_and_all_that_fits_is_still_placed():
    rig = limited()
    for size in range(1, 82):
        rig.submit(gpus=1, memory=size)
    request = JobRequest(command=("train",), array=100, cpus=0.01)
    rig.core.call(Call("bob", "submit", request, "reply"), rig.now)
    assert 0 < len(rig.core.fleet.state.members(82).by_index) < 20
    rig.flush()
    assert rig.job("82")["counts"] == {"running": 100}


def test_a_users_oldest_answers_give_way_and_nobody_elses():
    rig = limited(answers_per_user=12_000)  # room for two answers

    def submit(request_id, by="alice"):
        return rig.submit(by, command=["x" * 4000], request_id=request_id)

    of_bob, first, second = submit("1", "bob"), submit("1"), submit("2")
    assert submit("1") == first
    rig.elect()
    third = submit("3")
    assert [submit("1", "bob"), submit("2"), submit("3")] == [of_bob, second, third]
    assert submit("1") != first


def test_waits_are_counted_for_each_user_and_for_the_fleet():
    rig = limited(waits=3, waits_per_user=2)
    job = rig.submit()

    def is_open(by):
        answer = rig.answers.get(rig.send("wait", by, job=job, timeout="1s"))
        assert answer is None or (answer.code, answer.details) == ("unavailable", {"retry_after": 1})
        return answer is None

    users = ["alice", "alice", "alice", "bob", "bob"]
    assert list(map(is_open, users)) == [True, True, False, True, False]
    rig.advance(1)
    assert list(map(is_open, users)) == [True, True, False, True, False]


def test_a_crowd_of_waiters_is_answered_over_several_batches():
    rig = limited()
    job, crowd = rig.submit(gpus=1, after_ok=rig.submit()), 2 * MAX_ANSWERS_AT_ONCE + 1
    for number in range(crowd):
        rig.core.call(Call("alice", "wait", WaitForJob(job=job), f"wait.{number}"), rig.now)
    rig.agents[0].end("1-0.1", 1, "exited")
    rig.core.report("gpu1", rig.agents[0].report(), rig.now)
    batches = [rig.core.take_batch(rig.now) for _ in range(3)]
    answers = [[e.document.state for e in batch.effects if isinstance(e, Answer)] for batch in batches]
    assert answers == [["skipped"] * MAX_ANSWERS_AT_ONCE] * 2 + [["skipped"]]
    assert [batch.more for batch in batches] == [True, True, False]


@pytest.mark.parametrize(
    ("limit", "code", "request_of"),
    [
        (1_000_000, "invalid_request", lambda n: {"array": n}),
        (1000, "too_large", lambda n: {"grid": {"a": list(range(n)), "b": list(range(1000))}}),
        (4096, "too_large", lambda n: {"grid": {"a": ["1", "x" * (n - len('{"a":""}'))]}}),
        (1000, "invalid_request", lambda n: {"after_any": ["1"] * n}),
        (10_000, "too_large", lambda n: {"on": ["gpu1"] * n}),
        (64, "invalid_request", lambda n: {"gpus": ["a100"] * n}),
    ],
)
def test_a_job_is_taken_up_to_each_limit(rig, limit, code, request_of):
    rig.add(cards=[A100] * 65, cpus=2)
    rig.submit()
    assert rig.submit(**request_of(limit))
    assert rig.refusal("submit", **TRAIN, **request_of(limit + 1)).code == code


@pytest.mark.parametrize("verb", ["retry", "service-update"])
@pytest.mark.parametrize("more", [{"env": {"B": "x" * 150_000}}, {"command": ["x" * 150_000]}])
def test_changes_cannot_add_up_to_a_request_that_is_too_large(rig, verb, more):
    rig.add()
    first = {"name": "big", "command": ["train"], "env": {"A": "x" * 150_000}}
    if verb == "retry":
        rig.exit(rig.submit(**first), 1)
    else:
        rig.call("service-create", **first)
    assert rig.refusal(verb, job="big", changes=more).code == "too_large"
    rig.call(verb, job="big", changes={"env": {"A": "y" * 250_000}})


def test_a_grid_that_its_ranges_made_large_can_be_retried_with_changes(rig):
    rig.add()
    job = rig.submit(grid={"a": f"{10**17}..{10**17 + 9999}"}, env={"A": "x" * 150_000}, max_parallel=1)
    rig.call("stop", job=job)
    assert rig.call("retry", job=job, changes={"memory": "1G"})["state"] == "running"


def test_ten_thousand_instances_are_planned_together_and_no_more():
    rig = Rig(checked=False)
    for number in range(11):
        rig.add(f"cpu{number}", cards=[], cpus=10)
    assert len(rig.call("plan", count=10_000, cpus=0.01)["placements"]) == 10_000
    assert rig.refusal("plan", count=10_001, cpus=0.01).code == "invalid_request"
    assert rig.refusal("submit", **TRAIN, count=910, cpus=0.01, strategy="each").code == "too_large"


def test_a_machine_takes_a_thousand_instances_and_the_next_waits():
    rig = Rig(checked=False)
    rig.add(cards=[], cpus=32)
    assert rig.job(rig.submit(count=1000, cpus=0.01))["counts"] == {"running": 1000}
    assert rig.call("why", job=rig.submit(cpus=0.01))["machines"] == {"too many instances": 1}


@pytest.mark.parametrize("depth", [3, 900, 100_000])
def test_nesting_beyond_the_schema_is_refused_at_any_depth(depth):
    assert read_json(JobRequest, b'{"grid": {"a": ["1"]}}').elements == 1
    with pytest.raises(FleetError) as caught:
        read_json(JobRequest, b'{"grid": {"a": %b"1"%b}}' % (b"[" * (depth - 1), b"]" * (depth - 1)))
    assert caught.value.code == "invalid_request"
