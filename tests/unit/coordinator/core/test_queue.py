"""Who goes first: priority, fair share, quotas, reservation and backfill."""

import pytest

from gpufleet.coordinator.core.placement import rank
from tests.support.rig import A100, T4

TRAIN = {"command": ["train"]}


def test_priority_then_fair_share_then_age(rig):
    rig.add(cards=[A100])
    running = rig.submit("alice", gpus=1)
    rig.advance(3600, step=60)
    alice, low = rig.submit("alice", gpus=1), rig.submit("carol", gpus=1, priority=-1)
    bob_1, bob_2, urgent = rig.submit("bob", gpus=1), rig.submit("bob", gpus=1), rig.submit("alice", gpus=1)
    assert rig.refusal("priority", job=urgent, priority=1).code == "forbidden"
    rig.call("priority", "admin", job=urgent, priority=1)
    rig.elect()
    rig.beat()
    for following in (urgent, bob_1, bob_2, alice, low):
        rig.exit(running)
        assert rig.states(following) == ["running"]
        running = following


def test_a_heavy_users_job_gets_a_turn_after_half_a_day(rig):
    rig.add(cards=[A100] * 4)
    rig.submit("alice", gpus=3)
    running = rig.submit("bob", gpus=1)
    heavy = [rig.submit("alice", gpus=1) for _ in range(2)]
    for _ in range(13):
        assert rig.states(*heavy) == ["pending"] * 2
        following = rig.submit("bob", gpus=1)
        rig.advance(3600, step=600)
        rig.exit(running)
        running = following
    assert rig.states(*heavy) == ["running", "pending"]
    rig.exit(heavy[0])
    assert rig.states(heavy[1], running) == ["pending", "running"]


def test_past_use_decays(rig):
    rig.add()
    job = rig.submit(gpus=4)
    rig.advance(3600, step=60)
    rig.exit(job)
    rig.advance(86400, step=3600)
    assert rig.call("quota-list")["items"][0]["recent_gpu_hours"] == pytest.approx(2, rel=0.06)


def test_a_large_job_starts_behind_an_endless_stream_of_small_ones(rig):
    rig.add("a", [A100] * 8)
    rig.add("b", [A100] * 8)
    small = [rig.submit("bob", gpus=1) for _ in range(16)]
    large = rig.submit(gpus=8)
    for _ in range(16):
        small.append(rig.submit("bob", gpus=1))
        rig.exit(small.pop(0))
    assert rig.states(large) == ["running"]
    assert rig.states(*small).count("running") == 8


def test_a_reservation_moves_on_from_a_task_that_never_ends(rig):
    rig.add("a", [A100] * 2)
    rig.submit("bob", gpus=1)
    rig.add("b", [A100] * 2)
    small = [rig.submit("bob", gpus=1, on="b") for _ in range(2)]
    large = rig.submit(gpus=2)
    for _ in range(12):
        small.append(rig.submit("bob", gpus=1, on="b"))
        rig.advance(300, step=100)
        if rig.states(large) == ["pending"]:
            rig.exit(small.pop(0))
    assert rig.where(large) == [("b", [0, 1])]


def test_only_what_cannot_delay_a_blocked_job_passes_it(rig):
    rig.add(cards=[A100] * 4 + [T4], cpus=8)
    holder = rig.submit(gpus="a100:2", time="2h")
    blocked = rig.submit(gpus="a100:4", cpus=4)
    endless, long, short = (rig.submit(gpus="a100:1", time=limit) for limit in (None, "3h", "1h"))
    other_model, few_cpus, its_cpus = rig.submit(gpus="t4"), rig.submit(cpus=2), rig.submit(cpus=2)
    assert rig.states(short, other_model, few_cpus) == ["running"] * 3
    assert rig.states(blocked, endless, long, its_cpus) == ["pending"] * 4
    assert "reserved" in rig.refusal("submit", **TRAIN, gpus=1, no_queue=True).message
    assert f"reserved for job {blocked}" in rig.call("why", job=endless)["summary"]
    rig.exit(short)
    rig.exit(holder)
    assert rig.states(blocked) == ["running"]


def test_idle_gpus_that_a_blocked_job_will_not_need_are_used(rig):
    rig.add(cards=[A100] * 8)
    rig.submit(gpus=1, name="brief")
    rig.submit(gpus=7)
    rig.exit("1")
    assert rig.states(rig.submit(gpus=2), rig.submit(gpus=1)) == ["pending", "running"]


def test_blocked_jobs_for_different_machines_each_reserve(rig):
    rig.add("a", [A100])
    rig.add("t", [T4] * 2)
    rig.submit(gpus="a100"), rig.submit(gpus="t4")
    jobs = rig.submit(gpus="a100"), rig.submit(gpus="t4:2"), rig.submit(gpus="t4")
    assert rig.states(*jobs) == ["pending"] * 3


def test_a_quota_holds_its_user_back_and_reserves_nothing(rig):
    rig.add(cards=[A100] * 4 + [T4])
    assert rig.refusal("quota-set", user="alice", gpus="a100:8").code == "forbidden"
    rig.call("quota-set", "admin", user="alice", gpus="a100:2")
    assert rig.refusal("submit", **TRAIN, gpus="a100:3").code == "over_quota"
    first, held = rig.submit(gpus="a100:2"), rig.submit(gpus="a100:2")
    assert rig.refusal("submit", **TRAIN, gpus="a100", no_queue=True).code == "over_quota"
    assert "alice's quota of 2 a100 GPUs" in rig.call("why", job=held)["summary"]
    assert rig.where(rig.submit(gpus=1)) == [("gpu1", [4])]
    assert rig.states(held, rig.submit("bob", gpus="a100:2")) == ["pending", "running"]
    rig.exit(first)
    assert rig.states(held) == ["running"]


