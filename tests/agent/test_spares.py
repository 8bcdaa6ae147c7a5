"""A real scratch folder and cgroup v1 that pass from one attempt to the next."""

import math
import os
import subprocess
from pathlib import Path

import pytest

from edge_agent.keeper import cgroups, hierarchy, scratch, trees
from edge_agent.keeper.protocol import Task
from edge_agent.keeper.spares import Spares
from schemas.units import MIB
from tests.agent.test_isolation import CAN_CONFINE, CORES, HOG, IS_V2, OWN
from tests.support.waiting import until

on_v1 = pytest.mark.skipif(IS_V2 or not CAN_CONFINE, reason="needs root and cgroup v1")
LIMITS = {"memory": 64 * MIB, "cpus": None, "denied_minors": []}
ALL = set(CORES)


@pytest.fixture
def spares():
    spares = Spares(lambda _task: None)
    yield spares
    spares.expire(math.inf)


@pytest.fixture
def task(spares, tmp_path):
    """Makes an attempt that has been provided for. With `limits` it has a cgroup."""
    made = []

    def make(limits=None, owner="alice", account=None, cores=ALL):
        mark = trees.new_mark()
        task = Task(key="", incarnation="", note="", mark=mark, grace_s=0, limits=limits)
        task.launch, task.scratch = {"owner": owner, "account": account}, str(tmp_path / f"{mark:x}")
        task.cgroup = hierarchy.child(OWN, f"{mark:x}") if limits else {}
        made.append(task.cgroup)
        spares.provide(task, cores)
        return task

    yield make
    assert all(cgroups.remove(group) for group in made)


def after(script, task):
    enter = "".join(f"echo 0 > {door}; " for door in cgroups.doors(task.cgroup))
    subprocess.run(["sh", "-c", enter + script], check=False, capture_output=True)
    return task


def exists(task):
    return {os.path.isdir(directory) for directory in [task.scratch, *task.cgroup.values()]}


def test_an_empty_folder_is_renamed_for_the_next_task_or_removed_soon(spares, task, tmp_path):
    assert spares.keep(task(), ALL)
    second = task()
    assert list(tmp_path.iterdir()) == [Path(second.scratch)]
    assert spares.keep(second, ALL)
    spares.expire(math.inf)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("other", [{"owner": "bob"}, {"account": "nobody"}])
def test_nothing_passes_to_another_user_or_account(spares, task, other):
    assert spares.keep(first := task(), ALL)
    assert exists(task(**other)) == exists(first) == {True}


def swap_for_a_link(path):
    path.rmdir()
    (elsewhere := path.with_name("elsewhere")).mkdir(0o700)
    path.symlink_to(elsewhere)


@pytest.mark.parametrize(
    "use", [lambda path: (path / "left").touch(), lambda path: path.chmod(0o777), swap_for_a_link]
)
def test_a_folder_that_bears_traces_is_not_kept(spares, task, use):
    used = task()
    use(Path(used.scratch))
    assert not spares.keep(used, ALL)
    scratch.remove(used.scratch)
    until(lambda: not os.path.lexists(used.scratch))


@on_v1
@pytest.mark.parametrize("limits", [LIMITS, LIMITS | {"memory": 0}, LIMITS | {"cpus": 1.5}])
def test_the_next_attempt_gets_the_limits_and_no_counts(spares, task, limits):
    first = after("dd if=/dev/zero of=/dev/null bs=20M count=1", task(limits))
    assert cgroups.peak_bytes(first.cgroup) > 20 * MIB and cgroups.cpu_s(first.cgroup) > 0
    inode = os.stat(first.cgroup["memory"]).st_ino
    assert spares.keep(first, ALL)
    second = task(limits)
    assert (exists(first), exists(second), spares.held) == ({False}, {True}, {})
    assert os.stat(second.cgroup["memory"]).st_ino == inode
    assert cgroups.peak_bytes(second.cgroup) < 2 * MIB and cgroups.cpu_s(second.cgroup) == 0
    limit = int(Path(second.cgroup["memory"], "memory.limit_in_bytes").read_text())
    assert limit == limits["memory"] if limits["memory"] else limit > 2**62


@on_v1
def test_an_attempt_with_other_limits_gets_none_and_the_spare_is_removed(spares, task):
    assert spares.keep(first := after("true", task(LIMITS)), ALL)
    for limits in ({"memory": 0}, {"cpus": 1.0}, {"denied_minors": [1]}):
        task(LIMITS | limits)
    if len(CORES) > 1:
        task(LIMITS, cores={CORES[0]})
    assert exists(first) == {True}
    spares.expire(math.inf)
    assert exists(first) == {False}


@on_v1
def test_a_cgroup_that_bears_traces_is_not_kept(spares, task, tmp_path):
    def altered(controller, name, value):
        used = task(LIMITS)
        cgroups.write(f"{used.cgroup[controller]}/{name}", value)
        return used

    nested = after("true", task(LIMITS))
    os.mkdir(f"{nested.cgroup['freezer']}/container")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        for used in [
            after(HOG, task(LIMITS)),
            after(f"head -c 8M /dev/zero > {tmp_path}/x", task(LIMITS)),
            nested,
            altered("memory", "cgroup.procs", stranger.pid),
            altered("memory", "memory.limit_in_bytes", 32 * MIB),
            altered("memory", "memory.oom_control", 1),
            altered("cpu", "cpu.cfs_quota_us", 5000),
            *(altered("cpuset", "cpuset.cpus", core) for core in CORES[1:2]),
        ]:
            spares.keep(used, ALL)
            assert not any(spare.group for spare in spares.held.values())
