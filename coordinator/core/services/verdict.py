"""Judges an update: its canaries, its deadline, and whether it has succeeded or must be rolled back.

Both functions are pure. They take the update's record and give the record that should replace it.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from gpufleet.coordinator.core.services.rollout import IN_FLIGHT, Replica, Stage, at_stage, awaits_canaries
from gpufleet.schemas.messages.services import Update
from gpufleet.schemas.records import Instance
from gpufleet.schemas.units import format_duration


def if_failed(
    update: Update, old: Sequence[Replica], new: Sequence[Replica], timeout_s: float, now: float
) -> Update | None:
    """The update as rolling back or failed, if a new instance crashed or nothing moved for `timeout_s`."""
    crashed = [each.instance for each in new if each.from_update and each.instance.restarts]
    if crashed and update.state == "running":
        first = crashed[0]
        how = first.earlier[-1].reason if first.earlier else None
        return _failed(update, crashed, f"{first.id} on {first.machine} did not stay up", how, now)
    if now - max(update.progress_at, update.canary_passes_at or 0) <= timeout_s:
        return None
    within = f"within {format_duration(timeout_s)}"
    if late := at_stage(new, Stage.STARTING):
        return _failed(update, late, f"{late[0].id} was not ready {within}", late[0].reason, now)
    # A running update has a reason only while it waits for room. Without one, its next step may yet succeed.
    waiting = update.reason is not None and not at_stage([*old, *new], *IN_FLIGHT)
    if waiting and (left := at_stage(old, Stage.DUE)):
        return _failed(update, left, f"there was no room for the new version {within}", None, now)
    return None


def _failed(update: Update, culprits: list[Instance], what: str, detail: str | None, now: float) -> Update:
    reason = f"{what}: {detail}" if detail else what
    if update.state == "rolling_back":
        return replace(update, state="failed", reason=f"{update.reason}; then, going back, {reason}")
    state = "failed" if update.from_version == update.to_version else "rolling_back"
    failed = tuple(each.id for each in culprits)
    return replace(update, state=state, failed=failed, reason=reason, progress_at=now)


def after_steps(
    update: Update,
    old: Sequence[Replica],
    new: Sequence[Replica],
    now: float,
    *,
    stopped_first: Sequence[str],
    lacks_room: bool,
    paused: bool,
) -> Update:
    """The update with its progress, after a round of steps. It is over once nothing is due or in flight."""
    replicas, running = sorted([*old, *new], key=lambda each: each.instance.index), update.state == "running"
    total = sum(each.stage is not Stage.LEAVING for each in replicas)
    done = sum(each.ready for each in at_stage(new, Stage.STARTING, Stage.STEADY))
    # Only a new high counts as progress, or an instance that flaps would put off the deadline for ever.
    progressed = done > update.done or bool(stopped_first)
    update = replace(
        update,
        done=min(update.done, total) if running and not progressed else done,
        total=total,
        progress_at=now if progressed else update.progress_at,
        stopped_first=tuple(dict.fromkeys((*update.stopped_first, *stopped_first))),
        deferred=tuple(each.instance.id for each in replicas if each.deferred),
    )
    if running:
        update = replace(update, reason="waiting for room for the new version" if lacks_room else None)
    if at_stage(replicas, *IN_FLIGHT):  # a canary that stops serving starts its time again
        return replace(update, canary_passes_at=None) if awaits_canaries(update, now) else update
    if awaits_canaries(update, now) and not paused:
        tried = update.done > 0 or not total  # no canary has run while every instance is unreachable
        if update.canary_passes_at is None and tried and not lacks_room:
            return replace(update, canary_passes_at=now + update.pace.canary_time)
    elif not at_stage(old, Stage.DUE):
        return replace(update, state="succeeded" if running else "failed")
    return update
