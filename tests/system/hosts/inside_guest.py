"""Run by test_cgroup_v2.py inside its virtual machine, whose accounts, units and devices they change."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import pytest_asyncio

from gpufleet.edge_agent.keeper.podman import PODMAN
from tests.support import waiting
from tests.support.fleet import running
from tests.support.leader import Leader
from tests.support.nvml import Card, Nvml
from tests.support.podman import IMAGE, image_tar
from tests.support.servers import NatsServer

MIB = 2**20
PATIENCE_S = 240.0  # an emulated machine is slow
ACCOUNT = os.environ["ACCOUNT"]
IS_ROOT = os.geteuid() == 0
KEEPER = "import sys; from gpufleet.edge_agent.keeper.main import main; sys.exit(main(sys.argv[1]))"
OPEN_EACH = "for n in 0 1; do cat /dev/nvidia$n 2>&1; done; true"

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module", autouse=True)
def _patience():
    with pytest.MonkeyPatch.context() as patch:
        for wait in (waiting.until, waiting.eventually):
            patch.setattr(wait, "__defaults__", (PATIENCE_S, None))
        yield


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def leader(tmp_path_factory):
    """The keeper has a delegated unit of its own. It and the agent run as whoever runs these tests."""
    folder = tmp_path_factory.mktemp("host")
    nvml = Nvml(folder / "nvml", [Card(), Card()])
    with NatsServer(tmp_path_factory.mktemp("nats")) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", nvml.environment["LD_LIBRARY_PATH"])
        settings = {"simulate": None, "start_keeper": False, "run_as_agent": False}
        leader = Leader(server, folder, default_account=ACCOUNT, **settings)
        unit = [f"--unit=keeper-{os.geteuid()}", f"--uid={os.geteuid()}", "--property=Delegate=yes"]
        unit += ["--property=OOMPolicy=continue"]
        keeper = [sys.executable, "-c", KEEPER, leader.state_dir]
        subprocess.run(["sudo", "systemd-run", *unit, *keeper], check=True)
        await waiting.eventually((leader.state_dir / "keeper.sock").exists)
        async with leader:
            yield leader


def cgroup_of(pid):
    return Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::"))


async def first_line(leader, key):
    return await waiting.eventually(lambda: key in leader.report.attempts) and await leader.output(key)


async def test_the_machine_says_what_it_enforces(leader):
    await waiting.eventually(lambda: leader.inventory.isolation.mechanism == "cgroup v2")
    for_root = {"devices", "accounts"} if IS_ROOT else set()
    assert (
        set(leader.inventory.isolation.enforced)
        == {"memory", "cpu", "cores", "processes", "forks"} | for_root
    )
    assert await leader.run("id -un") == f"{ACCOUNT}\n"


async def test_memory_is_limited(leader):
    ending = await leader.ending(await leader.place("tail", "/dev/zero", booking={"memory": 32 * MIB}))
    assert ending.cause == "out_of_memory" and "its limit of 32" in ending.reason


async def test_cpu_time_is_capped(leader):
    key = await leader.shell("echo $$; while :; do :; done", cpu_limit=0.1)
    group = cgroup_of(int(await first_line(leader, key)))

    def after_enough_periods():
        stat = {name: int(n) for name, n in map(str.split, (group / "cpu.stat").read_text().splitlines())}
        return stat["nr_periods"] >= 40 and stat

    stat = await waiting.eventually(after_enough_periods)
    assert stat["nr_throttled"] > 0 and stat["usage_usec"] / (stat["nr_periods"] * 100_000) < 0.2
    await leader.stop(key)
    await leader.ending(key)


async def test_a_pinned_task_cannot_leave_its_core(leader):
    script = "taskset -c 0,1 grep Cpus_allowed_list /proc/self/status"
    assert (await leader.run(script, booking={"pieces": 100, "cores": ((1, 100),)})).split()[1] == "1"


async def test_only_root_can_close_the_gpus_that_are_not_booked(leader):
    other, booked = (await leader.run(OPEN_EACH, gpus=[1])).splitlines()
    assert "No such device" in booked  # so it reached the place of the driver
    assert ("Operation not permitted" if IS_ROOT else "No such device") in other


async def test_an_attempt_ends_with_its_whole_tree(leader):
    hide = "setsid bash -c 'ulimit -Sx 1; trap \"\" TERM; echo $$; exec sleep 600'"  # without its mark
    key = await leader.shell(f"({hide} &); exec sleep 600", stop_grace_s=0.5)
    group = cgroup_of(hidden := int(await first_line(leader, key)))
    await leader.stop(key)
    await leader.ending(key)
    assert not running(hidden) and not group.exists()


async def test_a_rootless_container_stays_in_its_attempts_cgroup(leader, tmp_path):
    """The account has a systemd of its own here, to which podman would like to move."""
    sudo = ["sudo", "-u", ACCOUNT, "-i"]
    command, image = (
        [*sudo, *PODMAN, "import", "-q", "-", IMAGE],
        await asyncio.to_thread(image_tar, tmp_path),
    )
    await asyncio.to_thread(
        subprocess.run, command, input=image, check=True
    )  # or NATS would drop us meanwhile
    key = await leader.shell("echo up; sleep 600", image=IMAGE, booking={"memory": 300 * MIB})
    assert await waiting.eventually(lambda: first_line(leader, key)) == "up\n"
    below = psutil.Process(leader.keeper_pid()).children(recursive=True)
    (group,) = {cgroup_of(each.pid) for each in below if each.name() != "gpufleet-parent"}
    assert (group / "memory.max").read_text() == f"{300 * MIB}\n"
    await leader.stop(key)
    assert (await leader.ending(key)).exit_code == 143
