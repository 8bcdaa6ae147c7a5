"""When a task's time is up, and when the signal that announces it is due. Times are seconds since boot."""

import math

from gpufleet.edge_agent.keeper.protocol import Task


def limit_s(task: Task) -> float:
    return math.inf if task.time_limit_s is None else task.began_s + task.time_limit_s


def signal_s(task: Task) -> float:
    """Infinite if it has no signal, or has had it."""
    return limit_s(task) - task.signal_before_s if task.signal and not task.signal_sent else math.inf


def next_s(task: Task) -> float:
    return min(limit_s(task), signal_s(task))


def change(task: Task, time_limit_s: float | None, now_s: float) -> None:
    """If that moves the signal's moment into the future again, the new limit gets a signal of its own."""
    task.time_limit_s = time_limit_s
    if limit_s(task) - task.signal_before_s > now_s:
        task.signal_sent = False
