"""A sweep goes on beside a bad machine, and beside a retried element that finds no room."""

import pytest
from msgspec.structs import replace

from gpufleet.coordinator.core.api import retirement
from gpufleet.coordinator.core.model.lookup import unpack
from gpufleet.coordinator.core.views.job_views import job_view
from gpufleet.schemas.messages.uploads import NAME_PREFIX
from tests.support.rig import A100
from tests.unit.coordinator.core.test_retries import FAILS_AT_ONCE, machines_of


def beside_a_bad_machine(rig, **request):
    bad, good = rig.add("gpu1", [A100]), rig.add("gpu2", [A100])
    bad.starts_as = FAILS_AT_ONCE
    job = rig.submit(gpus=1, **request)
    rig.advance(60)
    assert "it avoids gpu1" in rig.job(job)["reason"]
    return job, bad, good


@pytest.mark.parametrize("how", ["draining", "short of disk", "silent"])
def test_a_sweep_avoids_no_machine_for_one_that_takes_no_work(rig, how):
    job, bad, good = beside_a_bad_machine(rig, array=2, retries=5)
    bad.starts_as = None
    if how == "draining":
        rig.call("machine-drain", "admin", machine="gpu2")
    else:
        good.more = {"disk_problem": "full"}
    rig.exit(job)
    if how == "silent":
        good.more, good.connected = {}, False
        rig.core.report("gpu2", good.report(), rig.now)
        rig.elect()
    rig.advance(120)
    assert machines_of(rig, job)[0] == "gpu1"


def test_the_element_that_failed_is_the_trial_if_no_other_is_left(rig):
    job, bad, _ = beside_a_bad_machine(rig, array=2, retries=5)
    bad.starts_as = None
    rig.advance(600, step=4)
    assert rig.job(job)["counts"] == {"running": 2}


def test_a_retry_with_changes_still_avoids_the_bad_machine(rig):
    job, _, _ = beside_a_bad_machine(rig, array=30)
    rig.call("retry", job=job, changes={"env": {"A": "1"}})
    rig.advance(30)
    assert rig.job(job)["counts"] == {"running": 1, "pending": 29}


@pytest.mark.parametrize("changes", [{"on": ["gpu1"]}, {"memory": "200G"}])
def test_a_retry_that_can_only_run_on_the_avoided_machine_does(rig, changes):
    bad, _ = rig.add("gpu1"), rig.add("gpu2", [A100], memory=64)
    bad.starts_as = FAILS_AT_ONCE
    job = rig.submit(gpus=1, array=30)
    rig.advance(30)
    assert "it avoids gpu1" in rig.job(job)["reason"]
    bad.starts_as = None
    rig.call("retry", job=job, changes=changes)
    assert {each["version"] for each in rig.job(job)["instances"] if each["machine"] == "gpu1"} == {2}


@pytest.mark.parametrize("changes", [{"on": ["gpu2"]}, {"memory": "256G"}])
def test_a_retried_element_without_room_holds_up_no_other_version(rig, changes):
    rig.add("gpu1"), rig.add("gpu2")
    rig.call("machine-drain", "admin", machine="gpu2")
    other = rig.submit(memory="100G")
    job = rig.submit(gpus=1, memory="1G", array=12)
    rig.exit(f"{job}-0", 1)
    rig.call("retry", job=job, changes=changes)
    rig.exit(job)
    assert rig.job(job)["counts"] == {"succeeded": 4, "running": 4, "pending": 4}
    rig.exit(job), rig.exit(job), rig.exit(other)
    rig.call("machine-resume", "admin", machine="gpu2")
    assert rig.job(job)["counts"] == {"succeeded": 11, "running": 1}


def test_a_job_keeps_results_if_any_version_does_also_in_a_list_from_the_archive(rig):
    rig.add()
    assert rig.job(rig.submit(upload=NAME_PREFIX + "0" * 64))["keeps_results"]
    job = rig.submit(array=2, workdir="/w")
    rig.exit(f"{job}-0")
    rig.exit(job, 1)
    assert not rig.job(job)["keeps_results"]
    view = rig.call("retry", job=job, changes={"workdir": None, "upload": NAME_PREFIX + "0" * 64})
    assert view["keeps_results"] and view["request"]["workdir"] == "/w"
    rig.exit(job)
    fleet = rig.core.fleet
    listed = replace(retirement.bundle(fleet, fleet.state.jobs[int(job)]), other_templates=())
    assert job_view(fleet, unpack(listed)).keeps_results
