"""The caller's own terminal and standard input, while a remote command has them."""

import asyncio
import concurrent.futures
import contextlib
import os
import select
import termios
import threading
import tty
from collections.abc import Iterator

from gpufleet.console.tables import Document
from gpufleet.schemas.messages.agent_api import MAX_WINDOW

READ_BYTES = 2**16
ESCAPE_HINT = "Enter ~ . leaves"


class Escape:
    """Finds `~.` at the start of a line, as ssh does. `~~` there stands for one tilde."""

    def __init__(self) -> None:
        self.found = False
        self._line_starts = True
        self._holding = False

    def passed(self, keys: bytes) -> bytes:
        """What the command is to get."""
        kept = bytearray()
        for key in keys:
            if self._holding and key == ord("."):
                self.found = True
                break
            if self._holding and key != ord("~"):
                kept += b"~"
            self._holding = self._line_starts and key == ord("~")
            self._line_starts = key in b"\r\n"
            if not self._holding:
                kept.append(key)
        return bytes(kept)


@contextlib.contextmanager
def raw_mode() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)  # keeps what was typed ahead
        yield
    finally:
        with contextlib.suppress(termios.error):  # it may have closed
            termios.tcsetattr(0, termios.TCSANOW, before)


def window() -> Document:
    """A terminal that does not know its size says zero."""
    columns = rows = 0
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(0)
    return {"rows": min(rows, MAX_WINDOW) or 24, "columns": min(columns, MAX_WINDOW) or 80}


async def read_keys() -> bytes:
    """Empty once the terminal has closed. If it is cancelled, the next program still gets every key."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(0)
    try:
        return os.read(0, READ_BYTES)
    except OSError:
        return b""


async def read_input() -> bytes:
    """Empty at the end. A file cannot be polled, and an executor's thread would block our exit."""
    result: concurrent.futures.Future[bytes] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def read() -> None:
        try:
            select.select([0], [], [])
            result.set_result(os.read(0, READ_BYTES))
        except OSError as error:
            result.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(result)
