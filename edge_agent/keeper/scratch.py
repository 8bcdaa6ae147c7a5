"""The folder that a task works in if it names none."""

import contextlib
import os
import queue
import threading

from edge_agent.disk import remove_tree
from edge_agent.keeper.protocol import Task


def path_for(task: Task) -> str:
    """The mark is random, so nobody can be there first, and `find` brings it, so no record is needed."""
    parent = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(parent, f"gpufleet-{task.key}-scratch-{task.mark:x}")


class Remover:
    """Holds nobody up. Even an empty folder waits for the disk, so those go to a thread."""

    def __init__(self) -> None:
        self._folders: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def remove(self, task: Task) -> None:
        if task.scratch is None:
            return
        with contextlib.suppress(OSError), os.scandir(task.scratch) as entries:
            if next(entries, None) is None:
                self._queue(task.scratch)
                return
        # Not from the thread: a child of that could be born with the mark or the cgroup of another task.
        if os.path.lexists(task.scratch):
            remove_tree(task.scratch, wait=False)

    def finish(self, patience_s: float) -> None:
        if self._thread is not None:
            self._folders.put(None)
            self._thread.join(patience_s)

    def _queue(self, folder: str) -> None:
        self._folders.put(folder)
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    def _work(self) -> None:
        while folder := self._folders.get():
            with contextlib.suppress(OSError):
                os.rmdir(folder)
