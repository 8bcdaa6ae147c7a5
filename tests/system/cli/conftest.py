"""A real fleet, which the tests of a module share."""

import pytest

from tests.support.fleet import Fleet, machine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), [machine("gpu1.lab")]) as fleet:
        yield fleet


@pytest.fixture
def start(fleet):
    """Starts commands that are ended, with every job, when the test is over."""
    started = []

    def start(*args, **options):
        started.append(fleet.spawn(*args, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
    fleet.stop_all()
