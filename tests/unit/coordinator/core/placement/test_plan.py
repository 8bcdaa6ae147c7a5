"""Across machines: strategies, the policies for shared GPUs, gangs and spans."""

from collections import Counter

import pytest
from msgspec.structs import replace

from gpufleet.coordinator.core.placement import rank
from gpufleet.coordinator.core.placement.model import Measure, Shape
from gpufleet.coordinator.core.placement.plan import candidates, plan, total_capacity
from gpufleet.schemas.messages.link import Booking
from gpufleet.schemas.messages.policy import PoolSettings
from tests.unit.coordinator.core.placement.machines import (
    A100,
    A100_40,
    GTX1070TI,
    GTX1080TI,
    T4,
    cards,
    counts,
    demand,
    machine,
    planned,
    rooms_of,
    share,
)


def with_gpus(*sets):
    return [machine(name, gpus) for name, gpus in zip("abcdef", sets, strict=False)]


@pytest.mark.parametrize(
    ("strategy", "count", "limits", "room", "existing", "added"),
    [
        ("auto", 6, {}, (9, 9, 9), (0, 0, 10), (3, 3, 0)),
        ("auto", 1, {}, (2, 5, 5), (0, 0, 0), (0, 1, 0)),
        ("auto", 5, {}, (1, 9, 9), (0, 0, 0), (1, 2, 2)),
        ("auto", 4, {"max_per_machine": 2}, (9, 9, 9), (1, 0, 2), None),
        ("auto", 4, {"max_machines": 2}, (3, 9, 9), (0, 0, 0), (0, 2, 2)),
        ("auto", 4, {"max_machines": 1}, (3, 9, 1), (0, 1, 0), (0, 4, 0)),
        ("pack", 4, {}, (8, 3, 2), (0, 0, 0), (0, 2, 2)),
        ("pack", 1, {}, (8, 3, 3), (0, 0, 0), (0, 1, 0)),
        ("pack", 14, {}, (8, 3, 2), (0, 0, 0), None),
        ("pack", 3, {"max_per_machine": 1}, (8, 3, 2), (0, 0, 0), (1, 1, 1)),
        ("pack", 5, {"max_machines": 1}, (8, 5, 1), (0, 0, 0), (0, 5, 0)),
        ("each", 2, {}, (2, 3, 4), (5, 0, 0), (2, 2, 2)),
        ("each", 2, {}, (0, 3, 4), (0, 0, 0), None),
        ("each", 2, {"max_machines": 2}, (2, 3, 4), (5, 0, 0), (0, 2, 2)),
        ("fill", 2, {}, (0, 1, 4), (3, 1, 0), (0, 1, 2)),
        ("fill", 2, {}, (0, 1, 4), (1, 1, 0), None),
        ("fill", 2, {"max_machines": 2}, (1, 3, 4), (1, 0, 0), (1, 0, 2)),
        ("fill", 2, {}, (1, 1, 1), (2, 2, 2), (0, 0, 0)),
    ],
)
def test_strategies(strategy, count, limits, room, existing, added):
    fleet = [machine(name, cpus=cpus) for name, cpus in zip("abc", room, strict=True)]
    found = counts(
        planned(fleet, zip("abc", existing, strict=True), strategy=strategy, count=count, **limits)
    )
    assert (None if found is None else tuple(found.get(name, 0) for name in "abc")) == added


def test_each_counts_the_machines_that_own_the_model_even_if_they_are_busy():
    fleet = with_gpus([A100], [T4], [], [A100])
    assert counts(planned(fleet, gpus="a100", strategy="each")) == {"a": 1, "d": 1}
    fleet[3].bookings.append(Booking(gpus=("0",)))
    assert planned(fleet, gpus="a100", strategy="each") is None


def test_two_jobs_of_two_gpus_share_a_machine_of_four():
    assert cards(planned(with_gpus([A100] * 4), gpus=2, count=2)) == [("a", 0, 1), ("a", 2, 3)]


def test_any_leaves_the_card_that_a_later_instance_needs():
    found = planned(with_gpus([A100, A100, T4, T4]), gpus=["any", "a100"], count=2)
    assert cards(found) == [("a", 0, 2), ("a", 1, 3)]


@pytest.mark.parametrize(
    ("policy", "winner"),
    [("pack", "b"), ("most-free-memory", "c"), ("least-utilized", "d"), ("fewest-jobs", "a")],
)
def test_the_policy_chooses_across_machines(policy, winner):
    loads = {"a": ([40], 90), "b": ([30, 30], 90), "c": ([1, 1], 90), "d": ([20, 20], 5)}
    fleet = [
        machine(
            name,
            [A100],
            settings=PoolSettings(policy=policy),
            bookings=[share(0, gib) for gib in shares],
            measured={"0": Measure(0, utilization)},
        )
        for name, (shares, utilization) in loads.items()
    ]
    assert counts(planned(fleet, vram=8)) == {winner: 1}


