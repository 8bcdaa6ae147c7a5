"""A slow subscriber, absurd reports and large requests on a real bus. The leader stays, and serves on."""

import pytest

from gpufleet.bus import subjects
from gpufleet.schemas.fields import MAX_REQUEST_BYTES
from tests.support.misbehaving import Wire, as_machine, bob_is_served, same_leader, small_fleet
from tests.support.waiting import until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with small_fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture(autouse=True)
def _the_leader_stays(fleet):
    with same_leader(fleet):
        yield


def test_a_subscriber_that_never_reads_is_dropped_and_holds_up_nobody(fleet):
    job = fleet.submit("true", *["x" * 1000] * 200, on="gpu1")
    with Wire(fleet.context("slow")) as wire:
        wire.subscribe(wire.inbox, f"{subjects.EVENT}.>", f"{subjects.TELEMETRY}.*", subjects.CAPACITY)
        wire.socket.sendall(wire.message(subjects.api("slow", "job"), {"job": job}) * 500)
        bob_is_served(fleet)
        until(lambda: "Slow Consumer" in fleet.log("nats"), what="NATS to drop the subscriber")
        bob_is_served(fleet)


def test_absurd_reports_are_ignored_and_a_sound_one_is_then_taken(fleet):
    until(lambda: fleet.call("machine", {"machine": "odd"})["state"] == "silent")
    found = {"hostname": "h", "address": "a", "version": "sound", "cores": [0], "memory": 2**30}
    sound = {"incarnation": "new", "process": "p", "seq": 1, "time": 0, "inventory": found}
    absurd = [
        *(b"", b"\xff", b"[" * 100_000, b"null"),
        sound | {"time": float("nan")},
        sound | {"time": 1e308},
        sound | {"seq": "one"},
        sound | {"incarnation": "x" * 4_000_000},
        sound | {"attempts": {f"{job}-0.1": {} for job in range(100_000)}},
        sound | {"inventory": found | {"labels": {"a": "x" * 3_000_000}}},
        sound | {"inventory": found | {"cores": list(range(500_000))}},
    ]
    last = sound | {"seq": 2, "gpu_problem": "x" * 3_000_000, "attempts": {"999-0.1": {"gpus": ["none"]}}}

    with Wire(as_machine(fleet)) as wire:
        wire.socket.sendall(b"".join(wire.message(subjects.report("odd"), each) for each in [*absurd, last]))
        until(lambda: fleet.call("machine", {"machine": "odd"})["version"] == "sound")
    assert len(fleet.call("machine", {"machine": "odd"})["problems"][0]) == 8192
    assert fleet.log("coordinator").count("ignoring reports that cannot be read") == 1
    bob_is_served(fleet)


def test_a_request_is_taken_up_to_its_size(fleet):
    with Wire(fleet.context("bob")) as wire:
        wire.subscribe(wire.inbox)
        for size in (MAX_REQUEST_BYTES, MAX_REQUEST_BYTES + 1):
            wire.socket.sendall(wire.message(subjects.api("bob", "status"), b"{}".ljust(size)))
        assert wire.answer()["leader"]
        assert wire.answer()["error"]["code"] == "too_large"


def test_two_thousand_jobs_at_once_are_all_taken_in_order(fleet):
    first = fleet.submit("sleep", 1000, on="gpu1")
    with Wire(fleet.context("bob")) as wire:
        wire.subscribe(wire.inbox)
        requests = [{"command": ["true"], "name": f"n{i}", "after_ok": first} for i in range(2000)]
        wire.socket.sendall(b"".join(wire.message(subjects.api("bob", "submit"), each) for each in requests))
        assert [wire.answer().get("name") for _ in requests] == [each["name"] for each in requests]


@pytest.mark.parametrize(
    ("verb", "body", "usual"),
    [
        ("job", {"job": "archived"}, "not_found"),
        ("upload-begin", {"name": "sha256-" + "0" * 64, "size": 2**50}, "too_large"),
    ],
)
def test_sixteen_questions_to_jetstream_are_open_for_each_user(fleet, verb, body, usual):
    def codes(count):
        wire.socket.sendall(wire.message(subjects.api("bob", verb), body) * count)
        return {wire.answer()["error"]["code"] for _ in range(count)}

    with Wire(fleet.context("bob")) as wire:
        wire.subscribe(wire.inbox)
        assert codes(16) == {usual}
        until(lambda: codes(17) == {usual, "unavailable"})  # the first may be done before the last is read
