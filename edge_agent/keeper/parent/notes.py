"""The file through which a parent gets its order and tells what became of it.

The keeper makes the file: `ROOM_BYTES` of zeros, and then the order. The parent writes its notes over the
zeros, one a line, which a full disk still allows. The file is locked until the parent is done with it.
A later version's keeper may read the notes, so they can gain kinds of lines, and these must not change:

    forked PARENT_PID PID START_TICKS CPU_SECONDS     the last is what the parent's earlier tasks used
    started TIME
    failed EXIT_CODE REASON        the command could not be run; the code is 0 if there is none
    exited WAIT_STATUS
    finished TIME CPU_SECONDS      every process is gone, and the logs are complete
"""

import contextlib
import os

ROOM_BYTES = 4096
MARK_BYTES = 8
_MAX_LINE_BYTES = 2048


def write(fd: int, *words: object) -> None:
    line = " ".join(map(str, words)).replace("\n", " ").encode(errors="replace")
    with contextlib.suppress(OSError):  # the end is then reported as unknown
        os.write(fd, line[:_MAX_LINE_BYTES] + b"\n")


def ring(bell_fd: int, mark: bytes) -> None:
    """Tells the keeper to read this parent's notes. A later keeper has no bell, and polls."""
    with contextlib.suppress(BrokenPipeError):
        os.write(bell_fd, mark)
