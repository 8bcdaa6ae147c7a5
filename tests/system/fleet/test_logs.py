"""The tail that outlives a machine."""

import base64
import shutil

import pytest

from gpufleet.bus import subjects
from gpufleet.bus.connection import close, connect
from gpufleet.bus.context import load_context
from gpufleet.local.directory import Directory
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.tails import TAIL_BYTES
from tests.support.fleet import Fleet
from tests.support.waiting import finish, until

NUMBERS = "".join(f"{number}\n" for number in range(1, 20001))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("logs"), coordinators=1) as fleet:
        yield fleet


def stored(fleet, job, user="admin", **request):
    try:
        return fleet.call("log-tail", {"instance": f"{job}-0", "attempt": 1} | request, user)
    except FleetError as error:
        if error.code != "not_found":
            raise
        return None


def ended_with_tail(fleet, *command, user="admin"):
    job = fleet.submit(*command, user=user)
    until(lambda: (tail := stored(fleet, job)) and tail["ended"])
    return job


def test_a_tail_reaches_only_its_owner_and_admins_and_an_empty_stream_has_none(fleet):
    job = ended_with_tail(fleet, "seq", 20000, user="ana")
    tail = stored(fleet, job, "ana")
    assert base64.b64decode(tail["data"]).decode() == NUMBERS[-TAIL_BYTES:] == NUMBERS[tail["offset"] :]
    assert stored(fleet, job, stream="stderr") is None
    with pytest.raises(FleetError) as refusal:
        stored(fleet, job, "ben")
    assert refusal.value.code == "forbidden"


def test_a_machine_that_stores_junk_as_its_tail_has_no_tail(fleet):
    job = ended_with_tail(fleet, "echo", "real")
    (folder,) = fleet.state_dir().glob("logs/*")

    async def publish_junk():
        context = load_context(Directory(fleet.dir).folder("agent", "gpu1") / "context.json")
        client = await connect(context, "junk")
        for junk in (b"\xc1", b'{"error": {}}'):
            await client.request(subjects.tail("gpu1", folder.name, f"{job}-0", 1, "stdout"), junk, 10)
        await close(client)

    assert base64.b64decode(stored(fleet, job)["data"]) == b"real\n"
    finish(publish_junk())
    assert stored(fleet, job) is None


def test_logs_gives_the_tail_once_the_machine_has_cleaned_up(fleet):
    job = ended_with_tail(fleet, "seq", 20000)
    assert fleet.cli("logs", job).stdout == NUMBERS
    shutil.rmtree(next(fleet.state_dir().glob(f"logs/*/{job}-0")))
    done = fleet.cli("logs", job, "--tail", 2)
    assert done.stdout == "19999\n20000\n"
    assert "only the stored tail" in done.stderr


def test_logs_gives_the_tail_of_a_machine_that_is_silent_and_then_removed(fleet):
    job = fleet.submit("sh", "-c", "echo loss 0.3; echo warning >&2; sleep 600")
    until(lambda: stored(fleet, job) and stored(fleet, job, stream="stderr"))
    fleet.kill("agent")
    until(lambda: fleet.call("machine", {"machine": "gpu1"})["state"] == "silent")
    silent = fleet.cli("logs", job)
    fleet.call("machine-remove", {"machine": "gpu1"})
    removed = fleet.cli("logs", job, "--follow")
    for done, why in [(silent, "does not answer"), (removed, "was removed")]:
        assert done.stdout == "loss 0.3\n"
        assert all(
            words in done.stderr for words in ("warning\n", "only the stored tail", "may have written", why)
        )
