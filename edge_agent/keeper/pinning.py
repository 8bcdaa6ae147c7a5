"""Which cores each task runs on: a pinned one on its own, and the rest off those that are pinned whole."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from edge_agent.keeper.protocol import Task


def open_cores(all_cores: set[int], live: Iterable[Task]) -> set[int]:
    """Where unpinned tasks run. If every core is pinned whole, they have to share them all."""
    return all_cores.difference(*(task.whole_cores for task in live)) or all_cores


@contextlib.contextmanager
def running_on(cores: set[int]) -> Iterator[None]:
    """Processes that are started inside this block run on these cores from their first instruction."""
    before = os.sched_getaffinity(0)
    if cores == before:
        yield
        return
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def move(pid: int, before: set[int], after: set[int]) -> bool:
    """Takes a process's threads from one set of open cores to the next, and says whether any had to move.

    A thread that chose its own cores keeps those of them that are open.
    """
    try:
        threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return False
    moved = False
    for thread in threads:
        with contextlib.suppress(OSError):  # it has ended, or is another account's
            current = os.sched_getaffinity(thread)
            wanted = after if current == before else (current & after or after)
            if wanted != current:
                os.sched_setaffinity(thread, wanted)
                moved = True
    return moved
