"""A job of two groups. No request makes one yet, so the tests change a queued gang's record."""

from msgspec.structs import replace

from tests.support.rig import A100


def two_groups(rig, machines="abcd", **request):
    for name in machines:
        rig.add(name, [A100])
    blocker = rig.submit(nodes=len(machines), gpus=1)
    job, fleet = rig.submit(nodes=2, gpus=1, **request), rig.core.fleet
    fleet.put(replace(fleet.state.jobs[int(job)], size=4, groups=2))
    rig.exit(blocker)
    return job


def progress(rig, job):
    return [(each["state"], each["attempt"]) for each in rig.job(job)["instances"]]


def assignments(rig, *indexes):
    by_index = {each.index: each for agent in rig.agents for each in agent.assignments.values()}
    return [by_index[index] for index in indexes]


def test_each_group_meets_at_its_own_first_rank(rig):
    job = two_groups(rig)
    rig.elect()
    rig.beat()
    instances = rig.job(job)["instances"]
    for first in (0, 2):
        one, other = (each.rendezvous for each in assignments(rig, first, first + 1))
        assert one == other
        assert f"{one.address}:{one.port}" == instances[first]["address"]
        assert list(one.peers) == [each["machine"] for each in instances[first : first + 2]]


def test_one_group_fails_and_goes_again_while_the_other_is_untouched(rig):
    job = two_groups(rig, retries=1)
    sound = assignments(rig, 0, 1)
    rig.exit(f"{job}-3", 1)
    assert progress(rig, job) == [("running", 1)] * 2 + [("pending", 2)] * 2
    rig.elect()
    rig.advance(2)
    assert progress(rig, job) == [("running", 1)] * 2 + [("running", 2)] * 2
    assert assignments(rig, 0, 1) == sound
    rig.exit(job)
    assert rig.states(job) == ["succeeded"]


def test_a_group_waits_whole_for_room_and_one_that_pauses_holds_up_no_other(rig):
    job = two_groups(rig, "abc", retries=1)
    assert progress(rig, job) == [("running", 1)] * 2 + [("pending", 1)] * 2
    rig.exit(f"{job}-0", 1)
    assert progress(rig, job) == [("pending", 2)] * 2 + [("running", 1)] * 2


def test_a_user_retries_the_failed_group_with_changes_while_the_other_runs(rig):
    job = two_groups(rig)
    sound = assignments(rig, 0, 1)
    rig.exit(f"{job}-3", 1)
    assert progress(rig, job) == [("running", 1)] * 2 + [("stopped", 1), ("failed", 1)]
    assert rig.job(job)["instances"][2]["reason"].startswith("stopped with rank 1 ")
    rig.call("retry", job=job, changes={"cpus": 2})
    assert progress(rig, job) == [("running", 1)] * 2 + [("running", 2)] * 2
    assert [each.booking.pieces for each in assignments(rig, 2, 3)] == [200, 200]
    assert assignments(rig, 0, 1) == sound

    rig.exit(f"{job}-3", 7)
    for index in (0, 1):
        rig.exit(f"{job}-{index}")
    view = rig.job(job)
    assert (view["state"], view["exit_code"]) == ("failed", 7)
    assert view["reason"].startswith(f"rank 1 ({job}-3)")
