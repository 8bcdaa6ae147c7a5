"""The table of an instance's phases, and the typed causes that decisions read."""

import ast
import typing

import msgspec
import pytest

from gpufleet.coordinator.core.jobs.transitions import TRANSITIONS, IllegalTransition, TransitionCause, move
from gpufleet.schemas.records import BOOKED, Instance
from tests.support.checkout import CHECKOUT
from tests.support.rig import A100

TEXTS = {"reason", "note", "message", "unready", "start_problem", "disk_problem", "gpu_problem"}
SEARCHES = {"startswith", "endswith", "find", "index", "split", "partition", "removeprefix"}


def places(folder, is_wanted):
    return {
        f"{path.parent.name}/{path.name}"
        for path in (CHECKOUT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if is_wanted(node)
    }


def test_only_move_sets_a_phase():
    assert places("coordinator", lambda node: isinstance(node, ast.keyword) and node.arg == "phase") == {
        "jobs/transitions.py"
    }


def test_neither_core_searches_the_text_of_a_message():
    def is_text(node):
        if isinstance(node, ast.BoolOp):  # such as `each.reason or ""`
            return any(map(is_text, node.values))
        return getattr(node, "attr", getattr(node, "id", None)) in TEXTS

    def searches(node):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
            return is_text(node.comparators[0])
        return isinstance(node, ast.Attribute) and node.attr in SEARCHES and is_text(node.value)

    assert places("coordinator/core", searches) | places("edge_agent/core", searches) == set()
    assert places("coordinator/etcd", searches) == {"etcd/keyspace.py"}  # it reads older records


def test_a_transition_that_is_not_in_the_table_is_an_error():
    with pytest.raises(IllegalTransition, match="1-0 cannot go from pending to running"):
        move(Instance(job=1, index=0), "started", "running")
    with pytest.raises(IllegalTransition, match="as 'idle'"):
        move(Instance(job=1, index=0), "idle", "starting")


def test_every_cause_has_a_row_and_only_an_attempts_end_or_a_restore_releases_a_booking():
    causes = {cause for literal in typing.get_args(TransitionCause) for cause in typing.get_args(literal)}
    assert {cause for cause, _, _ in TRANSITIONS} == causes
    releasing = {cause for cause, old, new in TRANSITIONS if old in BOOKED and new not in BOOKED}
    assert releasing == {"ended", "service_goes_on", "superseded"}


@pytest.mark.parametrize("stored_by_an_older_release", [False, True])
def test_a_gang_blames_the_rank_that_was_stopped_first_whatever_the_clocks_say(
    rig, stored_by_an_older_release
):
    follower, _ = rig.add("a", [A100]), rig.add("b", [A100])
    follower.stops_at_once, follower.clock_s = False, -1.5
    job = rig.submit(nodes=2, gpus=1)
    rig.call("machine-drain", "admin", machine="b", deadline=1)
    rig.advance(1)
    assert rig.job(job)["counts"] == {"stopped": 1, "stopping": 1}
    for key in ("instance/1/0", "instance/1/1") if stored_by_an_older_release else ():
        record = msgspec.json.decode(rig.stored[key])
        del record["stop_cause"]
        rig.stored[key] = msgspec.json.encode(record)
    rig.elect()
    rig.exit(f"{job}-0", 143, "signalled")
    assert rig.job(job)["reason"] == "rank 1 (1-1) on b: the deadline for draining b passed"
