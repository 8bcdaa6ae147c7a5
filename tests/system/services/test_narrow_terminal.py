"""What an admin and an edge engineer read at 80 columns, with names as long as real ones."""

import re

import pytest

from tests.support.fleet import Fleet, machine
from tests.support.window import Window
from tests.system.services.chat import serving

EDGE = "edge-berlin-01.lab"
MODEL = "Qwen/Qwen2.5-7B-Instruct"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    machines = [machine(EDGE, gpus=2, labels={"site": "edge", "city": "berlin"})]
    with Fleet(tmp_path_factory.mktemp("fleet"), machines, coordinators=1) as fleet:
        yield fleet


def window(fleet, *args):
    return Window(lambda **options: fleet.spawn(*args, env={"COLUMNS": None}, **options), rows=50)


def seen(fleet, *args):
    """The screen's words. No line may be longer than the screen, and no cell cut."""
    with window(fleet, *args) as shown:
        assert shown.status() == 0
        assert max(map(len, shown.raw.decode().splitlines())) <= 80 and "…" not in shown.text()
        return " ".join(shown.text().split())


def test_a_service_says_why_it_is_not_ready_and_then_where_it_is(fleet, chat):
    chat.switch("one.unready")
    flags = ["--model-id", MODEL, "--ready", "http:/health", "--env", f"SWITCHES={chat.switches}", "--wait"]
    with window(fleet, "service", "create", "chat", *flags, *serving("one")) as creating:
        creating.shows(r"HTTP\s+503")
        listed = seen(fleet, "service", "list")
        assert MODEL in listed and re.search(r"chat: \d+-0: its readiness check answers HTTP 503", listed)
        chat.switch("one.unready", on=False)
        assert creating.status() == 0
    (endpoint,) = chat.settled(1)
    assert seen(fleet, "service", "endpoints", "chat") == (
        f"chat serves {MODEL} ID ADDRESS READY STATE VERSION MACHINE "
        f"{endpoint['id']} {endpoint['address']} yes running 1 {EDGE}* * simulated"
    )
    in_a_pipe = chat.cli("endpoints").stdout.splitlines()[1].split()
    assert in_a_pipe[:4] == [endpoint["id"], "chat", MODEL, endpoint["address"]]


def test_a_drain_names_the_service_that_holds_it_up_and_outlasts_ctrl_c(fleet, chat):
    (instance,) = chat.create()["added"]
    with window(fleet, "machine", "drain", EDGE, "--wait") as draining:
        draining.shows("waiting for 1 instance")
        assert f"{instance} of chat" in draining.text() and "--deadline" in draining.text()
        draining.type("\x03")
        assert draining.status() == 130
        assert f"`gpufleet machine resume {EDGE}`" in draining.text()
    assert f"{EDGE} (simulated) drains, so its GPUs take no work" in seen(fleet, "gpus")
    fleet.call("machine-resume", {"machine": EDGE})


def test_scaling_by_hand_warns_of_autoscaling(fleet, chat):
    chat.create("--gpus", 1)
    fleet.call("service-autoscale", {"job": "chat", "autoscale": {"min": 1, "max": 2}})
    assert "autoscaling may undo this" in seen(fleet, "service", "scale", "chat", 1)


def test_the_admins_views_fit_and_hide_nothing(fleet):
    reason = "the fan is loud, and somebody has to look at it before the long runs start on Monday"
    assert reason in seen(fleet, "gpu", "quarantine", f"{EDGE}:1", "--reason", reason)
    assert "1 GPU quarantined" in seen(fleet, "machines")
    assert f"{EDGE}* 127.0.0.1 city=berlin site=edge" in seen(fleet, "machines", "--labels")
    assert reason in seen(fleet, "doctor")
    assert "no machine is in the pool 'defualt'" in seen(fleet, "pool", "set", "defualt", "idle_after=2h")
