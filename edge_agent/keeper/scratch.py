"""The folders that last as long as an attempt: one to work in if it names none, and a temporary one."""

import os

from gpufleet.edge_agent.keeper.parent.child import TEMPORARY_VARIABLES
from gpufleet.edge_agent.keeper.protocol import Launch, Task
from gpufleet.edge_agent.storage.disk import remove_tree

_MODE = 0o700


def parent() -> str:
    return os.path.abspath(os.environ.get("TMPDIR") or "/tmp")


def path_for(task: Task, use: str = "scratch") -> str:
    """The mark is random, so nobody can be there first, and `find` brings it, so no record is needed."""
    return os.path.join(parent(), f"gpufleet-{task.key}-{use}-{task.mark:x}")


def plan(task: Task, launch: Launch) -> None:
    """Only the task's own account can tell whether it needs the temporary one, and by then it is too late."""
    if launch["workdir"] is None:
        task.scratch = path_for(task)
    may_need = launch.get("script") or any(map(launch["env"].get, TEMPORARY_VARIABLES))
    if may_need and not launch.get("container"):
        task.temporary = launch["temporary"] = path_for(task, "tmp")


def make(task: Task) -> list[str]:
    """Returns those that it has. Raises OSError."""
    folders = [folder for folder in (task.scratch, task.temporary) if folder]
    for folder in folders:
        os.mkdir(folder, _MODE)
    return folders


def remove(task: Task) -> None:
    for folder in filter(None, (task.scratch, task.temporary)):
        try:
            os.rmdir(folder)
        except FileNotFoundError:
            pass
        except OSError:  # it may hold a million files, and other tasks are waiting
            remove_tree(folder, wait=False)
