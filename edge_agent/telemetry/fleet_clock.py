"""The fleet's time on a machine whose own clock may be wrong. No jump of that clock moves it."""

import contextlib
import time
from pathlib import Path

import msgspec

from gpufleet.edge_agent.boot_clock import since_boot_s
from gpufleet.edge_agent.storage.disk import write_atomically

AGREEMENT_S = 1.0
CONFIRM_AFTER_S = 30.0


class FleetClock:
    """Counts from the machine's boot. `memory` is the file that carries it over a restart of the agent."""

    def __init__(self, memory: Path, boot_id: str) -> None:
        self.booted_at: float | None = None  # on the fleet's clock; None until a leader is heard
        self._memory = memory
        self._boot_id = boot_id
        self._doubted: tuple[float, float] | None = None  # an earlier `booted_at`, and the uptime when heard
        with contextlib.suppress(OSError, ValueError):
            self.booted_at = msgspec.json.decode(memory.read_bytes(), type=dict[str, float]).get(boot_id)

    def now(self) -> float:
        return time.time() if self.booted_at is None else self.booted_at + since_boot_s()

    def hear(self, fleet_time: float, at_uptime_s: float) -> None:
        """A message that was held up looks like a clock set back, so that takes a second, later witness."""
        booted_at = fleet_time - at_uptime_s
        doubted, self._doubted = self._doubted, None
        if self.booted_at is not None and booted_at < self.booted_at + AGREEMENT_S:
            if booted_at > self.booted_at - AGREEMENT_S:
                return
            if doubted is None or abs(booted_at - doubted[0]) >= AGREEMENT_S:
                doubted = booted_at, at_uptime_s
            if at_uptime_s - doubted[1] < CONFIRM_AFTER_S:
                self._doubted = doubted
                return
        self.booted_at = booted_at
        with contextlib.suppress(OSError):  # it is then known until the agent restarts
            self._memory.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._memory, msgspec.json.encode({self._boot_id: booted_at}))
