"""The checker can fail: each test takes one safeguard out, and some seed must then break a promise."""

from msgspec.structs import replace

from gpufleet.coordinator.core.jobs import attempts, ledger
from gpufleet.coordinator.core.machines import reports, silence
from gpufleet.coordinator.etcd.store import EtcdStore
from gpufleet.edge_agent.core import reconcile
from gpufleet.schemas.messages.link import Ending, Stamp
from tests.simulation import checker, convergence
from tests.simulation.__main__ import try_seed
from tests.simulation.etcd import Etcd
from tests.simulation.keeper import Keeper

MAX_SEEDS = 1000


def assert_breaks(promise):
    failures = (try_seed(seed)[0] or "" for seed in range(MAX_SEEDS))
    story = next((failure for failure in failures if f"fails: {promise}" in failure), None)
    assert story, f"in {MAX_SEEDS} seeds, {promise}"
    return story


def test_without_the_fence_a_deposed_leader_writes(monkeypatch):
    monkeypatch.setattr(Etcd, "is_leader", lambda *_: True)
    assert_breaks(checker.ONE_LEADER)


def test_without_the_fence_and_the_commit_mark_a_job_is_lost(monkeypatch):
    write_if = Etcd.write_if
    monkeypatch.setattr(checker.Checker, "check_writer", lambda *_: None)  # which would object first
    monkeypatch.setattr(Etcd, "is_leader", lambda *_: True)
    monkeypatch.setattr(
        Etcd, "write_if", lambda etcd, fence, _, writes: write_if(etcd, fence, (b"", None), writes)
    )
    assert_breaks(checker.NEVER_LOST)


def test_without_the_stamp_check_an_attempt_runs_twice(monkeypatch):
    def believe_any(state, desired, now, on_set=reconcile.on_set):
        state.membership.stamp = Stamp()
        return on_set(state, desired, now)

    monkeypatch.setattr(reconcile, "on_set", believe_any)
    assert_breaks(checker.UNDISTURBED)
    story = assert_breaks(checker.ONCE)
    assert "is acknowledged as job" in story and story.count("starts on") >= 2


def test_without_the_intent_before_the_spawn_an_attempt_runs_twice(monkeypatch):
    monkeypatch.setattr(Keeper, "record_intent", lambda *_: None)
    assert_breaks(checker.ONCE)


def test_with_a_release_before_the_exit_a_gpu_has_two_owners(monkeypatch):
    def release_at_once(fleet, name, instance, status, take_status=reports._take_status):
        if instance.phase == "stopping":
            attempts.end_attempt(fleet, instance, Ending(cause="signalled", at=fleet.now.wall))
        else:
            take_status(fleet, name, instance, status)

    monkeypatch.setattr(reports, "_take_status", release_at_once)
    assert_breaks(checker.ONE_OWNER)


def test_with_an_answer_before_the_commit_a_job_is_lost(monkeypatch):
    async def skip(*_):
        pass

    monkeypatch.setattr(EtcdStore, "commit", skip)
    assert_breaks(checker.NEVER_LOST)


def test_without_the_note_of_what_is_recorded_a_restart_is_entered_twice(monkeypatch):
    def forgetfully(fleet, instance, past, record_restarts=ledger.record_restarts):
        record_restarts(fleet, instance, past)
        return record_restarts(fleet, instance, past)

    monkeypatch.setattr(ledger, "record_restarts", forgetfully)
    assert "has a second entry" in assert_breaks(checker.ONE_ENTRY)


def test_without_the_agents_past_endings_a_restart_has_no_entry(monkeypatch):
    monkeypatch.setattr(ledger, "record_restarts", lambda _, i, past: replace(i, recorded=max(past) + 1))
    assert "has no entry" in assert_breaks(checker.ONE_ENTRY)


def test_without_resending_the_fleet_does_not_converge(monkeypatch):
    monkeypatch.setattr("gpufleet.coordinator.core.machines.desired.RESEND_AFTER_S", float("inf"))
    assert_breaks(convergence.CONVERGES)


def test_without_the_incarnation_a_sound_machine_is_said_to_have_lost_a_task(monkeypatch):
    def as_after_a_reboot(fleet, name, report, _is_new, take_attempts=reports._take_attempts):
        take_attempts(fleet, name, report, True)

    monkeypatch.setattr(reports, "_take_attempts", as_after_a_reboot)
    assert "did not fail as lost" in assert_breaks(checker.TRUE_RESULT)


def test_without_the_wait_for_silence_a_booking_ends_too_soon(monkeypatch):
    def replace_at_once(fleet, notice_silence=silence.notice_silence):
        notice_silence(fleet)
        for name in fleet.state.machines:
            if any(each.phase == "running" for each in fleet.state.booked_on(name).values()):
                silence._replace_tasks(fleet, name)

    monkeypatch.setattr(silence, "notice_silence", replace_at_once)
    assert_breaks(checker.ONE_OWNER)


def test_without_the_parents_notes_a_keepers_death_loses_a_result(monkeypatch):
    def without_notes(keeper, task, adopt=Keeper._adopt):
        keeper.machine.finished.clear()
        adopt(keeper, task)

    monkeypatch.setattr(Keeper, "_adopt", without_notes)
    assert "did not fail as unknown" in assert_breaks(checker.TRUE_RESULT)
