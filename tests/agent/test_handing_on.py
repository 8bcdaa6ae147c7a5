"""What a real keeper lets pass from one attempt to the next, when it keeps its spares for long."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from edge_agent.journal import read_table
from schemas.units import MIB
from tests.agent.leader import Leader
from tests.agent.test_isolation import CAN_CONFINE, IS_V2, OWN, ROOT, cgroup_of
from tests.support.waiting import eventually

KEEPER = """
import sys
from edge_agent.keeper import spares
spares.KEPT_S = 600
from edge_agent.keeper.main import main
main(sys.argv[1])
"""
on_v1 = pytest.mark.skipif(IS_V2 or not CAN_CONFINE, reason="needs root and cgroup v1")
MEMORY = f"{OWN.get('memory')}/$(basename $(grep :memory: /proc/self/cgroup))"


@pytest.fixture
async def leader(nats_server, tmp_path, request):
    leader = Leader(nats_server, tmp_path, **getattr(request, "param", {}))
    keeper = subprocess.Popen([sys.executable, "-c", KEEPER, leader.state_dir], cwd=ROOT)
    try:
        await eventually(leader.keeper_pid)
        async with leader:
            yield leader
    finally:
        keeper.terminate()
        keeper.wait()


@pytest.mark.parametrize("leader", [{"isolation": "off"}], indirect=True)
async def test_a_process_that_escaped_does_not_find_itself_in_the_next_folder(leader):
    gone = leader.folder / "gone"
    escape = f"setsid bash -c 'ulimit -x 5; echo $$; touch {gone}; exec sleep 600' &"
    pid = int(await leader.run(f"{escape} until [ -e {gone} ]; do sleep 0.01; done"))
    try:
        assert await leader.run(f"touch secret; ls /proc/{pid}/cwd/") == ""
    finally:
        os.kill(pid, signal.SIGKILL)


@on_v1
async def test_a_limit_that_a_task_gave_itself_ends_with_it(leader):
    await leader.run(f"echo {32 * MIB} > {MEMORY}/memory.limit_in_bytes", booking={"memory": 64 * MIB})
    limit = await leader.run(f"cat {MEMORY}/memory.limit_in_bytes", booking={"memory": 64 * MIB})
    assert int(limit) == 64 * MIB


async def test_the_next_keeper_removes_the_spares_of_one_that_was_killed(leader):
    key = await leader.shell("echo $$ $PWD; exec sleep 600")
    pid, folder = (await leader.output(key)).split()
    left = [folder, *set(cgroup_of(pid).values()) - set(cgroup_of(leader.keeper_pid()).values())]
    os.kill(int(pid), signal.SIGKILL)
    await leader.ending(key)
    await leader.drop(key)
    await leader.run("true", workdir="/", user="bob", booking={"memory": 64 * MIB})  # after the `forget`
    assert Path(folder).exists()
    await leader.signal_keeper(signal.SIGKILL)
    await eventually(lambda: key not in read_table(leader.state_dir / "keeper.journal")[0])
    await leader.run("true")
    assert not any(map(os.path.exists, left))
