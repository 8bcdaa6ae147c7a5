"""`down` when a keeper dies instead of ending its tasks."""

import os
import signal

import pytest

from tests.support.fleet import machine, running
from tests.support.waiting import until

# It notes a SIGTERM, and runs on.
SCRIPT = """trap 'touch "$0"' TERM; touch "$0.ready"; while :; do sleep 0.05; done"""


@pytest.mark.slow
def test_down_ends_the_tasks_of_a_keeper_that_dies_on_the_way(make_fleet, tmp_path):
    fleet = make_fleet([machine()], coordinators=1).up()
    task = fleet.task_pid(fleet.submit("sh", "-c", SCRIPT, asked := tmp_path / "asked"))
    until((tmp_path / "asked.ready").exists)
    keeper = fleet.pid("keeper")
    with fleet.spawn("down", "--dir", fleet.dir) as down:
        until(asked.exists)
        os.kill(keeper, signal.SIGKILL)
        said, complaint = down.communicate(timeout=120)
        assert down.returncode == 0 and "is down" in said, complaint
    assert not running(task) and fleet.leftovers() == []
