"""A fleet of two machines, which the tests of a module share."""

import pytest

from tests.support.fleet import Fleet, machine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    env = {"GPUFLEET_COORDINATOR_SILENT_AFTER": "3s"}
    with Fleet(tmp_path_factory.mktemp("fleet"), [machine("gpu1"), machine("gpu2")], 1, env) as fleet:
        yield fleet
