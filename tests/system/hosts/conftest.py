"""One deployment for a module. KEEP_TEST_HOSTS=FOLDER keeps its hosts up there, for the next run to use.

To end kept hosts: python -m tests.system.hosts.site FOLDER
"""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests.system.hosts.deployment import AGENTS, CONTROL, Deployment
from tests.system.hosts.site import Site


@pytest.fixture(scope="module")
def fleet():
    kept = os.environ.get("KEEP_TEST_HOSTS")
    # A short path, because ssh's sockets lie in it.
    site = Site(Path(kept or tempfile.mkdtemp(prefix="gpufleet-hosts-")).absolute(), CONTROL + AGENTS)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it also cleans up
    try:
        site.start()
        deployment = Deployment(site)
        deployment.prepare()
        yield deployment
    finally:
        if not kept:
            site.destroy()
        signal.signal(signal.SIGTERM, before)
