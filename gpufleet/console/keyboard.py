"""The caller's own terminal and standard input, while a remote command has them."""

import contextlib
import os
import select
import termios
import tty
from collections.abc import Iterator

from gpufleet.client.values import Document
from gpufleet.console.outlet import in_daemon_thread, readable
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
    await readable(0)
    try:
        return os.read(0, READ_BYTES)
    except OSError:
        return b""


async def read_input() -> bytes:
    """Empty at the end. It uses a thread, because the event loop cannot poll a file."""

    def read() -> bytes:
        select.select([0], [], [])
        return os.read(0, READ_BYTES)

    return await in_daemon_thread(read)
