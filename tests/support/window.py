"""A real pty, and a terminal emulator that says what a person would see in it."""

import contextlib
import fcntl
import os
import re
import select
import termios

import pyte

from tests.support.waiting import until


class Window:
    """`start` takes Popen's options and starts the program."""

    def __init__(self, start, columns=80, rows=24):
        self.near, self.far = os.openpty()
        self.modes = termios.tcgetattr(self.far)
        self.screen = pyte.Screen(columns, rows)
        self.screen.write_process_input = self.type
        self.stream = pyte.ByteStream(self.screen)
        self.raw = b""
        self.resize(columns, rows)
        self.process = start(
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.far),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        with self.process:
            self.process.kill()

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self.near, (rows, columns))

    def type(self, keys):
        os.write(self.near, keys.encode())

    def text(self):
        while select.select([self.near], [], [], 0)[0]:
            self.raw += (data := os.read(self.near, 2**16))
            self.stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def shows(self, pattern, without=None):
        def shown():
            text = self.text()
            return not (without and re.search(without, text, re.M)) and re.search(pattern, text, re.M)

        try:
            return until(shown, what=f"{pattern!r} without {without!r}")
        except AssertionError:
            print(self.text())
            raise

    def status(self):
        until(lambda: (self.text(), self.process.poll())[1] is not None, what="its end")
        self.text()
        return self.process.returncode

    def is_as_found(self):
        self.text()
        left_other_screen = self.raw.count(b"\x1b[?1049h") == self.raw.count(b"\x1b[?1049l")
        wraps = pyte.modes.DECAWM in self.screen.mode
        same_modes = termios.tcgetattr(self.far) == self.modes
        return same_modes and left_other_screen and wraps and not self.screen.cursor.hidden

    def hang_up(self):
        for end in filter(None, (self.near, self.far)):
            with contextlib.suppress(OSError):
                os.close(end)
        self.near = self.far = None
