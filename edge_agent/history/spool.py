"""Holds sealed chunks on disk until JetStream has them, one file for each batch. Not thread-safe."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

import msgspec
import structlog

from gpufleet.atomic_file import write_atomically
from gpufleet.schemas.messages.history import MINUTES, SAMPLES, Tier
from gpufleet.schemas.units import MIB

MAX_BYTES = 128 * MIB
MAX_UNWRITTEN_BYTES = 4 * MIB
BLOCK_BYTES = 4096  # each file counts as at least this, which also limits the number of files

Message = tuple[str, bytes]  # a subject and a body

_NAME = re.compile(rf"(?:{SAMPLES.name}|{MINUTES.name})-([0-9]{{12}})")
log = structlog.get_logger()


class Spool:
    """When full, it drops raw samples before per-minute summaries, which take far less space."""

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._sizes: dict[str, int] = {}  # by file name, oldest first
        self._unwritten: dict[str, bytes] = {}  # batches kept in memory because the disk was full
        self._number = 0
        self._overflowing = False
        with contextlib.suppress(OSError):
            found = [
                (int(match[1]), path) for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))
            ]
            for self._number, path in sorted(found):
                self._sizes[path.name] = max(path.stat().st_size, BLOCK_BYTES)

    def put(self, tier: Tier, messages: list[Message]) -> None:
        self._number += 1
        name, batch = f"{tier.name}-{self._number:012}", msgspec.msgpack.encode(messages)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / name, batch)
        except OSError:
            self._unwritten[name] = batch
        self._sizes[name] = max(len(batch), BLOCK_BYTES)
        while sum(self._sizes.values()) > self._max_bytes:
            self._drop_one_of(self._sizes)
        while sum(self._sizes[name] for name in self._unwritten) > MAX_UNWRITTEN_BYTES:
            self._drop_one_of(self._unwritten)

    def oldest(self) -> tuple[str, list[Message]] | None:
        """The name and the messages of the next batch to send. It stays until it is removed."""
        while self._sizes:
            name = next(iter(self._sizes))
            try:
                batch = self._unwritten.get(name) or (self._folder / name).read_bytes()
                return name, msgspec.msgpack.decode(batch, type=list[Message])
            except (OSError, ValueError) as error:
                log.warning("dropped spooled history that cannot be read", file=name, cause=str(error))
                self.remove(name)
        self._overflowing = False
        return None

    def remove(self, name: str) -> None:
        self._sizes.pop(name, None)
        self._unwritten.pop(name, None)
        with contextlib.suppress(OSError):  # a leftover file is sent again, and readers drop duplicates
            (self._folder / name).unlink()

    def _drop_one_of(self, names: Collection[str]) -> None:
        if not self._overflowing:
            self._overflowing = True
            log.warning("the history spool is full; dropping the oldest", folder=str(self._folder))
        self.remove(next((name for name in names if name.startswith(SAMPLES.name)), next(iter(names))))
