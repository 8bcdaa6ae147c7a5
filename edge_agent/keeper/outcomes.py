"""Why a process ended, in the words that its owner reads."""

import os
import signal

from gpufleet.edge_agent.keeper import podman
from gpufleet.edge_agent.keeper.isolation import cgroups, enforcement
from gpufleet.edge_agent.keeper.parent.failure import StartFailed
from gpufleet.edge_agent.keeper.protocol import ProcessEnd, Task
from gpufleet.schemas.units import format_duration

UNSEEN = ProcessEnd(
    cause="unknown", exit_code=None, reason="its parent process was gone, so nobody saw how it ended"
)


def failure(error: Exception) -> ProcessEnd:
    reason = error.reason if isinstance(error, StartFailed) else f"cannot start it: {error}"
    return ProcessEnd(cause="start_failed", exit_code=None, reason=reason)


def outcome_of(wait_status: int) -> ProcessEnd:
    code = os.waitstatus_to_exitcode(wait_status)
    if code >= 0:
        return ProcessEnd(cause="exited", exit_code=code, reason=f"exited with code {code}" if code else "")
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return ProcessEnd(cause="signalled", exit_code=128 - code, reason=f"killed by {name}")


def explained(task: Task, outcome: ProcessEnd, *, shut_down: bool, stopped: bool) -> ProcessEnd:
    """The outcome of a task's main process, with the cause that lies behind it."""
    told = podman.explain(task, outcome).copy()
    if shut_down:
        told.update({"cause": "interrupted", "reason": "the machine's keeper was shut down"})
    elif task.timed_out_s is not None and task.time_limit_s is not None:
        reason = f"reached its time limit of {format_duration(task.time_limit_s)}"
        told.update({"cause": "time_limit", "reason": reason})
    elif outcome["exit_code"] != 0 and not stopped and cgroups.oom_kills(task.cgroup):
        limit = task.limits["memory"] if task.limits else 0
        return enforcement.out_of_memory(outcome, limit, cgroups.peak_bytes(task.cgroup))
    elif not stopped and told["cause"] in ("exited", "signalled"):
        return enforcement.with_refused_forks(told, task.cgroup)
    return told
