"""The job's command: starts this machine's tasks, passes on the signal, and asks for the requeue."""

import json
import os
import signal
import sys
from pathlib import Path

from gpufleet.submitit.stage import REQUEUE_EXIT, Plan, Stage, own_part

ANNOUNCEMENT_S = 300.0  # the submitter first renames a file for each element


def main(stage: Stage) -> int:
    try:
        plan = stage.plan()
    except OSError as error:
        sys.exit(
            f"{os.environ['GPUFLEET_MACHINE']} cannot read {stage.path}: {error.strerror}. "
            "submitit's folder must be on a file system that you and the machines share"
        )
    warning = signal.Signals[f"SIG{plan.signal}"]
    # The tasks inherit the mask, so an early signal waits until they have loaded their function.
    signal.pthread_sigmask(signal.SIG_BLOCK, [warning])
    if (job_id := stage.job_id(ANNOUNCEMENT_S)) is None:
        sys.exit("the program that submitted this job ended before it had handed over the function")
    mark = stage.checkpoint_mark(own_part())
    mark.unlink(missing_ok=True)
    command = [sys.executable, "-u", "-m", "gpufleet.submitit.task", str(stage.path)]
    tasks = [
        os.posix_spawn(sys.executable, command, {**os.environ, **_variables(plan, job_id, local_rank)})
        for local_rank in range(plan.tasks_per_node)
    ]
    code = _supervise(tasks, warning)
    return REQUEUE_EXIT if mark.exists() else 1 if code == REQUEUE_EXIT else code


def _variables(plan: Plan, job_id: str, local_rank: int) -> dict[str, str]:
    """What `GpufleetJobEnvironment` reads. A job that the task submits inherits no GPUFLEET_ variable."""
    index = int(os.environ["GPUFLEET_INDEX"])
    node = int(own_part().partition("r")[2] or 0) if plan.is_array else index
    nodes = len(json.loads(os.environ.get("GPUFLEET_PEERS", "{}"))) or 1
    values = {
        "JOB_ID": job_id,
        "NUM_NODES": nodes,
        "NUM_TASKS": nodes * plan.tasks_per_node,
        "NODE": node,
        "LOCAL_RANK": local_rank,
        "GLOBAL_RANK": node * plan.tasks_per_node + local_rank,
    }
    if plan.is_array:
        values |= {"ARRAY_JOB_ID": job_id, "ARRAY_TASK_ID": index}
    if nodes > 1:
        values["MASTER_ADDR"] = os.environ["MASTER_ADDR"]
    variables = {f"GPUFLEET_SUBMITIT_{name}": str(value) for name, value in values.items()}
    added = json.loads(os.environ["GPUFLEET_ADDED"])
    if threads := added.get("OMP_NUM_THREADS"):
        added["OMP_NUM_THREADS"] = str(max(int(threads) // plan.tasks_per_node, 1))
        variables |= {"OMP_NUM_THREADS": added["OMP_NUM_THREADS"], "GPUFLEET_ADDED": json.dumps(added)}
    return variables | {"SUBMITIT_EXECUTOR": "gpufleet"}


def _supervise(tasks: list[int], warning: signal.Signals) -> int:
    """Waits for all tasks, or for the first to fail. The keeper stops those that outlive this process."""
    running, is_warned, failure = set(tasks), False, 0

    def pass_on(*_: object) -> None:
        nonlocal is_warned
        is_warned = True
        for pid in running:
            os.kill(pid, warning)

    signal.signal(signal.SIGTERM, lambda *_: None)  # a stop reaches the tasks too, and one may be saving
    signal.signal(warning, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [warning])
    # After the signal, the first task may be writing a checkpoint.
    while running and (not failure or (is_warned and tasks[0] in running)):
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended
        running.discard(ended.si_pid)  # before it is reaped, so that `pass_on` never signals a free pid
        code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
        if code < 0:
            print(f"a task was killed by signal {-code} ({signal.strsignal(-code)})", file=sys.stderr)
        failure = failure or (128 - code if code < 0 else code)
    return failure


if __name__ == "__main__":
    sys.exit(main(Stage(Path(sys.argv[1]))))
