"""The main processes that this keeper has started, from the spawn until they are reaped."""

import selectors
from collections.abc import Callable
from typing import Generic

from edge_agent.keeper import trees
from edge_agent.keeper.records import R
from edge_agent.keeper.spawn import Spawned, read_verdict


class Children(Generic[R]):
    """Calls `on_verdict` once a forked one runs its command, or has an `outcome` because it cannot."""

    def __init__(
        self, selector: selectors.BaseSelector, on_verdict: Callable[[R], None] = lambda _record: None
    ) -> None:
        self.by_pid: dict[int, R] = {}
        self.starting: dict[str, int] = {}  # by key, the pipes that verdicts are still to come on
        self._selector = selector
        self._on_verdict: Callable[[R], None] = on_verdict

    def __contains__(self, record: R) -> bool:
        return self.by_pid.get(record.pid or 0) is record

    def add(self, record: R, spawned: Spawned) -> None:
        record.pid = spawned.pid
        self.by_pid[spawned.pid] = record
        if process := trees.look_at(spawned.pid):
            record.start_ticks = process.start_ticks
        if spawned.verdict_fd is not None:
            self.starting[record.key] = spawned.verdict_fd
            self._selector.register(
                spawned.verdict_fd, selectors.EVENT_READ, lambda: self._take_verdict(record)
            )

    def reaped(self, pid: int) -> R | None:
        """Whose main process it was."""
        if record := self.by_pid.pop(pid, None):
            self._take_verdict(record)
        return record

    def _take_verdict(self, record: R) -> None:
        if (fd := self.starting.pop(record.key, None)) is not None:
            self._selector.unregister(fd)
            record.outcome = read_verdict(fd)
            self._on_verdict(record)
