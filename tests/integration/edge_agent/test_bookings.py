"""Ports, interfaces, pinned cores and time limits, on a real agent and keeper."""

import os
import signal
import socket
import sys

import psutil
import pytest

from gpufleet.edge_agent.host import network
from gpufleet.edge_agent.keeper.isolation import core_sets
from gpufleet.edge_agent.keeper.protocol import Task
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.config import AgentConfig
from gpufleet.schemas.inputs.reader import read
from gpufleet.schemas.messages.link import BATCH, Rendezvous
from tests.support.fleet import running
from tests.support.leader import NAME, Leader
from tests.support.waiting import eventually

CORES = sorted(os.sched_getaffinity(0))
SHOW_CORES = 'import os; os.write(1, b"%a\\n" % sorted(os.sched_getaffinity(0)))'
FAMILY = """
import os, subprocess, threading, time
threading.Thread(target=time.sleep, args=[600]).start()
orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
print("%d %d %d" % (os.getpid(), subprocess.Popen(["sleep", "600"]).pid, int(orphan)), flush=True)
"""


async def test_a_taken_port_is_refused_or_fails_the_start_if_the_user_chose_it(leader):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        booked = await leader.ending(await leader.shell("true", booking={"port": port}))
        fixed = await leader.ending(await leader.shell("true", booking={"port": port}, fixed_port=True))
    assert (booked.cause, fixed.cause) == ("refused", "start_failed")
    assert f"port {port} is in use" in fixed.reason
    assert await leader.run("echo $PORT {port}", booking={"port": port}) == f"{port} {port}\n"


@pytest.mark.parametrize(
    "settings, address, interface",
    [
        ({}, "127.0.0.1", "lo"),
        ({"address": "localhost"}, "localhost", "lo"),
        ({"address": "192.0.2.7"}, "192.0.2.7", ""),
        ({"address": "192.0.2.7", "interface": "lo"}, "192.0.2.7", "lo"),
    ],
)
async def test_settings_reach_the_inventory_and_a_rank(nats_server, tmp_path, settings, address, interface):
    async with Leader(nats_server, tmp_path, ports=(21000, 21009), max_shared_cores=1, **settings) as leader:
        found = leader.inventory
        assert (found.address, found.ports, found.max_shared_cores) == (address, (21000, 21009), 1)
        gang = Rendezvous(address="127.0.0.1", port=21000, peers={NAME: ()})
        assert await leader.run("echo $GLOO_SOCKET_IFNAME", rendezvous=gang) == f"{interface}\n"


def test_an_interface_gives_the_address_and_must_exist():
    assert network.configured_address(AgentConfig(interface="lo")) == "127.0.0.1"
    with pytest.raises(FleetError, match=r"no network interface 'absent0'.* lo"):
        network.configured_address(AgentConfig(interface="absent0"))


def test_ports_are_a_range():
    assert read(AgentConfig, {"ports": "21000-21009"}).ports == (21000, 21009)
    for bad in ["9-8", "0-5", "1-65536", "21000", 5, [1, 2, 3]]:
        with pytest.raises(FleetError, match=r"ports: .*FIRST-LAST"):
            read(AgentConfig, {"ports": bad})


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
async def test_unpinned_tasks_make_way_for_a_whole_pin_and_come_back(leader):
    pids = list(map(int, (await leader.output(await leader.place(sys.executable, "-c", FAMILY))).split()))
    threads = [thread.id for pid in pids for thread in psutil.Process(pid).threads()]
    assert len(threads) == 4

    def all_on(cores):
        return all(sorted(os.sched_getaffinity(thread)) == cores for thread in threads)

    async def starts_on(**booking):
        key = await leader.shell(f"{sys.executable} -c '{SHOW_CORES}'; exec sleep 600", booking=booking)
        return key, await leader.output(key)

    assert (await starts_on(cores=((1, 50),)))[1] == f"{CORES[1:2]}\n"
    assert all_on(CORES)
    pinned, shown = await starts_on(cores=((len(CORES), 100),))
    assert shown == f"{CORES[:1]}\n"
    assert all_on(CORES[1:])
    await leader.signal_keeper(signal.SIGKILL)
    assert (await starts_on())[1] == f"{CORES[1:]}\n"
    await leader.stop(pinned)
    await eventually(lambda: all_on(CORES), what="the core to be given back")


def test_unpinned_tasks_are_never_left_without_a_core():
    task = Task(key="k", incarnation="i", note="", mark=1, grace_s=1, whole_cores=[0, 1])
    assert core_sets.open_cores({0, 1}, [task]) == {0, 1}


async def test_a_time_limit_needs_no_agent_and_a_polite_exit_is_no_success(leader):
    polite = await leader.shell("trap 'exit 0' TERM; echo $$; sleep 600 & wait", time_limit_s=2)
    pid = int(await leader.output(polite))
    leader.kill_agent()
    await eventually(lambda: not running(pid), what="the time limit")
    await leader.start_agent()
    ending = await leader.ending(polite)
    assert (ending.cause, ending.exit_code) == ("time_limit", 0)
    assert ending.reason == "reached its time limit of 2s"
    assert await leader.run("echo in time", time_limit_s=3e9) == "in time\n"


@pytest.mark.parametrize("journal_lost", [False, True])
async def test_a_time_limit_outlives_the_keeper_and_ends_in_a_kill(leader, journal_lost):
    script = "trap 'echo warned' TERM; echo $$; while :; do sleep 0.1; done"
    key = await leader.shell(script, time_limit_s=2, stop_grace_s=1)
    pid = int(await leader.output(key))
    started_at = await eventually(lambda: (seen := leader.report.attempts.get(key)) and seen.started_at)
    if journal_lost:
        (leader.state_dir / "keeper.journal").unlink()
    await leader.signal_keeper(signal.SIGKILL)
    ending = await leader.ending(key)
    assert ending.cause == "time_limit" and not running(pid)
    assert ending.at - started_at > 2.5
    assert "warned" in await leader.output(key)


async def test_a_later_set_lowers_or_raises_the_time_limit(leader):
    assert BATCH in leader.inventory.abilities
    lowered = await leader.shell("echo up; sleep 600", time_limit_s=600)
    raised = await leader.shell("echo up; sleep 600", time_limit_s=2)
    await leader.change(raised, time_limit_s=3)
    await leader.output(lowered)
    await leader.change(lowered, time_limit_s=1)
    assert (await leader.ending(lowered)).reason == "reached its time limit of 1s"
    assert (await leader.ending(raised)).reason == "reached its time limit of 3s"


async def test_a_stop_that_came_before_the_time_limit_keeps_its_cause(leader):
    key = await leader.shell("trap '' TERM; echo up; sleep 600", time_limit_s=2, stop_grace_s=2.5)
    await leader.output(key)
    await leader.stop(key)
    assert (await leader.ending(key)).cause == "signalled"
