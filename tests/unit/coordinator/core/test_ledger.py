"""Each way in which an attempt can end gives one entry in the ledger."""

from msgspec.structs import replace

from gpufleet.coordinator.core.jobs import ledger
from gpufleet.schemas.messages.link import Ending, Use
from tests.support.rig import A100, EPOCH_TIME


def entries(rig):
    fleet = rig.core.fleet
    return [entry for batch in sorted(fleet.state.ledger) for entry in ledger.entries_in(fleet, batch)]


def times(rig):
    return [(each.attempt, each.started_at - EPOCH_TIME, each.ended_at - EPOCH_TIME) for each in entries(rig)]


def ran(start_s, end_s):
    return Ending(cause="exited", exit_code=1, started_at=EPOCH_TIME + start_s, at=EPOCH_TIME + end_s)


def test_an_entry_keeps_what_the_attempt_had_at_that_time(rig):
    agent = rig.add(pool="lab")
    job = rig.submit(vram="20G", name="share", pool="lab")
    rig.advance(3)
    agent.tell(f"{job}-0.1", ending=replace(ran(0, 3), use=Use(gpu_mean=10, joules=500)))
    rig.beat()
    agent.inventory, agent.registered = replace(agent.inventory, pool="other"), False
    rig.beat()
    [entry] = entries(rig)
    assert (entry.user, entry.name, entry.machine, entry.pool) == ("alice", "share", "gpu1", "lab")
    assert (entry.gpu_uuids, entry.gpu_models, entry.share) == (("GPU-gpu1-0",), (A100[0],), 0.25)
    assert (entry.exit_code, entry.cause, entry.gpu_mean, entry.joules) == (1, "exited", 10, 500)


def test_the_attempts_of_one_commit_share_a_record(rig):
    rig.add()
    rig.exit(rig.submit(array=5))
    assert (len(entries(rig)), sum(key.startswith("ledger/") for key in rig.stored)) == (5, 1)


def test_a_lost_attempt_keeps_the_use_that_was_last_reported(rig):
    agent = rig.add()
    job = rig.submit(gpus=1)
    agent.tell(f"{job}-0.1", use=Use(gpu_mean=70, measured_s=1))
    rig.advance(2)
    agent.connected = False
    rig.advance(8)
    rig.add(incarnation="rebooted")
    assert [(each.cause, each.gpu_mean) for each in entries(rig)] == [("lost", 70)]


def test_an_attempt_that_was_refused_has_no_entry_and_one_that_could_not_start_has(rig):
    agent = rig.add()
    job = rig.submit()
    for number, cause in enumerate(["refused", "start_failed"], 1):
        rig.core.fleet.put(replace(rig.core.fleet.state.members(1).by_index[0], started_at=None))
        agent.tell(f"{job}-0.{number}", started_at=None, ending=Ending(cause=cause, at=rig.now.wall))
        rig.advance(40, step=4)
    assert [(each.attempt, each.cause, each.started_at) for each in entries(rig)] == [
        (2, "start_failed", None)
    ]


def test_a_services_restarts_are_entered_once_whoever_leads(rig):
    agent = rig.add()
    job = rig.call("service-create", name="chat", command=["serve"], gpus=1)["id"]
    key = f"{job}-0.1"
    rig.advance(9)
    agent.tell(key, restarts=2, started_at=EPOCH_TIME + 7, past={0: ran(0, 2), 1: ran(3, 5)})
    rig.beat()
    assert agent.assignments[key].recorded == 2
    rig.elect()
    rig.beat()
    agent.tell(key, restarts=3, started_at=EPOCH_TIME + 8.5, past={1: ran(3, 5), 2: ran(7, 8)})
    rig.call("service-delete", job=job)
    assert times(rig) == [(1, 0, 2), (2, 3, 5), (3, 7, 8), (4, 8.5, 9)]


def test_a_batch_closes_when_it_is_full_or_old_or_its_leader_is_gone(rig, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_BATCH_ENTRIES", 3)
    monkeypatch.setattr(ledger, "MAX_BATCH_AGE_S", 5)

    def closed():
        return [
            len(ledger.entries_in(rig.core.fleet, each)) for each in ledger.closed_batches(rig.core.fleet)
        ]

    rig.add()
    rig.exit(rig.submit(array=4))
    assert closed() == [3]
    rig.advance(5)
    rig.exit(rig.submit(array=2))
    assert closed() == [3, 1]
    rig.elect()
    assert closed() == [3, 1, 2]


def test_a_share_of_a_card_that_its_machine_no_longer_lists_is_still_a_share(rig):
    agent = rig.add()
    rig.submit(vram="20G")
    rig.advance(2)
    agent.inventory, agent.registered = replace(agent.inventory, gpus=agent.inventory.gpus[1:]), False
    agent.tell("1-0.1", ending=ran(0, 2))
    rig.beat()
    rig.beat()
    assert [(each.cause, each.share) for each in entries(rig)] == [("exited", 0.25)]
