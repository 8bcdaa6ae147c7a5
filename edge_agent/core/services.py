"""Runs a service between its start and its stop: restarts, backoff, readiness, and turns on a shared GPU.

Timers use seconds since boot, which never jump and stay valid when the agent restarts. Each timer starts at
the first tick of its phase, so only `tick` needs that clock.
"""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gpufleet.edge_agent.core import past, use
from gpufleet.edge_agent.core.state import AgentState, Attempt, Forget, save
from gpufleet.schemas.messages.link import Ending

FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 60.0
STEADY_AFTER_S = 60.0  # an attempt that lives this long resets the backoff
READY_UNCHECKED_AFTER_S = 1.0
MAX_MISSES = 3
_MAX_QUOTED_CHARS = 120  # of a reason; one report must fit this for every service on the machine


class Check(Struct, frozen=True):
    """The readiness check of one attempt."""

    key: str  # the assignment's key
    restarts: int
    port: int
    path: str | None  # None for a TCP connect


def next_backoff_s(last_s: float) -> float:
    return min(max(2 * last_s, FIRST_BACKOFF_S), MAX_BACKOFF_S)


def restarts_after(attempt: Attempt, ending: Ending) -> bool:
    """Whether this ending leads to a restart on this machine, instead of ending the assignment."""
    refused_first = ending.cause == "refused" and not attempt.restarts
    return attempt.service and attempt.listed and not attempt.stopping and not refused_first


def restart_later(state: AgentState, attempt: Attempt, ending: Ending) -> None:
    ran = ending.cause != "refused"
    if state.keeper_up:
        state.effects.orders.append(Forget(attempt.run_key, ran))
    if ran:
        record_end(state, attempt, ending)
    reset_attempt(state, attempt, attempt.restarts + ran)
    attempt.backoff_s, attempt.resting = next_backoff_s(attempt.backoff_s), True
    if not ran:
        attempt.unready = ending.reason
        return
    attempt.unready = f"waits to restart: {ending.reason[:_MAX_QUOTED_CHARS] or 'it exited'}"


def record_end(state: AgentState, attempt: Attempt, ending: Ending) -> None:
    """For an attempt that another will follow on this machine."""
    past.keep(state, attempt, use.with_use(attempt, ending))
    attempt.last_ending = replace(ending, use=None)  # it is in every report, so keep it small


def reset_attempt(state: AgentState, attempt: Attempt, restarts: int) -> None:
    """Resets the record for the service's next attempt, and puts it last in the queue for its GPUs."""
    attempt.restarts, attempt.misses, attempt.inherited_from = restarts, 0, ""
    attempt.mark = attempt.pid = attempt.started_at = attempt.since_s = attempt.unready = attempt.meter = None
    attempt.launched = attempt.resting = attempt.exited = attempt.ready = attempt.loaded = False
    state.attempts[attempt.assignment.key] = state.attempts.pop(attempt.assignment.key)
    _changed(state, attempt)


def tick(state: AgentState, attempt: Attempt, since_boot_s: float) -> None:
    if not (attempt.resting or attempt.mark is not None):
        return
    if attempt.since_s is None:
        attempt.since_s = since_boot_s
        save(state, attempt)
    age_s = since_boot_s - attempt.since_s
    if attempt.resting:
        if age_s >= attempt.backoff_s:
            attempt.resting, attempt.since_s = False, None
            save(state, attempt)
        return
    if attempt.backoff_s and age_s >= STEADY_AFTER_S and attempt.serving:
        attempt.backoff_s = 0.0
        save(state, attempt)
    if (spec := state.specs.get(attempt.assignment.spec)) is None:
        return
    if _check(state, attempt):
        if not attempt.loaded and age_s >= spec.ready_timeout_s:
            attempt.loaded = True
            save(state, attempt)
    elif age_s >= READY_UNCHECKED_AFTER_S and attempt.serving and state.keeper_up:
        _set_ready(state, attempt)


def checks(state: AgentState) -> set[Check]:
    """The readiness checks that should be running now."""
    return {check for each in state.attempts.values() if each.serving and (check := _check(state, each))}


def record_check(state: AgentState, check: Check, failure: str | None) -> None:
    """An attempt that shares the GPU, and was waiting for this service, starts at the next tick."""
    attempt = state.attempts.get(check.key)
    if attempt is None or attempt.restarts != check.restarts or not attempt.serving:
        return
    attempt.misses = attempt.misses + 1 if failure else 0
    if failure is None:
        _set_ready(state, attempt)
    elif not attempt.ready or attempt.misses >= MAX_MISSES:
        set_unready(state, attempt, failure)


def set_unready(state: AgentState, attempt: Attempt, why: str | None) -> None:
    if attempt.ready or attempt.unready != why:
        attempt.ready, attempt.unready = False, why
        _changed(state, attempt)


def is_loading(state: AgentState, attempt: Attempt) -> bool:
    """Model servers measure free GPU memory while they load, so other starts on that GPU must wait."""
    return attempt.live and not attempt.loaded and _check(state, attempt) is not None


def held_back_by(attempt: Attempt, ahead: Iterable[Attempt]) -> Attempt | None:
    gpus = set(attempt.assignment.booking.gpus)
    return next((other for other in ahead if gpus.intersection(other.assignment.booking.gpus)), None)


def _check(state: AgentState, attempt: Attempt) -> Check | None:
    spec, port = state.specs.get(attempt.assignment.spec), attempt.assignment.booking.port
    if not attempt.service or spec is None or spec.ready is None or port is None:
        return None
    path = None if spec.ready == "tcp" else spec.ready.partition(":")[2]
    return Check(attempt.assignment.key, attempt.restarts, port, path)


def _set_ready(state: AgentState, attempt: Attempt) -> None:
    if not attempt.ready:
        attempt.ready, attempt.loaded, attempt.unready = True, True, None
        _changed(state, attempt)


def _changed(state: AgentState, attempt: Attempt) -> None:
    save(state, attempt)
    state.effects.report = True
