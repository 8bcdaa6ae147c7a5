"""Fixtures for all tests. Of the user's own files they touch only the cache of server programs."""

import contextlib
import os
import signal

import pytest

from tests.support.fleet import Fleet
from tests.support.servers import EtcdServer, NatsServer
from tests.support.tools import pytest_runtest_makereport, pytest_terminal_summary  # noqa: F401

# A shell starts a background command with Ctrl-C ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for key in [key for key in os.environ if key.startswith(("GPUFLEET_", "NATS_"))]:
            patch.delenv(key)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture
def nats_server(tmp_path_factory):
    with NatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture
def etcd_server(tmp_path_factory):
    with EtcdServer(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture
def make_fleet(tmp_path_factory):
    """Makes fleets that are not up yet, and cleans up after them. It takes the arguments of `Fleet`."""
    with contextlib.ExitStack() as stack:

        def make(*args, **options):
            fleet = Fleet(tmp_path_factory.mktemp("fleet"), *args, **options)
            stack.callback(fleet.close)
            return fleet

        yield make
