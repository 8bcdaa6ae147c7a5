"""`gpufleet fetch` of one large file: its rate, the memory at each end, and the gaps between heartbeats."""

import asyncio
import filecmp
import os
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.common import temporary_fleet
from gpufleet.bus import subjects
from gpufleet.schemas.units import GIB, MIB
from tests.support.link import Link

SLOW_BYTES_PER_S = 125_000  # 1 Mbit/s


class SlowLink(Link):
    async def _copy(self, reader, writer):
        while data := await reader.read(4096):
            await asyncio.sleep(len(data) / SLOW_BYTES_PER_S)
            writer.write(data)
        writer.close()


def measure():
    with temporary_fleet() as fleet:
        heard = []

        async def hear(_report):
            heard.append(time.monotonic())

        fleet.ask("admin", lambda admin: admin.client.subscribe(f"{subjects.REPORT}.*", cb=hear))
        fast = _fetch(fleet, 5 * GIB, heard)
        with SlowLink(fleet):
            return {"loopback": fast, "1_mbit_per_s": _fetch(fleet, 4 * MIB, heard)}


def _fetch(fleet, size, heard):
    job = fleet.submit("sh", "-c", f"pwd; head -c {size} /dev/urandom > large; sync")
    fleet.call("wait", {"job": job, "timeout": 600}, takes_s=600)
    original, into = Path(fleet.cli("logs", job).stdout.strip(), "large"), fleet.folder / job
    heard.clear()
    began, peak_mib = time.monotonic(), 0
    with fleet.spawn("fetch", job, "--into", into) as command:
        while command.poll() is None:
            peak_mib = _peak_mib(command.pid) or peak_mib
            time.sleep(0.1)
    took_s, gaps_s = time.monotonic() - began, [later - earlier for earlier, later in pairwise(heard)]
    assert command.returncode == 0 and filecmp.cmp(original, into / "large", shallow=False)
    os.unlink(into / "large")
    fleet.cli("clean", job)
    return {
        "mib": size // MIB,
        "mib_per_s": round(size / MIB / took_s, 2),
        "command_peak_mib": peak_mib,
        "agent_peak_mib": _peak_mib(fleet.pid("agent")),
        "longest_heartbeat_gap_s": round(max(gaps_s), 2),
    }


def _peak_mib(pid):
    """None once the process has ended."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) // 1024 for line in lines if line.startswith("VmHWM")), None)
