"""A retry's changes reach only what it retries, and each attempt keeps the request that it ran with."""

import pytest

from gpufleet.coordinator.core.api import retirement
from gpufleet.coordinator.core.model.effects import Call
from gpufleet.schemas.inputs.reader import read
from gpufleet.schemas.messages.api import VERBS
from gpufleet.schemas.units import GIB
from tests.support.rig import A100

SCRIPT = {"argument": 0, "sha256": "0" * 64}


def running(agent):
    """What the agent was told of its only attempt."""
    (assignment,) = agent.assignments.values()
    return assignment, agent.specs[assignment.spec]


def values_of_lr(view):
    """For each instance, that of each attempt, as its owner can read it."""
    requests = view["other_requests"] | {str(view["version"]): view["request"]}
    return [
        [requests[str(attempt["version"])]["env"]["LR"] for attempt in [*each["earlier"], each]]
        for each in view["instances"]
    ]


def test_waiting_and_finished_elements_keep_what_they_were_submitted_with(rig):
    agent = rig.add(cards=[A100])
    job = rig.submit(gpus=1, array=5, env={"LR": "1"})
    rig.exit(job)
    rig.exit(job, 1)
    rig.call("retry", job=job, changes={"env": {"LR": "2"}, "memory": "2G", "command": ["fixed"]})
    rig.elect()
    ran = {}
    while rig.states(job) == ["running"]:
        view = rig.call("job", job=job)  # its values are shown only until it has ended
        assignment, spec = running(agent)
        ran[assignment.index] = spec["env"]["LR"], spec["command"], assignment.booking.memory
        rig.exit(job)
        rig.advance(3)
    as_submitted = "1", ["train"], 0
    assert ran == {1: ("2", ["fixed"], 2 * GIB), 2: as_submitted, 3: as_submitted, 4: as_submitted}
    assert view["request"]["env"] == {"LR": "1"}
    assert values_of_lr(view) == [["1"], ["1", "2"], ["1"], ["1"], ["1"]]
    assert rig.call("job", "bob", job=job)["other_requests"] == {}


def test_a_later_retry_starts_from_each_elements_own_request(rig):
    agent = rig.add()
    job = rig.submit(array=3, env={"LR": "1"})
    rig.exit(f"{job}-0", 1)
    rig.call("retry", job=job, changes={"env": {"LR": "2"}, "retries": 1})
    rig.exit(f"{job}-2")
    rig.exit(job, 1)
    rig.advance(1)
    assert running(agent)[0].index == 0  # only it has a retry of its own
    rig.exit(job, 1)
    rig.call("retry", job=job, changes={"env": {"B": "3"}})
    envs = {each.index: agent.specs[each.spec]["env"] for each in agent.assignments.values()}
    assert envs == {0: {"LR": "2", "B": "3"}, 1: {"LR": "1", "B": "3"}}


def test_the_retry_of_a_stopped_sweep_includes_what_was_never_placed_also_from_the_archive(rig):
    rig.add(cards=[A100])
    job = rig.submit(gpus=1, array=3, env={"LR": "1"})
    rig.exit(job)
    rig.call("stop", job=job)
    rig.call("retry", job=job, changes={"env": {"LR": "2"}})
    rig.call("stop", job=job)
    fleet = rig.core.fleet
    archived = retirement.bundle(fleet, fleet.state.jobs[int(job)])
    retirement.forget(fleet, archived.job)
    request = read(VERBS["retry"].request, {"job": job, "changes": {"env": {"LR": "3"}}})
    assert rig.core.call(Call("alice", "retry", request, "reply", recalled={job: archived}), rig.now) is None
    assert values_of_lr(rig.call("job", job=job)) == [["1"], ["1", "2", "3"], ["3"]]


@pytest.mark.parametrize("verb", ["retry", "service-update", "service-add"])
def test_a_variable_that_a_change_sets_is_no_longer_inherited(rig, verb):
    agent, shell = rig.add(), {"env": {"A": "1", "B": "1"}, "inherited": ["A", "B"]}
    if verb == "retry":
        rig.exit(job := rig.submit(**shell), 1)
    else:
        job = rig.call("service-create", name="chat", command=["serve"], **shell)["id"]
    change = {"env": {"A": "{port}"}}
    rig.call(verb, job=job, **(change if verb == "service-add" else {"changes": change}))
    spec = list(agent.specs.values())[-1]
    assert (spec["env"], spec["inherited"]) == ({"A": "{port}", "B": "1"}, ["B"])


def test_a_new_command_drops_the_script_of_the_old_one(rig):
    agent = rig.add()
    rig.exit(job := rig.submit(script=SCRIPT), 1)
    rig.call("retry", job=job, changes={"memory": "1G"})
    assert running(agent)[1]["script"] == SCRIPT
    rig.exit(job, 1)
    rig.call("retry", job=job, changes={"command": ["other"]})
    assert "script" not in running(agent)[1]
