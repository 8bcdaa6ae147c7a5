"""Brings instances to their service's version, and judges the update that changed it.

Outdated instances are replaced whether or not an update is under way, which is how a machine that
missed one catches up. An update adds the pace, the verdict, and the way back.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import to_builtins
from msgspec.structs import replace

from gpufleet.coordinator.core.model.fleet import Fleet
from gpufleet.coordinator.core.services import room
from gpufleet.coordinator.core.services.roster import (
    ServiceRoster,
    change_service,
    remove_replica,
    retire,
    roster_of,
    serves,
)
from gpufleet.schemas.messages.services import Pace, Update
from gpufleet.schemas.records import Instance
from gpufleet.schemas.units import format_duration

MAX_UPDATES_KEPT = 5


def begin(
    fleet: Fleet,
    roster: ServiceRoster,
    kind: Literal["update", "rollback", "restart"],
    version: int,
    pace: Pace,
) -> None:
    """Takes the place of any update that is under way."""
    job, past = roster.job, roster.service.updates
    good_version = job.version
    if past and past[-1].under_way:
        good_version = past[-1].from_version
        past = (*past[:-1], replace(past[-1], state="cancelled", reason=f"a {kind} took its place"))
    update = Update(
        number=past[-1].number + 1 if past else 1,
        kind=kind,
        from_version=good_version,
        to_version=version,
        pace=pace,
        started_at=fleet.now.wall,
        progress_at=fleet.now.wall,
        total=len(roster.replicas),
    )
    fleet.put(replace(job, version=version))
    change_service(fleet, job.id, updates=(*past, update)[-MAX_UPDATES_KEPT:])
    fleet.announce("job", job.id, "update", **to_builtins(update))


def under_way(roster: ServiceRoster) -> Update | None:
    updates = roster.service.updates
    return updates[-1] if updates and updates[-1].under_way else None


def proceed(fleet: Fleet, job_id: int) -> None:
    roster = roster_of(fleet, job_id)
    update = under_way(roster)
    if update is None and all(
        each.version == roster.job.version and not _is_outdated(roster, None, each)
        for each in roster.replicas
    ):
        return
    fleet.services.restless[job_id] = None
    if any(each.machine in fleet.attendance.awaited for each in roster.replicas):
        return
    if update is not None and (failure := _failure(fleet, roster, update)):
        _fail(fleet, roster, update, *failure)
        return
    stopped_first, stuck = _replace_outdated(fleet, roster, update)
    if update is not None:
        roster = roster_of(fleet, job_id)
        _record(fleet, roster, roster.service.updates[-1], stopped_first, stuck)


def _is_outdated(roster: ServiceRoster, update: Update | None, instance: Instance) -> bool:
    if instance.phase == "pending":
        return False
    restarting = update is not None and update.kind == "restart" and instance.update < update.number
    missed = any(
        past.kind == "restart" and instance.update < past.number and instance.id in past.deferred
        for past in roster.service.updates
        if past.state == "succeeded"
    )
    return restarting or missed or instance.version != roster.job.version


def _outdated(fleet: Fleet, roster: ServiceRoster, update: Update | None) -> list[Instance]:
    """Those that can be reached, and that nothing is being done about yet."""
    return [
        each
        for each in roster.replicas
        if _is_outdated(roster, update, each) and each.stop_as is None and not _must_wait(fleet, each)
    ]


def _must_wait(fleet: Fleet, instance: Instance) -> bool:
    tied_to_drain = instance.home is not None and instance.machine in fleet.draining
    return tied_to_drain or instance.machine in fleet.attendance.silent


def _in_flight(fleet: Fleet, roster: ServiceRoster, update: Update | None) -> list[Instance]:
    """Instances that are on their way out or in, on machines that can be reached."""

    cancelled = {past.number for past in roster.service.updates[-2:] if past.state == "cancelled"}

    def moves(each: Instance) -> bool:
        if each.phase == "pending":
            ours = each.replaces is not None or (update is not None and each.id in update.stopped_first)
            return ours and not roster.service.paused
        unready = not each.ready or each.replaces is not None
        new = update is None or each.update >= update.number or each.update in cancelled
        return each.stop_as is not None or (unready and new and not _is_outdated(roster, update, each))

    silent = fleet.attendance.silent
    return [
        each
        for each in roster.replicas + roster.going
        if moves(each) and (each.machine or each.home) not in silent
    ]


def _replace_outdated(fleet: Fleet, roster: ServiceRoster, update: Update | None) -> tuple[list[str], bool]:
    """Gives the instances that it stopped first, and whether one had to be left for lack of room."""
    pace = update.pace if update else Pace()
    outdated = sorted(_outdated(fleet, roster, update), key=lambda each: each.ready)
    at_once = len(roster.replicas) if pace.update_strategy == "parallel" else max(pace.max_unavailable, 1)
    turns = at_once - len(_in_flight(fleet, roster, update))
    allowed = len(outdated)
    if update is not None and _holds_for_canaries(fleet, update):
        allowed = pace.canary - sum(
            _is_new(update, each) or each.stop_as is not None
            for each in roster.replicas
            if each.machine not in fleet.attendance.silent
        )
    stopped_first, stuck = [], False
    for instance in outdated:
        # One that does not serve costs nothing to stop, so it needs no turn.
        if allowed <= 0 or (turns <= 0 and instance.ready):
            break
        in_place = not instance.ready or (update is not None and update.kind == "restart")
        if not in_place and room.start_replacement(fleet, roster, instance):
            pass
        elif (in_place or pace.max_unavailable) and room.room_for(fleet, roster, instance, in_its_place=True):
            retire(fleet, instance, f"starting again as version {roster.job.version}", come_back=True)
            stopped_first.append(instance.id)
        else:
            stuck = True
            continue
        turns, allowed, roster = turns - 1, allowed - 1, roster_of(fleet, instance.job)
    return stopped_first, stuck


def _is_new(update: Update, instance: Instance) -> bool:
    if instance.phase == "pending":
        return instance.id in update.stopped_first or instance.replaces is not None
    return instance.update >= update.number and instance.version == update.to_version


def _holds_for_canaries(fleet: Fleet, update: Update) -> bool:
    passed = update.canary_passes_at is not None and update.canary_passes_at <= fleet.now.wall
    return update.state == "running" and update.pace.canary > 0 and not passed


def _failure(fleet: Fleet, roster: ServiceRoster, update: Update) -> tuple[list[Instance], str] | None:
    crashed = [each for each in roster.replicas if each.restarts and _is_new(update, each)]
    if crashed and update.state == "running":
        how = crashed[0].earlier[-1].reason if crashed[0].earlier else None
        return crashed, f"{crashed[0].id} on {crashed[0].machine} did not stay up" + (
            f": {how}" if how else ""
        )
    timeout_s = roster.request.ready_timeout
    if fleet.now.wall - max(update.progress_at, update.canary_passes_at or 0) <= timeout_s:
        return None
    if late := [each for each in _in_flight(fleet, roster, update) if each.stop_as is None]:
        why = f": {late[0].reason}" if late[0].reason else ""
        return late, f"{late[0].id} was not ready within {format_duration(timeout_s)}{why}"
    if update.reason and not _in_flight(fleet, roster, update) and (left := _outdated(fleet, roster, update)):
        return left, f"there was no room for the new version within {format_duration(timeout_s)}"
    return None


def _fail(
    fleet: Fleet, roster: ServiceRoster, update: Update, culprits: Sequence[Instance], reason: str
) -> None:
    if update.state == "rolling_back":
        _save(
            fleet,
            roster,
            replace(update, state="failed", reason=f"{update.reason}; then, going back, {reason}"),
        )
        return
    state = "failed" if update.from_version == update.to_version else "rolling_back"
    failed = tuple(each.id for each in culprits)
    fleet.put(replace(roster.job, version=update.from_version))
    _save(
        fleet, roster, replace(update, state=state, failed=failed, reason=reason, progress_at=fleet.now.wall)
    )


def _record(fleet: Fleet, roster: ServiceRoster, old: Update, stopped_first: list[str], stuck: bool) -> None:
    now = fleet.now.wall
    current = [each for each in roster.replicas if not _is_outdated(roster, old, each)]
    update = replace(
        old,
        done=sum(serves(fleet, each) for each in current),
        total=len(roster.replicas),
        stopped_first=tuple(dict.fromkeys((*old.stopped_first, *stopped_first))),
        deferred=tuple(
            e.id
            for e in roster.replicas
            if _must_wait(fleet, e) and (_is_outdated(roster, old, e) or not e.ready)
        ),
    )
    # Only a gain counts, or an instance that flaps would keep an update alive for ever.
    if update.done > old.done or stopped_first:
        update = replace(update, progress_at=now)
    elif update.state == "running":
        update = replace(update, done=min(old.done, update.total))
    if update.state == "running":
        update = replace(update, reason="waiting for room for the new version" if stuck else None)
    if not _in_flight(fleet, roster, update):
        if _holds_for_canaries(fleet, update) and not roster.service.paused:
            tried = update.done > 0 or not roster.replicas  # it proves nothing while all are out of reach
            if update.canary_passes_at is None and tried and not stuck:
                update = replace(update, canary_passes_at=now + update.pace.canary_time)
        elif not _outdated(fleet, roster, update):
            update = replace(update, state="succeeded" if update.state == "running" else "failed")
    elif _holds_for_canaries(fleet, update):
        update = replace(update, canary_passes_at=None)
    if update != old:
        _save(fleet, roster, update)


def _save(fleet: Fleet, roster: ServiceRoster, update: Update) -> None:
    job_id, previous = roster.job.id, roster.service.previous_version
    if update.state == "succeeded" and update.from_version != update.to_version:
        previous = update.from_version
    change_service(fleet, job_id, updates=(*roster.service.updates[:-1], update), previous_version=previous)
    fleet.announce("job", job_id, "update", **to_builtins(update))
    if not update.under_way:
        _trim_standing(fleet, roster)
        instances = roster.replicas + roster.going + list(roster.replaced.values())
        in_use = {previous, fleet.state.jobs[job_id].version, *(each.version for each in instances)}
        for template in [t for version, t in fleet.state.templates(job_id).items() if version not in in_use]:
            fleet.delete(template)
            fleet.specs.pop(job_id, None)


def _trim_standing(fleet: Fleet, roster: ServiceRoster) -> None:
    """`fill` removes nothing, so a lower count, or the way back from a higher one, has to."""
    versions = fleet.state.templates(roster.job.id)
    count = versions[fleet.state.jobs[roster.job.id].version].request.count or 1
    if roster.request.standing and any((each.request.count or 1) > count for each in versions.values()):
        surplus = roster.on_machines()
        for each in reversed(roster.replicas):
            if each.home is not None and surplus[each.home] > count:
                surplus[each.home] -= 1
                remove_replica(fleet, roster, each, f"its machine keeps {count}")
