"""Checks the processes of a fleet on this machine, which nothing restarts."""

import contextlib
from pathlib import Path

from gpufleet.doctor.findings import Finding, failure, warning
from gpufleet.local.directory import Directory
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.units import some


def check_processes(path: Path) -> list[Finding]:
    """Gives no findings if the directory holds no fleet, or one that was taken down."""
    directory, ended = Directory(path), []
    with contextlib.suppress(FleetError, OSError):
        if directory.holds_fleet():
            # An agent starts its keeper again by itself.
            ended = [each for each in directory.processes() if each.role != "keeper" and not each.alive()]
    if not ended:
        return []
    level = failure if any(process.role in ("nats", "etcd") for process in ended) else warning
    remedy = f"run `{directory.command('up --detach')}`; the logs are in {directory.path}"
    return [level("local fleet", f"ended: {some([process.title for process in ended])}", remedy)]
