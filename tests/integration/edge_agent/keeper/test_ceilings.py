"""Tasks that take all the memory or processes that they can, on a machine that is a small cgroup."""

import configparser
import os
import signal
import sys

import pytest

from gpufleet.edge_agent.keeper.isolation import cgroups, hierarchy
from gpufleet.edge_agent.keeper.isolation.enforcement import fork_ceiling, memory_ceiling
from gpufleet.edge_agent.keeper.outcomes import with_refused_forks
from gpufleet.edge_agent.keeper.processes import trees
from gpufleet.schemas.units import MIB
from tests.integration.edge_agent.keeper.test_isolation import (
    IS_V2,
    OWN,
    Wrapped,
    cgroup_of,
    confined,
    eventually,
    started,
)
from tests.support.checkout import CHECKOUT
from tests.support.fleet import running
from tests.support.waiting import until

MACHINE_BYTES, MACHINE_FORKS = 1536 * MIB, 200
# Both end by themselves, should the limits fail. Each of the hog's processes is smaller than its neighbour.
HOG = """
import os, time
for _ in range(45):
    if not os.fork():
        held = b"x" * 40 * 2**20
        time.sleep(20)
        os._exit(0)
os.wait()
os._exit(1)
"""
FORKER = """
import os, time
for count in range(1, 400):
    try:
        if not os.fork():
            time.sleep(600)
    except BlockingIOError:
        break
print(f"{os.getpid()} {count}", flush=True)
time.sleep(600)
"""


def test_the_ceilings_are_generous_and_never_the_whole_machine():
    assert memory_ceiling(2**40) == 2**40 - 2**31
    assert memory_ceiling(2**32) == 2**32 - 2**29
    assert [fork_ceiling(2**22, cores) for cores in (2, 128)] == [8192, 65536]
    assert fork_ceiling(32768, 128) == 16384


@pytest.fixture
def small_machine():
    group = hierarchy.child({name: OWN[name] for name in ("memory", "pids")}, "test.0", trees.new_mark())
    cgroups.make(group)
    try:
        cgroups.limit_memory(group, MACHINE_BYTES)
        cgroups.limit_forks(group, MACHINE_FORKS)
        yield group
    finally:
        cgroups.kill(group)
        until(lambda: cgroups.remove(group))


@confined
@pytest.mark.skipif(IS_V2, reason="on v2 the agent cannot share a cgroup with its keeper")
async def test_a_greedy_task_harms_only_itself(nats_server, tmp_path, small_machine):
    leader = Wrapped(nats_server, tmp_path)
    enter = "".join(f"echo 0 > {door}; " for door in cgroups.join_files(small_machine))
    leader.wrapper = ["sh", "-ec", enter + 'exec "$@"', "sh"]
    async with leader:
        holds = "import os, time; held = b'x' * 2**26; print(os.getpid(), flush=True); time.sleep(600)"
        _, neighbour = await started(leader, f'exec {sys.executable} -S -c "{holds}"')
        daemons = [leader.agent.pid, leader.keeper_pid()]

        ending = await leader.ending(await leader.place(sys.executable, "-S", "-c", HOG))
        assert ending.cause == "out_of_memory" and "it had no limit" in ending.reason
        assert all(map(running, [neighbour, *daemons]))

        forker = await leader.place(sys.executable, "-S", "-c", FORKER)
        pid, count = map(int, (await eventually(lambda: leader.output(forker))).split())
        assert count == MACHINE_FORKS // 2
        assert cgroup_of(pid)["cpu"] != cgroup_of(neighbour)["cpu"]
        assert await leader.run("echo room | cat") == "room\n"
        failure = {"cause": "exited", "exit_code": 1, "reason": "exited with code 1"}
        assert "limit of 100 processes" in with_refused_forks(failure, cgroup_of(pid))["reason"]
        assert with_refused_forks(failure, cgroup_of(neighbour)) == failure
        os.kill(pid, signal.SIGKILL)
        assert "limit of 100 processes" in (await leader.ending(forker)).reason


def test_the_units_spare_the_daemons_and_allow_what_tasks_need():
    def settings(name):
        text = (CHECKOUT / f"deploy/ansible/roles/agent/templates/gpufleet-{name}.service.j2").read_text()
        unit = configparser.ConfigParser(interpolation=None, strict=False, comment_prefixes=("#", "{%"))
        unit.read_string(text)
        return unit["Service"]

    keeper = settings("keeper")
    assert int(settings("agent")["OOMScoreAdjust"]) < 0 and int(keeper["OOMScoreAdjust"]) < 0
    assert (keeper["OOMPolicy"], keeper["TasksMax"], keeper["Delegate"]) == ("continue", "infinity", "yes")
    hard = [keeper[f"Limit{name}"].rpartition(":")[2] for name in ("MEMLOCK", "STACK", "NOFILE")]
    assert hard == ["infinity", "infinity", "1048576"]
