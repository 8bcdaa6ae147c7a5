"""What a reboot does to a machine, without one."""

import contextlib
import json
import signal
import uuid
from functools import partial

from gpufleet.edge_agent.keeper.processes import trees
from gpufleet.edge_agent.storage import state_dir as files
from gpufleet.edge_agent.storage.journal import Journal, read_table
from tests.support.waiting import until


def reboot(state_dir):
    """Kills the tasks, and leaves the state as an earlier boot's. End the agent and the keeper first."""
    with contextlib.ExitStack() as locks:
        for name in (files.AGENT_PID, files.KEEPER_PID):
            until(partial(_lock, locks, state_dir / name), what=f"the holder of {name} to end")
        tasks, _ = read_table(state_dir / files.KEEPER_JOURNAL)
        marks = [json.loads(task)["mark"] for task in tasks.values()]
        until(lambda: not _kill(marks), what="the tasks to end")
        before = files.incarnation(state_dir)
        # The leader must see a new incarnation, and the kernel's boot id stays. So the directory gets a
        # new id, in its records too: to the agent it is the same directory, and only the boot differs.
        (state_dir / "id").unlink()
        earlier = files.incarnation(state_dir).replace(files.boot_id(), str(uuid.uuid4()))
        for name in (files.AGENT_JOURNAL, files.KEEPER_JOURNAL):
            with contextlib.closing(Journal(state_dir / name)) as journal:
                records = journal.table.items()
                journal.write({key: each.replace(before.encode(), earlier.encode()) for key, each in records})


def _lock(locks, pid_file):
    """A killed process holds its lock until its last thread is gone."""
    try:
        locks.enter_context(files.locked(pid_file))
    except BlockingIOError:
        return False
    return True


def _kill(marks):
    marked = trees.by_mark(trees.all_pids())
    found = trees.with_descendants(pid for mark in marks for pid in marked.get(mark, []))
    live = [process for process in found if not process.dead]
    for process in live:
        trees.send(process, signal.SIGKILL)
    return live
