"""Keeps a sweep off a machine on which its elements keep failing while they do well elsewhere.

A failure is quick, so such a machine always has room and would take every element. Each job counts its
failures in a row on each machine. After a failure the machine rests briefly for that job. Once the streak
is too long for chance, the machine is suspect: it rests for long, and then gets a single element as a trial.
A success there ends the streak, and so does an element that outlasts a long rest.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from msgspec.structs import replace

from gpufleet.coordinator.core.model.state import StoredState
from gpufleet.coordinator.core.placement.fit import capacity
from gpufleet.coordinator.core.placement.model import Demand, Room, demand_of
from gpufleet.schemas.messages.views import WarningView
from gpufleet.schemas.records import BOOKED, Instance, Job, Streak

SHORT_REST_S = 2.0  # for each failure of the streak
FIRST_LONG_REST_S = 600.0
MAX_REST_S = 6 * 3600.0
MIN_SUSPECT_FAILURES = 3
UNLIKELY = 0.001
MAX_STREAKS = 64  # of one job
MAX_WITNESSES = 100  # how many elements in each phase are searched for one that does well
# The other causes say nothing about the machine, or the leader has dealt with the machine already.
COUNTED_CAUSES = ("exited", "signalled", "out_of_memory", "start_failed")

Outlook = Callable[[str], Room | None]  # what a machine can give once its tasks have ended


def after_success(job: Job, machine: str) -> Job:
    if machine not in job.streaks:
        return job
    streaks = dict(job.streaks)
    forgiven = job.forgiven + streaks.pop(machine).failures
    return replace(job, streaks=streaks, forgiven=forgiven)


def after_failure(job: Job, failed: Instance, succeeded: int, now: float) -> Job:
    streaks, machine = dict(job.streaks), failed.machine or ""
    streak = streaks.pop(machine, Streak())
    streak = replace(streak, failures=streak.failures + 1, index=failed.index)
    if not streak.long_rests:
        # How often elements fail on machines that are sound. The 10 keeps it low while little is known.
        usual = job.forgiven / (job.forgiven + succeeded + 10)
        if streak.failures >= MIN_SUSPECT_FAILURES and usual**streak.failures < UNLIKELY:
            streak = _with_long_rest(streak, now)
        elif not job.forgiven and len(streaks) < MAX_STREAKS - 1:  # else failures are common in this job
            streak = replace(streak, rests_until=now + SHORT_REST_S * streak.failures)
    if len(streaks) == MAX_STREAKS:
        del streaks[min(streaks, key=lambda name: streaks[name].failures)]
    return replace(job, streaks=streaks | {machine: streak})


def after_placement(job: Job, machine: str, now: float) -> Job:
    """On a suspect machine whose rest is over this is the trial, and the next rest starts with it."""
    streak = job.streaks.get(machine)
    if streak is None or streak.rests_until is not None or not streak.long_rests:
        return job
    return replace(job, streaks=job.streaks | {machine: _with_long_rest(streak, now)})


def _with_long_rest(streak: Streak, now: float) -> Streak:
    rest_s = min(FIRST_LONG_REST_S * 4 ** min(streak.long_rests, 8), MAX_REST_S)
    return replace(streak, long_rests=streak.long_rests + 1, rests_until=now + rest_s)


def after_rests(state: StoredState, job: Job, now: float) -> Job:
    """Ends the rests that are over, and any that another leader's wrong clock made too long."""
    for machine, streak in job.streaks.items():
        if streak.rests_until is not None and not now < streak.rests_until <= now + 2 * MAX_REST_S:
            streaks = job.streaks | {machine: replace(streak, rests_until=None)}
            if streak.long_rests and any(each.job == job.id for each in state.booked_on(machine).values()):
                del streaks[machine]
            job = replace(job, streaks=streaks)
    return job


def is_better_last(job: Job, pending: Instance) -> bool:
    """Whether a retry should let a new element go first, as its machine would else only get it back."""
    streak = job.streaks.get(pending.failed_on[-1]) if pending.failed_on else None
    return streak is not None and streak.rests_until is None


def avoided(state: StoredState, outlook: Outlook, job: Job, demand: Demand) -> tuple[str, ...]:
    """The machines that the next element must not get. None, unless the job does well on another."""
    resting = {name for name, streak in job.streaks.items() if streak.rests_until is not None}
    suspect = {name for name in resting if job.streaks[name].long_rests}
    for names in (resting, suspect):
        if names and _does_well_elsewhere(state, outlook, job, demand, names):
            return tuple(sorted(names))
    return ()


def _does_well_elsewhere(
    state: StoredState, outlook: Outlook, job: Job, demand: Demand, names: set[str]
) -> bool:
    """Whether an element has succeeded, or runs, on another machine that could take the next."""
    seen, by_phase = set(names), state.members(job.id).by_phase
    for phase in (*BOOKED, "succeeded"):
        for witness in islice(reversed(by_phase.get(phase, {}).values()), MAX_WITNESSES):
            if (machine := witness.machine or "") not in seen:
                seen.add(machine)
                if (room := outlook(machine)) and capacity(room, demand):
                    return True
    return False


def warnings(state: StoredState, outlook: Outlook, job: Job) -> Iterator[WarningView]:
    suspects = {name for name, streak in job.streaks.items() if streak.long_rests and name in state.machines}
    if suspects and _does_well_elsewhere(state, outlook, job, demand_of(state.request(job)), suspects):
        for name in sorted(suspects):
            streak = job.streaks[name]
            yield WarningView(
                kind="failing",
                instance=f"{job.id}-{streak.index}",
                job=str(job.id),
                user=job.user,
                machine=name,
                gpus=[],
                message=f"job {job.id} failed {streak.failures} times in a row on {name} but not elsewhere, "
                f"so it {'avoided' if job.ended else 'avoids'} that machine",
                simulated=state.machines[name].inventory.simulated,
            )
