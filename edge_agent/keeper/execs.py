"""Runs `exec` commands inside an attempt: each starts at most once, has a time limit, and is cleaned up.

Their processes carry the attempt's mark (see `processes/trees.py`), so they are measured, moved between cores
and stopped with it. A second mark identifies the command, so that it can be stopped on its own.
"""

import contextlib
import functools
import time
from pathlib import Path

from gpufleet.edge_agent.boot_clock import since_boot_s
from gpufleet.edge_agent.keeper import podman
from gpufleet.edge_agent.keeper.outcomes import UNSEEN, failure
from gpufleet.edge_agent.keeper.parent.failure import StartFailed
from gpufleet.edge_agent.keeper.parents import POLL_INTERVAL_S, ParentNotes, Parents
from gpufleet.edge_agent.keeper.processes import trees
from gpufleet.edge_agent.keeper.processes.stop import StopProgress, advance_stop
from gpufleet.edge_agent.keeper.protocol import Exec, ExecOrder, ExecRefused, ProcessEnd, Task
from gpufleet.edge_agent.keeper.records import Records
from gpufleet.edge_agent.keeper.tasks import Tasks
from gpufleet.edge_agent.logs.cap import LAST_READ_S, load_limits
from gpufleet.edge_agent.storage.disk import shortfall_bytes
from gpufleet.edge_agent.storage.state_dir import EXEC_JOURNAL, exec_dir, same_boot
from gpufleet.schemas.units import format_duration

GRACE_S = 5.0
KEEP_OUTPUT_S = 3600.0
KEEP_RECORD_S = 86400.0
SWEEP_INTERVAL_S = 10.0
MAX_REMOVED_PER_SWEEP = 1000
MAX_LIVE_PER_ATTEMPT = 64
MAX_RECORDS_PER_USER = 20_000


