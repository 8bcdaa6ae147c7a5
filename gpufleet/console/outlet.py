"""Writes tasks' bytes to our own streams, without ever blocking the event loop."""

import asyncio
import concurrent.futures
import fcntl
import itertools
import os
import select
import stat
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from gpufleet.client.jobs.logs import labelled_lines

T = TypeVar("T")


async def while_read(work: Coroutine[Any, Any, T]) -> T:
    """Ends the work as soon as our output's pipe loses its reader, and not only at the next write."""
    if not stat.S_ISFIFO(os.fstat(1).st_mode) or fcntl.fcntl(1, fcntl.F_GETFL) & os.O_RDWR:
        return await work
    loop, working, closed = asyncio.get_running_loop(), asyncio.create_task(work), False

    def on_closed() -> None:
        nonlocal closed
        closed = True
        loop.remove_reader(1)
        working.cancel()

    loop.add_reader(1, on_closed)  # a pipe's writing end turns readable only when its reader is gone
    try:
        return await working
    except asyncio.CancelledError:
        if closed:
            raise BrokenPipeError from None
        raise
    finally:
        loop.remove_reader(1)


class Outlet:
    def __init__(self, *descriptors: int) -> None:
        self._descriptors = descriptors
        self._turn = asyncio.Lock()
        self._open_lines: dict[int, bytes | None] = {}

    async def write(self, label: bytes, pieces: list[bytes]) -> None:
        """The pieces go to the descriptors by turns, each after the one before it was written whole."""
        writes = [(fd, data) for fd, data in zip(itertools.cycle(self._descriptors), pieces) if data]
        if not writes:
            return
        async with self._turn:
            if label:
                writes = [(fd, self._labelled(fd, data, label)) for fd, data in writes]
            # `less` can stall a write for ever, and an executor's thread would then block our exit.
            written: concurrent.futures.Future[None] = concurrent.futures.Future()
            written.set_running_or_notify_cancel()
            threading.Thread(target=_write_all, args=(writes, written), daemon=True).start()
            await asyncio.wrap_future(written)

    def _labelled(self, descriptor: int, data: bytes, label: bytes) -> bytes:
        open_line = self._open_lines.get(descriptor)
        self._open_lines[descriptor] = None if data.endswith(b"\n") else label
        return labelled_lines(data, label, open_line)


def _write_all(writes: list[tuple[int, bytes]], written: concurrent.futures.Future[None]) -> None:
    for descriptor, data in writes:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except OSError as error:
                written.set_exception(error)
                return
    written.set_result(None)
