"""A real fleet for each module, and a connection to it for each test."""

import pytest

import gpufleet
from tests.support.fleet import Fleet, machine


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with Fleet(
        tmp_path_factory.mktemp("fleet"), [machine(), machine("spare", gpus=0)], coordinators=1
    ) as local:
        yield local


@pytest.fixture
def notices():
    return []


@pytest.fixture
def fleet(local, notices, tmp_path, monkeypatch):
    """It is found as the command finds it. Every job is ended when the test is over."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUFLEET_CONTEXT", str(local.context_file))
    with gpufleet.connect(on_notice=notices.append) as fleet:
        yield fleet
    for job in local.items("jobs"):
        local.call("stop", {"job": job["id"]})
        local.wait(job["id"])
