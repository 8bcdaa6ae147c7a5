"""Chooses the processes of a task that get the signal before its time limit.

In each branch of the tree it is the topmost process that handles the signal. So the shell or the launcher
above it is not killed, and the workers that it forked, which have its handler too, do not each save.
"""

import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpufleet.edge_agent.keeper.processes import members, trees


class Candidate(NamedTuple):
    pid: int
    parent: int
    catches: bool
    by_default: bool = False  # it would catch the signal even if its author had never thought of it


def receivers(tree: Sequence[Candidate], main_pid: int) -> set[int]:
    """A handler that is there by default may just end the process, so it counts only if there is no other."""
    return (
        _topmost(tree, lambda each: each.catches and not each.by_default)
        or _topmost(tree, lambda each: each.catches)
        or {main_pid}
    )


def _topmost(tree: Sequence[Candidate], handles: Callable[[Candidate], bool]) -> set[int]:
    parents = {each.pid: each.parent for each in tree}
    handlers = {each.pid for each in tree if handles(each)}

    def has_one_above(pid: int) -> bool:
        seen = set()  # pids may be reused while the tree is read, so it could hold a cycle
        while pid in parents and pid not in seen:
            seen.add(pid)
            if (pid := parents[pid]) in handlers:
                return True
        return False

    return {pid for pid in handlers if not has_one_above(pid)}


def choose(tree: list[trees.ProcessStat], main_pid: int | None, number: int) -> list[trees.ProcessStat]:
    """Empty if the main process is gone. What `exec` started in the task is left out."""
    if main_pid is None or not any(process.pid == main_pid and not process.dead for process in tree):
        return []
    own = trees.by_mark((process.pid for process in tree), trees.EXEC).get(
        trees.mark_of(main_pid, trees.EXEC), []
    )
    chosen = receivers([found for pid in own if (found := _candidate(pid, number))], main_pid)
    return [process for process in tree if process.pid in chosen]


def _candidate(pid: int, number: int) -> Candidate | None:
    name, fields = trees.stat_of(pid)
    if not fields or fields[0] == b"Z":
        return None
    caught = int(fields[31])
    # Bash with a trap on EXIT catches every fatal signal, and so does each program in Go. Nothing else
    # catches SIGVTALRM. A shell always catches SIGINT while it waits for a command.
    catches_all = bool(caught >> signal.SIGVTALRM - 1 & 1)
    by_default = catches_all or (number == signal.SIGINT and members.is_shell(pid, name))
    return Candidate(pid, int(fields[1]), bool(caught >> number - 1 & 1), by_default)
