"""A real fleet of two machines with two GPUs each, which the tests of a module share."""

import pytest

from tests.support.fleet import Fleet, machine
from tests.system.services.chat import Chat


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    machines = [machine("gpu1", gpus=2), machine("gpu2", gpus=2)]
    with Fleet(
        tmp_path_factory.mktemp("fleet"), machines, env={"GPUFLEET_COORDINATOR_LEAVE_DELAY": "1s"}
    ) as fleet:
        yield fleet


@pytest.fixture
def start(fleet):
    """Starts commands that are ended when the test is over."""
    started = []

    def start(*args):
        started.append(fleet.spawn(*args))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def chat(fleet, tmp_path):
    yield Chat(fleet, tmp_path)
    fleet.stop_all()
