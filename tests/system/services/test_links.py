"""Services on a machine that loses its link to the fleet."""

import re

import pytest

from tests.support.fleet import Fleet, machine, running
from tests.support.link import Link
from tests.support.reboot import reboot
from tests.support.waiting import until
from tests.system.services.chat import answer, column, get, serving


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    settings = {"SILENT_AFTER": "4s", "REPLACE_AFTER": "1s", "LEAVE_DELAY": "0s"}
    env = {f"GPUFLEET_COORDINATOR_{key}": value for key, value in settings.items()}
    # With a third machine, one that is late with a report does not make the silent ones a majority.
    machines = [machine(name, gpus=2) for name in ("edge", "rack1", "rack2")]
    with Fleet(tmp_path_factory.mktemp("fleet"), machines, coordinators=1, env=env) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def link(fleet):
    with Link(fleet, "edge") as link:
        yield link


@pytest.fixture(autouse=True)
def _healed(link, chat):
    until(lambda: is_ready(chat.fleet))
    yield
    link.heal()


def is_ready(fleet):
    return fleet.call("machine", {"machine": "edge"})["state"] == "ready"


def cut(fleet, link):
    link.cut()
    until(lambda: not is_ready(fleet))


def test_a_replica_that_missed_an_update_converges_on_return(fleet, chat, link):
    chat.create("--gpus", 1, "--strategy", "each", "--count", 1, "--on", "edge", "--on", "rack1")
    (far,) = [each for each in chat.settled(2) if each["machine"] == "edge"]
    cut(fleet, link)
    done = chat.cli("update", *serving("two"))
    assert f"deferred until their silent machines return: {far['id']}" in done.stderr
    assert get(far)["word"] == "one"
    shown = fleet.cli("job", "chat").stdout
    assert re.search(r"unknown +no +1 .* edge\*", shown) and re.search(r"running +yes +2 .* rack1\*", shown)
    link.heal()
    until(lambda: column(chat.endpoints(), "version") == [2, 2])
    assert chat.words(2) == ["two", "two"]
    assert sorted(column(chat.ready(), "machine")) == ["edge", "rack1"]


def test_a_silent_machines_instance_is_replaced_and_stops_on_its_return(fleet, chat, link):
    for name in ("rack1", "rack2"):
        fleet.call("machine-drain", {"machine": name})
    chat.create("--gpus", 1)
    for name in ("rack1", "rack2"):
        fleet.call("machine-resume", {"machine": name})
    (far,) = chat.settled(1)
    assert far["machine"] == "edge"
    pid = get(far)["pid"]
    cut(fleet, link)
    (near,) = until(chat.ready)
    assert near["machine"] != "edge" and get(near)["pid"] != pid
    assert get(far)["pid"] == pid
    link.heal()
    assert chat.settled(1) == [near]
    assert not running(pid)


def test_after_a_reboot_with_no_uplink_services_come_back_and_tasks_do_not(fleet, chat, link, tmp_path):
    runs = tmp_path / "runs"
    task = fleet.submit("sh", "-c", 'echo ran >> "$0"; exec sleep 600', runs, on=["edge"])
    chat.create("--gpus", 1, "--on", "edge")
    (far,) = chat.settled(1)
    pid = get(far)["pid"]
    until(runs.exists)
    link.cut()
    fleet.kill("agent", "edge")
    fleet.kill("keeper", "edge")
    reboot(fleet.state_dir("edge"))
    assert not running(pid)
    link.start_agent()
    revived = until(lambda: answer(far))["pid"]
    link.heal()
    assert fleet.wait(task)["instances"][0]["cause"] == "lost"
    assert runs.read_text() == "ran\n"
    assert chat.settled(1) == [far]
    assert get(far)["pid"] == revived
    assert column(fleet.job("chat")["instances"], "attempt") == [2]
