"""What the core makes of machines' reports, and of their silence."""

import msgspec

from gpufleet.schemas.messages.link import AttemptStatus
from gpufleet.schemas.messages.views import Capacity
from tests.support.rig import A100, Agent


def machine_states(rig):
    return [machine["state"] for machine in rig.call("machines")["items"]]


def test_a_silent_machine_keeps_its_bookings_and_gets_no_work(rig):
    agent = rig.add(cards=[A100] * 2)
    job = rig.submit(gpus=1)
    agent.connected = False
    rig.advance(6)
    waiting = rig.submit(gpus=1)
    assert machine_states(rig) == ["silent"]
    assert rig.job(job)["counts"] == {"unknown": 1}
    assert rig.states(waiting) == ["pending"]

    rig.advance(6 * 3600, step=600)
    agent.connected = True
    rig.advance(1)
    assert rig.where(job) + rig.where(waiting) == [("gpu1", [0]), ("gpu1", [1])]
    assert rig.job(job)["instances"][0]["attempt"] == 1


def test_a_new_leader_places_nothing_on_a_machine_until_it_reports(rig):
    rig.add()
    rig.elect()
    job = rig.submit(gpus=1)
    assert rig.states(job) == ["pending"]
    assert rig.refusal("submit", command=["x"], no_queue=True).code == "unavailable"
    rig.beat()
    assert rig.states(job) == ["running"]


def test_a_lost_set_is_sent_again_and_its_spec_on_request(rig):
    agent = rig.add()
    agent.connected = False
    job = rig.submit(command=["train", "--fast"])
    agent.connected = True
    rig.advance(1)
    assert rig.job(job)["counts"] == {"running": 1}
    assert not agent.specs

    agent.more = {"missing_specs": (agent.assignments["1-0.1"].spec,)}
    rig.beat()
    assert [spec["command"] for spec in agent.specs.values()] == [["train", "--fast"]]


def test_an_idle_fleet_sends_no_sets_and_writes_nothing(rig):
    agent = rig.add()
    rig.submit()
    rig.advance(2)
    before = agent.stamp, rig.core.fleet.writes
    rig.advance(30)
    assert (agent.stamp, rig.core.fleet.writes) == before


def test_a_lost_report_of_an_end_still_releases_the_booking(rig):
    agent = rig.add(cards=[A100])
    first, second = rig.submit(gpus=1), rig.submit(gpus=1)
    agent.connected = False
    rig.exit(first, 4)
    agent.connected = True
    rig.advance(1)
    assert rig.states(first, second) == ["failed", "running"]
    assert list(agent.attempts) == ["2-0.1"]


def test_a_late_report_changes_nothing(rig):
    agent = rig.add()
    late = msgspec.structs.replace(agent.report(), gpu_problem="the driver hangs")
    rig.beat()
    rig.core.report(agent.name, late, rig.now)
    assert rig.states(rig.submit(gpus=1)) == ["running"]


def test_after_a_reboot_tasks_are_lost_and_never_rerun(rig):
    agent = rig.add()
    ended, lost = rig.submit(gpus=1), rig.submit(gpus=1)
    agent.connected = False
    rig.exit(ended, 3)
    rig.advance(6)
    agent.incarnation, agent.registered, agent.connected = "rebooted", False, True
    del agent.attempts["2-0.1"]
    rig.beat()
    assert rig.job(ended)["exit_code"] == 3
    assert rig.job(lost)["instances"][0]["reason"].startswith("lost")
    assert (rig.states(lost), agent.assignments) == (["failed"], {})


def test_a_silent_machines_name_goes_only_to_an_agent_that_has_heard_who_holds_it(rig):
    agent = rig.add(incarnation="this boot")
    job = rig.submit(gpus=1)
    agent.connected = False
    rig.advance(6)
    other = Agent(rig, agent.name, [A100] * 4, 32, 256, "another boot")
    rig.agents.append(other)
    other.more = {"holder": ""}  # as in a report that was sent before this boot, and comes late
    rig.beat()
    assert (rig.job(job)["counts"], other.refusals[-1].holder) == ({"unknown": 1}, "this boot")
    other.more = {"holder": "this boot"}
    rig.beat()
    assert rig.states(job) == ["failed"]


def test_a_second_agent_with_the_same_name_is_refused_and_both_are_named(rig):
    rig.add(incarnation="first")
    job = rig.submit()
    clone = rig.add(incarnation="clone")
    rig.elect()
    rig.beat(clone)
    rig.advance(10)
    assert {refusal.code for refusal in clone.refusals} == {"name_taken"}
    assert all(host in clone.refusals[0].message for host in ("host-first", "host-clone"))
    assert (rig.states(job), clone.assignments) == (["running"], {})


def test_the_clone_of_a_running_machine_is_refused_but_a_restarted_agent_is_not(rig):
    first = rig.add()
    cloned_at = first.stamp
    rig.submit()
    clone = Agent(rig, "gpu1", [A100] * 4, 32, 256, first.incarnation)
    clone.fleet, clone.stamp = first.fleet, cloned_at
    rig.agents.append(clone)
    rig.advance(10)
    assert (clone.refusals[-1].code, clone.attempts) == ("name_taken", {})

    first.process = "restarted"
    rig.beat()
    rig.submit()
    assert list(first.attempts) == ["1-0.1", "2-0.1"]


def test_an_agent_of_another_fleet_is_told_so_and_gets_no_set(rig):
    agent = rig.add()
    rig.submit()
    rig.stored.clear()
    agent.fleet = "the-wiped-one"
    rig.elect()
    rig.advance(2)
    assert agent.refusals[-1].code == "other_fleet"
    assert list(agent.assignments) == ["1-0.1"]


def test_a_refused_start_is_queued_again(rig):
    rig.add()
    job = rig.submit(gpus=1)
    rig.exit(job, None, "refused", "GPU 0 is taken")
    assert rig.states(job) == ["pending"]
    rig.advance(2)
    assert (rig.states(job), rig.job(job)["instances"][0]["attempt"]) == (["running"], 2)


def test_a_gpu_that_an_unbooked_attempt_holds_is_not_handed_out(rig):
    agent = rig.add(cards=[A100] * 2)
    agent.stops_at_once = False
    agent.attempts["77-0.1"] = AttemptStatus(gpus=("GPU-gpu1-0",), started_at=1.0)
    rig.beat()
    assert rig.where(rig.submit(gpus=1)) == [("gpu1", [1])]


def test_a_machine_whose_driver_fails_takes_only_cpu_work(rig):
    rig.add().more = {"gpu_problem": "the driver hangs"}
    rig.beat()
    assert rig.states(rig.submit(gpus=1), rig.submit()) == ["pending", "running"]
    assert rig.call("machines")["items"][0]["problems"] == ["the driver hangs"]


def test_a_wrong_clock_is_reported_and_corrected_for(rig):
    rig.add().clock_s = -600
    rig.advance(10)
    job = rig.submit()
    assert rig.call("machines")["items"][0]["problems"] == ["its clock is 10m behind"]
    assert rig.job(job)["instances"][0]["started_at"] == rig.now.wall


def test_capacity_is_announced_every_three_seconds(rig):
    rig.add()
    rig.submit(gpus=3)
    rig.advance(6)
    announced = [effect.gpus for effect in rig.other_effects if isinstance(effect, Capacity)]
    assert [(gpus[0].model, gpus[0].free, gpus[0].total) for gpus in announced] == [(A100[0], 1, 4)] * 2