@pytest.mark.parametrize("policy", ["most-free-memory", "least-utilized", "fewest-jobs"])
def test_a_burst_does_not_pile_onto_one_gpu(policy):
    fleet = [machine(name, [A100] * 2, settings=PoolSettings(policy=policy)) for name in "ab"]
    assert sorted(cards(planned(fleet, vram=8, count=4))) == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]


def test_pack_fills_a_shared_gpu_before_it_opens_another():
    fleet = [machine("a", [T4]), machine("b", [A100] * 2, bookings=[share(1, 8)])]
    assert Counter(cards(planned(fleet, vram=8, count=4))) == {("b", 1): 3, ("a", 0): 1}


@pytest.mark.parametrize(
    ("fleet", "gpus", "expected"),
    [
        (with_gpus([A100] * 8, [A100] * 2, [A100] * 4), 2, [("b", 0, 1), ("c", 0, 1)]),
        (with_gpus([A100], [T4]), 1, None),
        (with_gpus([A100], [T4], [A100, T4, T4]), "t4|a100", [("a", 0), ("c", 0)]),
        (with_gpus([A100], [A100_40]), "a100", [("a", 0), ("b", 0)]),
        (with_gpus([A100, T4], [T4, A100]), ["a100", "t4"], [("a", 0, 1), ("b", 0, 1)]),
    ],
)
def test_a_gang_takes_the_best_fit_on_one_model(fleet, gpus, expected):
    assert cards(planned(fleet, gpus=gpus, nodes=2)) == expected


@pytest.mark.parametrize(
    ("fleet", "gpus", "expected"),
    [
        (with_gpus([A100] * 8, [A100] * 8), 10, {"a": 5, "b": 5}),
        (with_gpus([A100] * 2, [A100] * 8, [A100] * 3), 10, {"b": 7, "c": 3}),
        (with_gpus([A100] * 8, [A100] * 3), 3, {"b": 3}),
        (with_gpus([A100] * 2, [T4] * 2), 3, None),
        (with_gpus([A100] * 2, [T4] * 2), ["a100:1", "any:2"], {"a": 2, "b": 1}),
        (
            with_gpus([GTX1070TI] * 4, [GTX1080TI, GTX1070TI, GTX1070TI], [GTX1080TI] * 4),
            ["1080ti:1", "1070ti:5"],
            {"a": 3, "b": 3},
        ),
        # The machine that adds the most is in no best cover.
        (with_gpus([A100, A100, T4, T4], [A100] * 3, [T4] * 3), ["a100:3", "t4:3"], {"b": 3, "c": 3}),
    ],
)
def test_a_span_takes_few_machines_evenly(fleet, gpus, expected):
    found = planned(fleet, gpus=gpus, span=True)
    assert (found and {one.machine: len(one.gpu_indexes) for one in found}) == expected


def test_candidates_and_total_capacity_follow_the_shape():
    rooms, wish = rooms_of(with_gpus([A100] * 8, [A100] * 2, [A100], [T4] * 2)), demand(gpus=2)
    assert set(candidates(rooms, wish, Shape())) == set("abd")
    assert set(candidates(rooms, wish, Shape("span"))) == set("abcd")
    shapes = [Shape(), Shape(max_per_machine=2), Shape(max_machines=2), Shape("nodes", 2), Shape("span")]
    assert [total_capacity(rooms, wish, shape) for shape in shapes] == [6, 4, 5, 2, 3]


def test_an_excluded_model_is_passed_over():
    wish = replace(demand(gpus=1), excluded=("a100",))
    assert cards(plan(rooms_of(with_gpus([A100, T4])), wish, Shape())) == [("a", 1)]


def test_an_override_ends_with_its_block():
    rooms = rooms_of(with_gpus([], []))
    before = plan(rooms, demand(), Shape())
    with rooms.overridden({"a": None}):
        assert counts(plan(rooms, demand(), Shape())) == {"b": 1}
    assert counts(before) == {"a": 1}
    assert plan(rooms, demand(), Shape()) is before


def test_no_plan_outlives_a_change_that_was_made_during_an_override():
    rooms = rooms_of(with_gpus([], []))
    assert counts(plan(rooms, demand(), Shape())) == {"a": 1}
    with rooms.overridden({"b": None}):
        rooms.set("a", None)
    assert counts(plan(rooms, demand(), Shape())) == {"b": 1}


def test_only_machines_that_changed_are_judged_again(monkeypatch):
    rooms, judged, capacity = rooms_of(machine(f"m{i}") for i in range(50)), [], rank.capacity
    plan(rooms, demand(), Shape())
    monkeypatch.setattr(rank, "capacity", lambda room, wish: judged.append(room.name) or capacity(room, wish))
    rooms.set("m7", machine("m7", cpus=1).room())
    assert counts(plan(rooms, demand(), Shape())) == {"m7": 1}
    assert judged == ["m7"]