def test_lifting_a_quota_starts_what_it_held(rig):
    rig.add()
    rig.call("quota-set", "admin", user="alice", gpus=1)
    jobs = rig.submit(gpus=1), rig.submit(gpus=1)
    rig.call("quota-set", "admin", user="alice")
    assert rig.states(*jobs) == ["running"] * 2


def test_why_names_the_need_the_room_and_the_holder(rig):
    for name in ("gpu01", "gpu02", "gpu03"):
        rig.add(name, [A100] * 8)
    rig.add("cpu", [])
    rig.submit(gpus=8, on="gpu02")
    holder = rig.submit("bob", gpus=1, on="gpu03", time="1h", stop_grace=0)
    why = rig.call("why", job=rig.submit(nodes=2, gpus="a100:8"))
    assert why["summary"] == (
        "needs 2 machines with 8 a100 GPUs each; 1 machine has room; "
        f"gpu03 is held by job {holder} for up to 1h"
    )
    assert why["machines"] == {"GPUs busy": 2, "room for it": 1, "no such GPU": 1}
    assert why["holders"] == [
        {"machine": "gpu03", "job": holder, "user": "bob", "until": rig.now.wall + 3600}
    ]
    assert why["starts_by"] == rig.now.wall + 3600


def test_three_shares_run_on_a_card_and_the_fourth_says_why_it_waits(rig):
    rig.add(cards=[("NVIDIA GeForce RTX 3090", 24)])
    jobs = [rig.submit(vram=size) for size in ("6G", "6G", "6G", "10G")]
    assert rig.states(*jobs) == ["running"] * 3 + ["pending"]
    why = rig.call("why", job=jobs[3])
    assert "10G on 1 GPU" in why["summary"]
    assert why["machines"] == {"too little GPU memory free": 1}
    for job, count in zip(jobs, (3, 2, 1, 0), strict=True):
        rig.exit(job)
        (gpu,) = rig.call("gpus")["items"]
        assert (gpu["job_count"], gpu["state"]) == (count, "shared" if count else "free")


def test_pool_settings_and_aliases_apply_to_later_jobs(rig):
    rig.add(cards=[T4, A100], pool="lab")
    rig.call("pool-set", "admin", pool="lab", settings={"max_jobs_per_gpu": "1", "default_memory": "8G"})
    rig.call("alias-set", "admin", name="Big", model="a100|h100")
    assert (
        "did you mean 'policy'" in rig.refusal("pool-set", "admin", pool="lab", settings={"polcy": 1}).message
    )
    first, second = rig.submit(gpus="big", vram="1G"), rig.submit(gpus="big", vram="1G")
    assert (rig.where(first), rig.states(second)) == ([("gpu1", [1])], ["pending"])
    assert rig.call("machine", machine="gpu1")["memory_booked"] == 8 * 2**30
    rig.call("pool-set", "admin", pool="lab", settings={"max_jobs_per_gpu": None})
    assert rig.states(second) == ["running"]


@pytest.mark.parametrize(
    ("request_keys", "said"),
    [
        ({"on": "gpu2"}, "did you mean 'gpu1'"),
        ({"pool": "defualt"}, "did you mean 'default'"),
        ({"selector": {"site": "edge"}}, "site=hq"),
        ({"nodes": 2}, "it has 1 machine"),
        ({"gpus": 5, "span": True}, "4 x NVIDIA A100"),
    ],
)
def test_what_can_never_fit_is_told_what_exists(rig, request_keys, said):
    rig.add(labels={"site": "hq"})
    error = rig.refusal("submit", **TRAIN, **request_keys)
    assert (error.code, said in error.message) == ("never_fits", True)


def test_a_pass_over_many_different_jobs_judges_no_machine_again(rig, monkeypatch):
    monkeypatch.setattr(rank, "MAX_RANKINGS", 4)
    rig.add()
    rig.submit(gpus=4)
    jobs = [rig.submit(gpus=1, memory=f"{size}G") for size in range(1, 20)]
    demand = rig.core.fleet.queue.lane_of[int(jobs[0])].want.demand
    kept = rig.core.fleet.offers.free.ranking(demand)
    rig.submit(gpus=1)
    assert rig.core.fleet.offers.free.ranking(demand) is kept


def test_a_later_reservation_does_not_take_the_turn_of_an_earlier_one(rig):
    rig.add("a")
    rig.add("b", [T4])
    rig.submit("carol", gpus="t4:1")
    holder = rig.submit(gpus=3)
    rig.advance(600, step=60)
    large, _, small = rig.submit(gpus=4), rig.submit(cpus=1), rig.submit("bob", gpus=1)
    rig.submit("admin", cpus=1, priority=-1)
    rig.advance(4)
    rig.exit(holder)
    assert rig.states(large, small) == ["running", "pending"]


def test_many_jobs_held_by_a_quota_do_not_use_up_the_reservations(rig):
    rig.add()
    rig.call("quota-set", "admin", user="bob", gpus=1)
    for minutes in range(40):
        rig.submit("bob", gpus=1, time=f"{minutes + 1}h")
    rig.submit(gpus=2)
    rig.advance(60)
    assert rig.states(rig.submit(gpus=4), rig.submit(gpus=1)) == ["pending"] * 2


def test_asking_why_does_not_change_whose_turn_it_is(rig):
    rig.add()
    holder = rig.submit(gpus=4)
    rig.advance(600, step=60)
    heavy = [rig.submit(gpus=4) for _ in range(3)]
    assert "behind 2 jobs" in rig.call("why", job=heavy[2])["summary"]
    light = rig.submit("bob", gpus=4)
    rig.exit(holder)
    assert rig.states(heavy[0], light) == ["pending", "running"]
