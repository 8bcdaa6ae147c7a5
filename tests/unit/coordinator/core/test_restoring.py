"""A fleet that goes on from a backup, while its agents have run on."""

import pytest
from msgspec.structs import replace

from gpufleet.coordinator.core.machines import restoration
from gpufleet.coordinator.core.machines.restoration import restored
from gpufleet.coordinator.etcd.keyspace import decode_record, encode_record
from gpufleet.schemas.messages.link import BATCH
from tests.support.rig import A100


def restore(rig, backup):
    records = restored(map(decode_record, backup.values()), rig.now.wall)
    rig.stored = {record.key: encode_record(record) for record in records}
    rig.elect()
    rig.advance(6)


def running(*agents):
    return sorted(key for agent in agents for key, status in agent.attempts.items() if not status.ending)


def test_running_work_is_adopted_and_nothing_runs_again(rig):
    agent = rig.add(cards=[A100] * 2)
    old, ended, started, waiting = (rig.submit(gpus=1, retries=1) for _ in range(4))
    backup = dict(rig.stored)
    rig.exit(ended)
    newcomer = rig.add("new", [])
    new = rig.submit("bob", on="new")
    before = running(agent, newcomer)
    restore(rig, backup)

    assert running(agent, newcomer) == before
    assert rig.states(old, started, new, waiting) == ["running", "running", "running", "pending"]
    assert "after the backup" in rig.job(ended)["instances"][0]["reason"]
    assert (rig.job(new)["user"], rig.where(started)) == ("bob", [("gpu1", [1])])
    assert int(rig.submit()) > 1_000_000
    rig.exit(new, 7)
    rig.exit(old)
    assert (rig.job(new)["exit_code"], rig.states(ended, waiting)) == (7, ["pending", "pending"])
    assert "release" in rig.job(waiting)["reason"]

    assert rig.refusal("release", job=waiting).code == "forbidden"
    assert rig.call("release", "admin", job=waiting) == {"released": [waiting]}
    assert rig.states(ended, waiting) == ["pending", "running"]


def test_a_retry_does_not_release_the_elements_that_are_held(rig):
    agent = rig.add()
    job, array = rig.submit(), rig.submit(array=2, max_parallel=1)
    backup = dict(rig.stored)
    for ending in (job, array, array):
        rig.exit(ending)
    restore(rig, backup)

    rig.call("retry", job=job)
    rig.call("retry", job=array)
    rig.advance(1)
    assert running(agent) == [f"{job}-0.2"]
    assert "release" in rig.job(array)["reason"]
    rig.call("release", "admin", job=array)
    assert rig.job(array)["counts"] == {"pending": 1, "running": 1}


def test_a_later_attempt_on_another_machine_replaces_the_restored_one(rig):
    first, second = rig.add("a"), rig.add("b")
    job = rig.submit(retries=1)
    backup = dict(rig.stored)
    rig.call("machine-drain", "admin", machine="a", deadline=0)
    rig.advance(1)
    restore(rig, backup)
    rig.call("release", "admin", all=True)
    assert (running(first, second), rig.where(job)) == (["1-0.2"], [("b", [])])


def test_arrays_gangs_and_services_that_began_after_the_backup_run_on(rig):
    agents = rig.add("a"), rig.add("b")
    blocker = rig.submit(nodes=2, gpus=4)
    gang, array = rig.submit(nodes=2, gpus=1), rig.submit(array=5, gpus=1, max_parallel=2)
    backup = dict(rig.stored)
    rig.exit(blocker)
    rig.exit(f"{array}-0")
    service = rig.call("service-create", name="chat", command=["serve"], count=2)["id"]
    before = running(*agents)
    restore(rig, backup)

    assert running(*agents) == before
    counts = [rig.job(job)["counts"] for job in (gang, array, service)]
    assert counts == [{"running": 2}, {"pending": 3, "running": 2}, {"running": 2}]
    rig.call("release", "admin", all=True)
    assert running(*agents) == before


@pytest.mark.parametrize("moves_to", ["a", "z"])  # so that its new machine reports first, or last
def test_a_service_that_moved_after_the_backup_keeps_its_size(rig, moves_to):
    agents = {name: rig.add(name) for name in sorted(["m", moves_to])}
    rig.call("machine-drain", "admin", machine=moves_to)
    service = rig.call("service-create", name="chat", command=["serve"], count=2)["id"]
    rig.call("machine-resume", "admin", machine=moves_to)
    rig.advance(3)
    backup = dict(rig.stored)
    rig.call("machine-drain", "admin", machine="m", deadline=5)
    rig.advance(30)
    before = running(agents[moves_to])
    assert (len(before), running(agents["m"])) == (2, [])
    restore(rig, backup)
    rig.call("release", "admin", all=True)
    rig.advance(3)

    assert running(*agents.values()) == before
    assert "pending" not in rig.job(service)["counts"]


