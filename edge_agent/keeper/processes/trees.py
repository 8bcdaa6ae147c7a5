"""Finds an attempt's processes: its main process, those with its mark, and their descendants.

The mark is a random number stored in the soft RLIMIT_LOCKS. Linux has not enforced that limit since 2.4,
anyone can read it, and it survives fork, exec, setsid and a cleared environment. An orphan becomes a child of
its task's parent, or of the keeper if the parent was killed; the mark then says which task it belongs to. An
`exec` command has a second mark, in RLIMIT_RSS, which is not enforced either.
"""

import contextlib
import ctypes
import os
import re
import resource
import signal
from collections.abc import Iterable
from typing import NamedTuple

from gpufleet.edge_agent.keeper.processes import pidfds
from gpufleet.edge_agent.storage.disk import read_small

_PR_SET_CHILD_SUBREAPER = 36
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class MarkSlot(NamedTuple):
    """A resource limit that is used to store a mark."""

    limit: int
    title: bytes  # in /proc/PID/limits
    ulimit_flag: str


ATTEMPT = MarkSlot(10, b"Max file locks", "x")
EXEC = MarkSlot(resource.RLIMIT_RSS, b"Max resident set", "m")


class ProcessStat(NamedTuple):
    pid: int
    parent: int
    session: int
    start_ticks: int
    dead: bool  # a zombie
    cpu_s: float  # including the children that it has reaped
    memory_bytes: int

    @property
    def began_s(self) -> float:
        """In seconds since boot."""
        return self.start_ticks / _TICKS_PER_S


def collect_orphans() -> None:
    """Makes this process the parent of every descendant whose own parent ends."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def new_mark() -> int:
    return 2**61 | int.from_bytes(os.urandom(7))


def mark_of(pid: int, slot: MarkSlot = ATTEMPT) -> int | None:
    found = re.search(slot.title + rb" +(\d+)", read(f"/proc/{pid}/limits"))
    return int(found[1]) if found else None


def by_mark(pids: Iterable[int], slot: MarkSlot = ATTEMPT) -> dict[int | None, list[int]]:
    groups: dict[int | None, list[int]] = {}
    for pid in pids:
        groups.setdefault(mark_of(pid, slot), []).append(pid)
    return groups


def stat_of(pid: int) -> tuple[str, list[bytes]]:
    """The name in /proc/PID/stat, which may itself hold brackets, and the fields after it. Empty if gone."""
    before, _, after = read(f"/proc/{pid}/stat").rpartition(b")")
    return os.fsdecode(before.partition(b"(")[2]), after.split()


def look_at(pid: int) -> ProcessStat | None:
    _, fields = stat_of(pid)
    if not fields:
        return None
    return ProcessStat(
        pid=pid,
        parent=int(fields[1]),
        session=int(fields[3]),
        start_ticks=int(fields[19]),
        dead=fields[0] in b"ZX" and int(fields[17]) <= 1,  # other threads can outlive the first
        cpu_s=sum(map(int, fields[11:15])) / _TICKS_PER_S,
        memory_bytes=int(fields[21]) * _PAGE_BYTES,
    )


def is_running(pid: int, start_ticks: int) -> bool:
    process = look_at(pid)
    return process is not None and process.start_ticks == start_ticks and not process.dead


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children_of(pid: int) -> list[int]:
    if not _LISTS_CHILDREN:
        return [found.pid for found in map(look_at, all_pids()) if found and found.parent == pid]
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read(f"/proc/{pid}/task/{thread}/children").split()]


def with_descendants(roots: Iterable[int]) -> list[ProcessStat]:
    """Parents come before their children."""
    found: dict[int, ProcessStat] = {}
    queue = list(roots)
    for pid in queue:
        if pid not in found and (process := look_at(pid)):
            found[pid] = process
            queue += children_of(pid)
    return list(found.values())


def send(process: ProcessStat, *signals: signal.Signals) -> None:
    """Signals exactly this process, and never a later one that reuses its pid."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        pidfd = pidfds.open_for(process.pid)
        try:
            if is_running(process.pid, process.start_ticks):
                for number in signals:
                    pidfds.send_signal(pidfd, number)
        finally:
            os.close(pidfd)


def read(path: str) -> bytes:
    """Empty if the process is gone."""
    try:
        return read_small(path)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")  # needs the kernel's CONFIG_PROC_CHILDREN
