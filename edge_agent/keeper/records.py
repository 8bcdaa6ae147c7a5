"""Saves the keeper's `Task` and `Exec` records in a journal."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import Generic, TypeVar

from gpufleet.edge_agent.keeper.protocol import Exec, Task
from gpufleet.edge_agent.storage.journal import Journal

R = TypeVar("R", Task, Exec)


class Records(Generic[R]):
    """Only `save_or_raise` fails on a full disk. Other changes stay in memory until a later write works."""

    def __init__(self, path: Path, kind: type[R]) -> None:
        self._journal = Journal(path)
        self._kind: type[R] = kind

    def load(self) -> list[R]:
        known = {field.name for field in dataclasses.fields(self._kind)}
        saved = map(json.loads, self._journal.table.values())
        return [self._kind(**{name: fields[name] for name in known & fields.keys()}) for fields in saved]

    def save_or_raise(self, record: R) -> None:
        """For use before a start: a process must never exist without a record. Raises OSError."""
        self._journal.write({record.key: _encode(record)})

    def save(self, record: R) -> None:
        self._write({record.key: _encode(record)})

    def drop(self, key: str) -> None:
        self._write({key: None})

    @property
    def max_wait_s(self) -> float:
        return self._journal.write_due_in_s

    def catch_up(self) -> None:
        if self._journal.behind or not self.max_wait_s:
            self._write({})

    def _write(self, changes: dict[str, bytes | None]) -> None:
        was_behind = self._journal.behind
        try:
            self._journal.write(changes)
        except OSError as error:
            if not was_behind:
                with contextlib.suppress(OSError):
                    print(f"cannot write the keeper's journal: {error}", file=sys.stderr, flush=True)


def _encode(record: Task | Exec) -> bytes:
    return json.dumps(vars(record), separators=(",", ":")).encode()
