"""Errors inside the core: none may leave a half-made change behind, or lose work."""

import pytest

from gpufleet.coordinator.core.api import core, retirement, settle
from gpufleet.coordinator.core.api.verbs import tasks
from gpufleet.coordinator.core.jobs import lifecycle
from gpufleet.coordinator.core.machines import desired, silence
from gpufleet.coordinator.core.model.fuse import CoreBroken
from gpufleet.coordinator.core.model.lookup import NotInStore
from gpufleet.coordinator.core.scheduling import admission, scheduler
from gpufleet.schemas.errors import FleetError


def raising(error):
    def fail(*_):
        raise error

    return fail


def assert_gives_nothing_more(rig, error):
    for use in (rig.flush, rig.beat, lambda: rig.core.tick(rig.now), lambda: rig.call("jobs")):
        with pytest.raises(CoreBroken) as caught:
            use()
        assert caught.value.__cause__ is error


@pytest.mark.parametrize("error", [KeyError(), FleetError("invalid_request", "too late"), NotInStore("1")])
def test_any_error_after_a_write_breaks_the_core_and_nothing_is_stored(rig, monkeypatch, error):
    rig.add()
    before = dict(rig.stored)
    with monkeypatch.context() as patch, pytest.raises(CoreBroken):
        patch.setattr(tasks, "settled_view", raising(error))
        rig.submit()
    assert_gives_nothing_more(rig, error)
    assert rig.stored == before
    rig.elect()
    assert rig.submit() == "1"


def test_a_bug_before_the_first_write_costs_only_its_call(rig, monkeypatch):
    rig.add()
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(admission, "check_possible", raising(KeyError()))
        rig.submit()
    assert rig.states(rig.submit()) == ["running"]


@pytest.mark.parametrize(
    ("module", "step"),
    [
        (desired, "check_delivery"),
        (lifecycle, "advance"),
        (settle, "derive_machines"),
        (settle, "step_services"),
        (scheduler, "book"),
        (desired, "_assign"),
    ],
)
def test_the_next_core_does_the_work_that_an_error_interrupted(rig, monkeypatch, module, step):
    agent = rig.add()
    first, second = rig.submit(gpus=4), rig.submit(gpus=4)
    before, error = dict(rig.stored), KeyError()
    with monkeypatch.context() as patch, pytest.raises(CoreBroken):
        patch.setattr(module, step, raising(error))
        rig.exit(first)
    assert_gives_nothing_more(rig, error)
    assert rig.stored == before
    rig.elect()
    rig.beat()
    assert rig.states(first, second) == ["succeeded", "running"]
    assert list(agent.assignments) == [f"{second}-0.1"]


def test_an_error_in_a_handlers_own_settling_breaks_the_core_even_without_a_write(rig, monkeypatch):
    def touch_and_settle(fleet, *_):
        fleet.touch_with_jobs("gpu1")
        settle.settle(fleet)

    rig.add()
    monkeypatch.setitem(core._QUERIES, "machines", touch_and_settle)
    with monkeypatch.context() as patch, pytest.raises(CoreBroken):
        patch.setattr(settle, "derive_machines", raising(error := KeyError()))
        rig.call("machines")
    assert_gives_nothing_more(rig, error)


def test_no_batch_follows_a_tick_that_failed(rig, monkeypatch):
    rig.add()
    with monkeypatch.context() as patch, pytest.raises(CoreBroken):
        patch.setattr(silence, "end_rests", raising(error := KeyError()))
        rig.jump_to(10)
    assert_gives_nothing_more(rig, error)


def test_no_batch_follows_a_job_that_was_half_deleted(rig, monkeypatch):
    rig.add()
    rig.exit(rig.submit())
    fleet = rig.core.fleet
    with monkeypatch.context() as patch, pytest.raises(CoreBroken):
        patch.setattr(fleet.state, "_weigh", raising(error := KeyError()))
        retirement.forget(fleet, fleet.state.jobs[1])
    assert_gives_nothing_more(rig, error)
