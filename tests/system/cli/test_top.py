"""`top` in a real pty, read through a terminal emulator, against a real fleet."""

import functools
import os
import signal

import psutil
import pytest

from tests.support.fleet import Fleet, machine
from tests.support.waiting import until
from tests.support.window import Window

NAME = "[red]train$(x)"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    machines = [machine("gpu1.lab", 2), machine("desk", 1, "NVIDIA GeForce RTX 4090", "24G")]
    with Fleet(tmp_path_factory.mktemp("fleet"), machines, coordinators=1) as fleet:
        fleet.task_pid(fleet.submit("sleep", 600, name=NAME, gpus="a100:1", user="vision"))
        fleet.submit("sleep", 600, name="pair", gpus="a100:2")
        yield fleet


def top(fleet, *args, **env):
    env = {"TERM": "xterm", "NO_COLOR": None, "PYTHONUTF8": "1"} | env
    return Window(functools.partial(fleet.spawn, "top", *args, env=env))


def test_a_user_watches_filters_resizes_and_quits(fleet):
    with top(fleet, "--context", fleet.user_file("vision")) as window:
        window.shows(r"gpu1\.lab\* +2 x a100.*\n +0 .*\d+% .*/80G .*vision \[red\]train\$\(x\) #1$")
        window.shows(r"pair +admin .* waiting for .*a100")
        window.shows(r"\* simulated +leader \S+")
        assert {cell.fg for cell in window.screen.buffer[0].values()} > {"default"}
        fleet.call("gpu-quarantine", {"machine": "desk", "index": 0, "reason": "loud fan"})
        window.shows("quarantined: loud fan")
        window.type("/4090\r")
        window.shows("desk", without=r"gpu1\.lab")
        window.type("\x1b")
        window.shows(r"gpu1\.lab", without="Filter")
        window.resize(140, 30)
        window.shows(r"A100-SXM4-80GB(.*\n)+ q quit.*\Z")
        window.type("4")
        window.shows(r"1 +\[red\]train\S+ +vision +1 .*gpu1\.lab\*")
        window.type("q")
        assert window.status() == 0 and window.is_as_found()


@pytest.mark.parametrize(("how", "status"), [("\x03", 130), (signal.SIGTERM, 143)])
def test_the_terminal_is_put_back_on_suspension_and_at_the_end(fleet, how, status):
    with top(fleet) as window:
        window.shows("q quit")
        assert not window.is_as_found()
        window.type("\x1a")
        until(lambda: window.text() and psutil.Process(window.process.pid).status() == psutil.STATUS_STOPPED)
        assert window.is_as_found()
        window.screen.reset()
        os.kill(window.process.pid, signal.SIGCONT)
        window.shows("q quit")
        window.type(how) if isinstance(how, str) else window.process.send_signal(how)
        assert window.status() == status and window.is_as_found() and b"Traceback" not in window.raw


def test_a_plain_terminal_gets_ascii_without_colour_and_closing_it_ends_top(fleet):
    with top(fleet, NO_COLOR="1", PYTHONIOENCODING="ascii") as window:
        window.shows(r"Held +#+\.+ 1/3(.*\n)+ q quit")
        assert window.raw.isascii()
        assert {cell.fg for row in window.screen.buffer.values() for cell in row.values()} == {"default"}
        window.hang_up()
        assert window.process.wait(30) == 129


def test_a_pipe_gets_every_row_once_as_plain_text(fleet):
    shown = fleet.cli("top", "a100").stdout
    assert NAME in shown and "waiting for" in shown and "desk" not in shown and "\x1b" not in shown
    refused = fleet.cli("top", "--view", "nodes", check=False)
    assert refused.returncode == 2 and "gpus, machines, map" in refused.stderr


def test_the_loss_of_the_leader_shows_and_so_does_its_return(fleet):
    with top(fleet) as window:
        window.shows("vision")
        fleet.kill("coordinator", how=signal.SIGTERM)
        window.shows(r"no leader answers.*\n STALE for \d+s: no coordinator leads(.*\n)+.*vision")
        fleet.up()
        window.shows(r"leader \S+ +epoch", without="STALE")
