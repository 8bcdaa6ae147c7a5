"""A small key-value table on disk: an append-only file of checksummed lines, compacted when it grows.

One line is one batch of changes, so a batch survives whole or not at all. `write` returns once the kernel has
the line, which is enough to survive a crash of the process. The sync follows in the background: a power cut
ends every task anyway, and the leader never gives an old attempt to a rebooted machine.

Values hold environments, so the lines of a removed key must not linger: a removal also compacts the file,
at most once in `ERASE_INTERVAL_S`. The owner calls `write` again when `write_due_in_s` has passed.

Disk space is reserved past the end of the file, so it can still grow when the disk is too full to compact it.
"""

import contextlib
import errno
import math
import os
import threading
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

from gpufleet.atomic_file import write_atomically
from gpufleet.edge_agent.storage.allocation import reserve

SYNC_DELAY_S = 0.2
ERASE_INTERVAL_S = 5.0
MIN_COMPACT_BYTES = 2**20
RESERVE_BYTES = 2**21
RETRY_COMPACT_BYTES = 2**16
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def read_table(path: Path) -> tuple[dict[str, bytes], int]:
    """The table, and the number of damaged lines that were skipped."""
    table: dict[str, bytes] = {}
    damaged = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            body = line[9:].removesuffix(b"\n")
            if line != _frame(body):
                damaged += 1
                continue
            fields = body.split(b"\t")
            _apply(table, dict(zip(map(bytes.decode, fields[::2]), fields[1::2], strict=False)))
    return table, damaged


class Journal:
    """Keys and values must hold no tab or newline, which compact JSON never does. One writer at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.table, self.damaged = read_table(path)
        self.behind = True  # the file lacks part of the table, or ends in half a line
        self._unsaved: dict[str, bytes | None] = {}
        self._fd = -1
        self._size = 0
        self._compact_at = 0
        self._reserved = False
        self._sync_pending = False
        self._has_removed = False  # the file still has lines of a removed key
        self._erase_at = 0.0

    @property
    def write_due_in_s(self) -> float:
        return max(self._erase_at - time.monotonic(), 0.0) if self._has_removed else math.inf

    def write(self, changes: Mapping[str, bytes | None]) -> None:
        """None removes a key. After an OSError the table has the changes, and the next write saves them."""
        _apply(self.table, changes)
        self._unsaved |= changes
        self._has_removed |= None in changes.values()
        if self.behind or self._size >= self._compact_at or not self.write_due_in_s:
            self._erase_at = time.monotonic() + ERASE_INTERVAL_S
            try:
                self._rewrite()
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                self._resume()
        elif changes:
            self._append(_line(changes))
        self._unsaved.clear()
        self._reserved = self._reserved or reserve(self._fd, 0, self._compact_at + RESERVE_BYTES)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self.behind = -1, True

    def _append(self, line: bytes) -> None:
        self.behind = True
        self._size += len(line)
        while line:
            line = line[os.write(self._fd, line) :]
        self.behind = False
        if not self._sync_pending:
            self._sync_pending = True
            threading.Timer(SYNC_DELAY_S, self.sync).start()

    def _rewrite(self) -> None:
        self.close()
        data = b"".join(_line({key: value}) for key, value in self.table.items())
        write_atomically(self._path, data)
        self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        self._size = len(data)
        self._compact_at = MIN_COMPACT_BYTES + 4 * len(data)
        self.behind = self._has_removed = self._reserved = False

    def _resume(self) -> None:
        """Appends to the file without compacting it. A half-written last line is made invalid."""
        self._fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._size = os.fstat(self._fd).st_size
        self._compact_at, self._reserved = self._size + RETRY_COMPACT_BYTES, False
        torn = self._size > 0 and os.pread(self._fd, 1, self._size - 1) != b"\n"
        self._append((b"!\n" if torn else b"") + (_line(self._unsaved) if self._unsaved else b""))

    def sync(self) -> None:
        self._sync_pending = False
        # This runs in a timer's thread, so open the file again: the writer may replace its descriptor.
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            os.fdatasync(file)


def _apply(table: dict[str, bytes], changes: Mapping[str, bytes | None]) -> None:
    for key, value in changes.items():
        if value:
            table[key] = value
        else:
            table.pop(key, None)


def _line(changes: Mapping[str, bytes | None]) -> bytes:
    return _frame(b"\t".join(key.encode() + b"\t" + (value or b"") for key, value in changes.items()))


def _frame(body: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(body), body)
