"""The terminal: takes it over, draws frames, reads keys, and puts it back."""

import asyncio
import codecs
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.segment import Segments
from rich.text import Text

from gpufleet.bus.background import in_background
from gpufleet.client.watcher import Picture
from gpufleet.console import exits
from gpufleet.console.keyboard import raw_mode, read_keys, window
from gpufleet.console.outlet import write_all
from gpufleet.top.board import board_of
from gpufleet.top.controls import Controls, keys_in, pressed
from gpufleet.top.frame import frame
from gpufleet.top.lines import AS_ASCII

REFRESH_S = 1.0
# The alternate screen, no cursor, and no wrapping: terminals disagree about the width of some characters.
TAKE, GIVE_BACK = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
CONSOLE = Console(color_system="standard")  # it leaves the colours out if NO_COLOR is set


def encodable(text: str) -> str:
    if (encoding := codecs.lookup(sys.stdout.encoding).name) == "utf-8":
        return text
    return text.translate(AS_ASCII).encode(encoding, "replace").decode(encoding)


def painted(line: Text) -> str:
    with CONSOLE.capture() as captured:
        CONSOLE.print(Segments(line.render(CONSOLE)), crop=False)
    return encodable(captured.get())


class Display:
    def __init__(self, picture: Callable[[], Picture], controls: Controls) -> None:
        self._picture = picture
        self._controls = controls
        self._board = board_of(picture(), time.time())
        self._page = 1
        self._drawn: list[Text] = []
        self._events: asyncio.Queue[str | signal.Signals | None] = asyncio.Queue()  # None is a tick

    async def run(self) -> int:
        """Runs until the user quits, and returns the exit status."""
        loop = asyncio.get_running_loop()
        for number in (*ENDING, signal.SIGWINCH, signal.SIGCONT, signal.SIGTSTP):
            loop.add_signal_handler(number, self._events.put_nowait, number)
        async with in_background(self._read(), self._tick()):
            while True:
                with _taken_over():
                    end = await self._follow()
                if end != signal.SIGTSTP:
                    return exits.SIGNALLED + end if end else 0
                os.kill(os.getpid(), signal.SIGSTOP)

    async def _follow(self) -> signal.Signals | None:
        self._drawn = []
        while not self._controls.done:
            if self._events.empty():  # draw once for a whole burst of keys
                try:
                    self._draw()
                except OSError:
                    return signal.SIGHUP
            match event := await self._events.get():
                case None:
                    self._board = board_of(self._picture(), time.time())
                case "redraw" | signal.SIGWINCH | signal.SIGCONT:
                    self._drawn = []
                case str():
                    self._controls = pressed(self._controls, event, self._page)
                case _:
                    return event
        return None

    def _draw(self) -> None:
        size = window()
        lines, self._controls, self._page = frame(self._board, self._controls, size["columns"], size["rows"])
        changed = [
            f"\x1b[{row + 1}H\x1b[2K{painted(line)}"
            for row, line in enumerate(lines)
            if self._drawn[row : row + 1] != [line]
        ]
        self._drawn = lines
        _write("".join(changed))

    async def _read(self) -> None:
        decoder = codecs.getincrementaldecoder(sys.stdin.encoding)("ignore")
        as_signal = {"interrupt": signal.SIGINT, "suspend": signal.SIGTSTP}
        while typed := await read_keys():
            for key in keys_in(decoder.decode(typed)):
                self._events.put_nowait(as_signal.get(key, key))
        self._events.put_nowait(signal.SIGHUP)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_S - time.time() % REFRESH_S)
            self._events.put_nowait(None)


@contextlib.contextmanager
def _taken_over() -> Iterator[None]:
    with raw_mode():
        try:
            _write(TAKE)
            yield
        finally:
            with contextlib.suppress(OSError):  # it may have closed
                _write(GIVE_BACK)


def _write(text: str) -> None:
    """Unbuffered, so that nothing is left to fail again at the exit if the terminal has closed."""
    write_all([(1, text.encode(sys.stdout.encoding))])
