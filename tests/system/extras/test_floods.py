"""One sender floods a real bus at its full speed. The leader stays, and everybody else is served."""

import base64
import contextlib
import threading

import nats.errors
import pytest

from gpufleet.bus import subjects
from gpufleet.bus.streams import TELEMETRY_STREAM
from gpufleet.client import connect_async
from gpufleet.schemas.errors import FleetError
from tests.support.misbehaving import Wire, as_machine, bob_is_served, same_leader, small_fleet
from tests.support.waiting import finish, until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with small_fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture(autouse=True)
def _the_leader_stays(fleet):
    with same_leader(fleet):
        yield


@contextlib.contextmanager
def flood(context, subject, body):
    """Sends as fast as NATS takes it, until the block ends."""
    done, failures = threading.Event(), []

    def send():
        try:
            while not done.is_set():
                wire.socket.sendall(burst)
        except OSError as error:
            failures.append(error)

    with Wire(context) as wire:
        message = wire.message(subject, body)
        burst = message * (1 + 65536 // len(message))
        (thread := threading.Thread(target=send)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
    assert not failures


def is_throttled(fleet, subject):
    return any("throttling" in line and subject in line for line in fleet.log("coordinator").splitlines())


@pytest.mark.parametrize(
    ("user", "verb", "body"),
    [
        ("cheap", "status", {}),
        ("costly", "plan", {"command": ["x"] * 40_000, "count": 800, "cpus": 0.01}),
        ("huge", "submit", b"x" * 4 * 2**20),
        ("deep", "submit", b"[" * 200_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flood_from_one_user_leaves_the_others_served(fleet, user, verb, body):
    with flood(fleet.context(user), subjects.api(user, verb), body):
        bob_is_served(fleet)
        until(lambda: is_throttled(fleet, f"api.{user}.>"), what="the flood to be throttled")
        bob_is_served(fleet)
    assert fleet.call("machine", {"machine": "gpu1"})["state"] == "ready"


def test_whoever_was_throttled_is_served_again(fleet):
    with flood(fleet.context("eager"), subjects.api("eager", "help"), {}):
        until(lambda: is_throttled(fleet, "api.eager.>"), what="the flood to be throttled")

    def served():
        with contextlib.suppress(FleetError):
            return fleet.submit("true", user="eager", on="gpu1")

    assert fleet.wait(until(served))["state"] == "succeeded"


def test_a_flood_of_discovery_leaves_the_api_served(fleet):
    with flood(fleet.context("curious"), "$SRV.INFO", b""):
        until(lambda: is_throttled(fleet, "discovery.curious.>"), what="the flood to be throttled")
        bob_is_served(fleet)


def test_a_flood_of_reports_leaves_the_other_machines_heard(fleet):
    report = {"incarnation": "i", "process": "p", "seq": 1, "time": 0}
    with flood(as_machine(fleet), subjects.report("odd"), report):
        until(lambda: is_throttled(fleet, "report.odd"), what="the flood to be throttled")
        bob_is_served(fleet)


def test_a_flood_of_history_leaves_the_others_history_stored(fleet):
    with flood(as_machine(fleet), subjects.tail("odd", "fleet", "1-0", 1, "stdout"), b"x" * 2**20):
        bob_is_served(fleet)
        job = fleet.wait(fleet.submit("echo", "kept", on="gpu1"))

        def tail():
            with contextlib.suppress(FleetError):
                return fleet.call("log-tail", {"instance": job["instances"][0]["id"], "attempt": 1})

        assert base64.b64decode(until(tail)["data"]) == b"kept\n"


def test_a_flood_of_one_agent_leaves_it_heard_and_its_users_served(fleet):
    job = fleet.submit("sleep", "600", user="bob", on="gpu1", cpus=0.1)
    until(lambda: fleet.call("job", {"job": job})["state"] == "running")
    with flood(fleet.context("nosy"), subjects.agent("gpu1", "nosy", "status"), {}):
        until(lambda: "agent.gpu1.nosy.>" in fleet.log("agent", "gpu1"), what="the flood to be throttled")
        fleet.cli("exec", job, "--context", fleet.user_file("bob"), "--", "true")
        bob_is_served(fleet)
    assert fleet.call("machine", {"machine": "gpu1"})["state"] == "ready"


def test_a_flood_of_replays_leaves_the_others_replaying(fleet):
    info = f"$JS.API.STREAM.INFO.{TELEMETRY_STREAM}"

    async def replays():
        async with connect_async(fleet.context("bob")) as bob:
            with contextlib.suppress(nats.errors.Error):
                return await bob.client.jetstream().stream_info(TELEMETRY_STREAM)

    with flood(fleet.context("greedy"), info, b""):
        until(lambda: is_throttled(fleet, "consumer.greedy.>"), what="the flood to be throttled")
        until(lambda: finish(replays()))
        bob_is_served(fleet)
