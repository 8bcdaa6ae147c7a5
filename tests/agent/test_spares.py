"""A real cgroup v1 that passes from one attempt to the next."""

import math
import os
import subprocess
import uuid
from pathlib import Path

import pytest

from edge_agent.keeper import cgroups, hierarchy, isolation
from edge_agent.keeper.protocol import Task
from edge_agent.keeper.spares import Spares
from schemas.units import MIB
from tests.agent.test_isolation import CAN_CONFINE, CORES, HOG, IS_V2, OWN

pytestmark = pytest.mark.skipif(IS_V2 or not CAN_CONFINE, reason="needs root and cgroup v1")
LIMITS = {"memory": 64 * MIB, "cpus": None, "denied_minors": []}
ALL = set(CORES)


@pytest.fixture
def task():
    made = []

    def make(**limits):
        group = hierarchy.child(OWN, uuid.uuid4().hex)
        made.append(group)
        return Task(key="", incarnation="", note="", mark=0, grace_s=0, cgroup=group, limits=LIMITS | limits)

    yield make
    assert all(cgroups.remove(group) for group in made)


def after(script, task):
    isolation.build(task.cgroup, task.limits, ALL)
    enter = "".join(f"echo 0 > {door}; " for door in cgroups.doors(task.cgroup))
    subprocess.run(["sh", "-c", enter + script], check=False, capture_output=True)
    return task


def exists(task):
    return {os.path.isdir(directory) for directory in task.cgroup.values()}


def test_the_next_attempt_gets_the_limits_and_no_counts(task):
    spares, first, second = Spares(), after("dd if=/dev/zero of=/dev/null bs=20M count=1", task()), task()
    assert cgroups.peak_bytes(first.cgroup) > 20 * MIB and cgroups.cpu_s(first.cgroup) > 0
    assert spares.keep(first, ALL) and spares.give(second, ALL)
    assert (exists(first), exists(second)) == ({False}, {True})
    assert cgroups.peak_bytes(second.cgroup) < 2 * MIB and cgroups.cpu_s(second.cgroup) == 0
    assert int(Path(second.cgroup["memory"], "memory.limit_in_bytes").read_text()) == 64 * MIB
    assert not spares.give(task(), ALL)


def test_an_attempt_with_other_limits_gets_none_and_the_spare_is_removed(task):
    spares, first = Spares(), after("true", task())
    assert spares.keep(first, ALL)
    for limits in ({"memory": 0}, {"cpus": 1.0}, {"denied_minors": [1]}):
        assert not spares.give(task(**limits), ALL)
    assert not spares.give(task(), ALL | {max(CORES) + 1})
    spares.expire(math.inf)
    assert exists(first) == {False}


def test_one_that_bears_traces_is_not_kept(task, tmp_path):
    nested = after("true", task())
    os.mkdir(f"{nested.cgroup['freezer']}/container")
    occupied = after("true", task())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        cgroups.write(f"{occupied.cgroup['memory']}/cgroup.procs", stranger.pid)
        for used in (
            after(HOG, task()),
            after(f"head -c 8M /dev/zero > {tmp_path}/x", task()),
            nested,
            occupied,
        ):
            assert not Spares().keep(used, ALL)
