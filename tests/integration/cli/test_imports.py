"""A command starts quickly because it imports only what it needs."""

import subprocess
import sys


def test_a_listing_loads_none_of_the_slow_modules(tmp_path):
    line = [sys.executable, "-X", "importtime", "-m", "gpufleet", "jobs", "--context", tmp_path / "none.json"]
    stderr = subprocess.run(line, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "cannot read the context" in stderr and "nats.aio.client" in imported
    assert not imported & {
        "pydantic",
        "yaml",
        "rich",
        "aiohttp.client",  # the refused attempt to import aiohttp itself is listed too
        "grpc",
        "cryptography",
        "pathspec",
        "structlog",
    }