def test_a_service_replaces_what_is_gone_after_a_restore(rig):
    agent = rig.add()
    service = rig.call("service-create", name="chat", command=["serve"], count=2)["id"]
    backup = dict(rig.stored)
    rig.call("service-scale", job=service, count=1)
    rig.advance(30)
    restore(rig, backup)
    rig.call("release", "admin", all=True)
    rig.advance(3)
    assert len(running(agent)) == 2


def test_restoring_one_backup_twice_gives_no_id_twice(rig):
    agent = rig.add()
    rig.submit()
    backup = dict(rig.stored)
    restore(rig, backup)
    between = rig.submit()
    restore(rig, backup)
    assert (rig.states(between), int(rig.submit()) > int(between), len(running(agent))) == (
        ["running"],
        True,
        3,
    )


def test_an_array_far_ahead_of_the_backup_is_adopted_in_several_turns(rig, monkeypatch):
    monkeypatch.setattr(restoration, "MAX_GAPS_PER_REPORT", 4)
    agent, backup = rig.add(), dict(rig.stored)
    array = rig.submit(array=20, max_parallel=1)
    for _ in range(10):
        rig.exit(array)
    agent.connected = False
    restore(rig, backup)
    agent.connected, records = True, []
    for _ in range(4):
        rig.beat()
        records.append(len(rig.core.fleet.state.members(int(array)).by_index))
    assert records == [0, 4, 8, 11]
    assert running(agent) == [f"{array}-10.1"]
    assert rig.job(array)["counts"] == {"stopped": 10, "running": 1}


def adopting_slowly(rig, monkeypatch, backup, array):
    """Restores, and stops while the array's machine is only partly adopted."""
    monkeypatch.setattr(restoration, "MAX_GAPS_PER_REPORT", 1)
    for _ in range(10):
        rig.exit(array)
    rig.events.clear()
    restore(rig, backup)


def test_no_job_is_released_while_a_machine_that_may_run_it_is_being_adopted(rig, monkeypatch):
    first = rig.add("a", [A100])
    earlier, array = rig.submit(gpus=1), rig.submit(array=20, max_parallel=1, on="a")
    job = rig.submit(gpus=1)
    backup = dict(rig.stored)
    rig.exit(earlier)
    second = rig.add("b", [A100])
    adopting_slowly(rig, monkeypatch, backup, array)
    assert rig.refusal("release", "admin", job=job).code == "unavailable"
    rig.advance(10)
    assert rig.call("release", "admin", job=job) == {"released": [job]}
    assert (running(first), running(second)) == ([f"{array}-10.1", f"{job}-0.1"], [])


def test_a_retried_job_does_not_end_again_while_its_machine_is_being_adopted(rig, monkeypatch):
    rig.add()
    job, array = rig.submit(), rig.submit(array=20, max_parallel=1)
    rig.exit(job, 1)
    backup = dict(rig.stored)
    rig.call("retry", job=job)
    adopting_slowly(rig, monkeypatch, backup, array)
    rig.advance(10)
    assert [e.change for e in rig.events if (e.kind, e.id) == ("job", job)] == ["adopted", "running"]


def test_a_task_that_is_held_as_a_service_is_not_adopted(rig):
    agent, job = rig.add(), rig.submit()
    (held,) = agent._held().values()
    far = replace(held.assignment, index=2**59)
    agent.more = {"held": {far.key: replace(held, assignment=far, spec=replace(held.spec, service=True))}}
    restore(rig, dict(rig.stored))
    assert rig.job(job)["counts"] == {"running": 1}


@pytest.mark.parametrize("is_in_backup", [True, False])
@pytest.mark.parametrize("ranks", [[""], ["r0", "r1"]])
def test_a_sweep_gains_no_index_that_was_not_chosen(rig, is_in_backup, ranks):
    agents, backup = [rig.add(name, abilities=(BATCH,)) for name in "ab"], dict(rig.stored)
    job = rig.submit(array="4,70,9000000,9000005%1", nodes=2 if ranks[0] else None)
    backup = dict(rig.stored) if is_in_backup else backup
    for _ in range(2):
        rig.exit(job)
    restore(rig, backup)
    assert running(*agents) == [f"{job}-9000000{rank}.1" for rank in ranks]
    known = (4, 70, 9000000, 9000005) if is_in_backup else (9000000,)
    view = rig.job(job)
    assert [each["id"] for each in view["instances"]] == [f"{job}-{n}{rank}" for n in known for rank in ranks]
    assert sum(view["counts"].values()) == len(known) * len(ranks)
    rig.call("stop", job=f"{job}-9000000{ranks[-1]}")
    rig.advance(1)
    assert f"{job}-9000000{ranks[-1]}.1" not in running(*agents)