class Execs:
    def __init__(self, directory: Path, incarnation: str, tasks: Tasks, parents: Parents) -> None:
        self.terminals = tasks.terminals
        self._directory = directory
        self._records = Records(directory / EXEC_JOURNAL, Exec)
        self._incarnation = incarnation
        self._tasks = tasks
        self._known: dict[str, Exec] = {}
        self._live: dict[str, Exec] = {}
        self._parents = parents
        self._adopted: set[str] = set()  # an earlier keeper started it, or its parent was killed
        self._stops: dict[str, StopProgress] = {}
        self._sweep_at = 0.0
        for run in self._records.load():
            self._known[run.key] = run
            if run.ended_at is None:
                self._adopt(run)

    @property
    def max_wait_s(self) -> float:
        """The longest that the keeper may sleep before it calls `advance`."""
        return POLL_INTERVAL_S if self._live else self.terminals.max_wait_s

    def log_writers(self) -> list[tuple[str, int]]:
        return [(str(exec_dir(self._directory, key)), 0) for key in self._live]

    def handle(self, order: ExecOrder) -> Exec:
        """Raises ExecRefused."""
        run = self._known.get(order["key"])
        if order["op"] == "start":
            return run or self._start(order)
        if order["op"] == "stop":
            # Record an unknown command as stopped, because its start order may still be on the way.
            run = run or self._record(order)
            run.discard |= order["discard"]
            if run.ended_at is None:
                self._stop(run, _interruption("stopped by its caller"))
            elif run.discard:
                self._remove_output(run)
            self._records.save(run)
        if run is None:
            raise ExecRefused("not_found", "it has had no command with this request_id")
        return run

    def advance(self) -> None:
        for run in list(self._live.values()):
            unseen = run.outcome is None and run.mark not in self._parents
            if unseen and not (run.pid and trees.is_running(run.pid, run.start_ticks)):
                self._main_ended(run, UNSEEN)
            if since_boot_s() >= run.began_s + run.time_limit_s and run.key not in self._stops:
                reason = f"reached its time limit of {format_duration(run.time_limit_s)}"
                self._stop(run, ProcessEnd(cause="time_limit", exit_code=None, reason=reason))
            if stop := self._stops.get(run.key):
                if tree := self._tree(run):
                    advance_stop(tree, stop)
                elif run.mark not in self._parents:
                    self._end(run)
        self.terminals.advance()
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + SWEEP_INTERVAL_S
            self._sweep()
            with contextlib.suppress(OSError):
                self._make_room()

    def _record(self, order: ExecOrder) -> Exec:
        if sum(run.user == order["user"] for run in self._known.values()) >= MAX_RECORDS_PER_USER:
            raise ExecRefused(
                "over_quota", f"its machine takes {MAX_RECORDS_PER_USER} of your commands a day"
            )
        run = Exec(key=order["key"], user=order["user"], incarnation=self._incarnation)
        self._known[run.key] = self._live[run.key] = run
        run.mark, run.began_s = trees.new_mark(), since_boot_s()
        return run

    def _host(self, order: ExecOrder) -> Task:
        task = self._tasks.running_in(order["log_dir"])
        if task is None or task.launch is None:
            raise ExecRefused("not_found", "it is not running on this machine")
        if not (order["admin"] or order["user"] == task.launch["owner"]):
            raise ExecRefused("forbidden", f"only {task.launch['owner']} and admins may run commands in it")
        if sum(run.inside == task.key for run in self._live.values()) >= MAX_LIVE_PER_ATTEMPT:
            raise ExecRefused("over_quota", f"{MAX_LIVE_PER_ATTEMPT} commands already run in it; end some")
        return task

    def _start(self, order: ExecOrder) -> Exec:
        task = self._host(order)
        assert task.launch is not None
        run = self._record(order)
        run.inside, run.time_limit_s, run.has_output = task.key, order["time_limit_s"], True
        launch = task.launch.copy()
        launch["argv"], launch["workdir"] = order["argv"], launch["workdir"] or task.scratch
        launch["log_dir"], launch["attempt"] = str(exec_dir(self._directory, run.key)), 0
        launch["owner"], launch["window"], launch["piped"] = run.user, order.get("window"), "piped" in order
        launch["notice"], launch["handed_over"], launch["output_files"] = None, [], []
        if "term" in order:
            launch["env"] = launch["env"] | {"TERM": order["term"]}
        run.has_input = "window" in order or "piped" in order
        try:
            self._records.save_or_raise(run)
            launch = podman.exec_launch(task, launch)
            launch = self.terminals.connected(launch, lambda why: self._stop(run, _interruption(why)))
            on_notes = functools.partial(self._on_notes, run)
            self._parents.start(launch, [task.mark, run.mark], self._tasks.cores_of(task), on_notes)
        except (StartFailed, OSError, ValueError) as error:
            run.outcome = failure(error)
            self._end(run)
        return run

    def _on_notes(self, run: Exec, notes: ParentNotes) -> None:
        if notes.pid is not None:
            run.pid, run.start_ticks = notes.pid, notes.start_ticks
        if notes.outcome and run.outcome is None:
            self._main_ended(run, notes.outcome)
        if notes.is_over and notes.finished_at is None:
            self._adopted.add(run.key)
        self._tasks.on_exec_change(run.inside, notes.cpu_s)
        self._records.save(run)

    def _adopt(self, run: Exec) -> None:
        self._live[run.key] = run
        if run.incarnation != self._incarnation:
            rebooted = not same_boot(run.incarnation, self._incarnation)
            reason = "the machine restarted" if rebooted else "the agent's state directory was replaced"
            run.outcome = ProcessEnd(cause="unknown", exit_code=None, reason=reason)
            self._end(run)
            return
        self._adopted.add(run.key)
        host = self._tasks.known.get(run.inside)
        self._parents.adopt([host.mark if host else 0, run.mark], functools.partial(self._on_notes, run))
        if run.outcome or run.stopped_as:
            self._stops[run.key] = StopProgress(time.monotonic() + GRACE_S)
        elif run.has_input:
            self._stop(run, _interruption("its keeper was restarted, which closed its input"))

    def _stop(self, run: Exec, why: ProcessEnd) -> None:
        """A command that is already being stopped keeps its first cause."""
        if run.key not in self._stops:
            run.stopped_as = why
            self._stops[run.key] = StopProgress(time.monotonic() + GRACE_S)
            self._records.save(run)

    def _main_ended(self, run: Exec, outcome: ProcessEnd) -> None:
        if run.stopped_as:
            outcome = run.stopped_as | {"exit_code": outcome["exit_code"]}
        elif self._tasks.is_ending(run.inside):
            outcome = outcome | {"cause": "interrupted", "reason": "the instance ended under it"}
        run.outcome = outcome
        self._stops.setdefault(run.key, StopProgress(time.monotonic() + GRACE_S))
        self._records.save(run)

    def _tree(self, run: Exec) -> list[trees.ProcessStat]:
        roots = [run.pid] if run.pid and trees.is_running(run.pid, run.start_ticks) else []
        roots += self._parents.children(run.mark)
        if run.key in self._adopted:
            roots += trees.by_mark(trees.all_pids(), trees.EXEC).get(run.mark, [])
        return [process for process in trees.with_descendants(roots) if not process.dead]

    def _end(self, run: Exec) -> None:
        self.terminals.end(str(exec_dir(self._directory, run.key)), 0)
        run.ended_at, run.outcome = time.time(), run.outcome or run.stopped_as
        del self._live[run.key]
        self._stops.pop(run.key, None)
        self._adopted.discard(run.key)
        if run.discard:
            self._remove_output(run)
        self._records.save(run)
        self._parents.forget(run.mark)

    def _sweep(self) -> None:
        for run in list(self._known.values()):
            age_s = 0.0 if run.ended_at is None else time.time() - run.ended_at
            if age_s > KEEP_OUTPUT_S and run.has_output:
                self._remove_output(run)
                self._records.save(run)
            if age_s > KEEP_RECORD_S:
                del self._known[run.key]
                self._records.drop(run.key)

    def _make_room(self) -> None:
        limits, before = load_limits(self._directory), time.time() - LAST_READ_S
        spare = [run for run in self._known.values() if run.has_output and (run.ended_at or before) < before]
        for run in sorted(spare, key=lambda run: run.ended_at or 0.0)[:MAX_REMOVED_PER_SWEEP]:
            if not shortfall_bytes(self._directory, limits.min_free_bytes):
                return
            self._remove_output(run)
            self._records.save(run)

    def _remove_output(self, run: Exec) -> None:
        folder = exec_dir(self._directory, run.key)
        with contextlib.suppress(OSError):  # by hand, because importing shutil loads bz2 and lzma
            for file in list(folder.iterdir()):
                file.unlink()
            folder.rmdir()
        run.has_output = False


def _interruption(reason: str) -> ProcessEnd:
    return ProcessEnd(cause="interrupted", exit_code=None, reason=reason)
