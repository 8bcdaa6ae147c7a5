"""How an attempt is stopped, how it ends, and when another follows it."""

from typing import Literal

from msgspec.structs import replace

from gpufleet.coordinator.core.model import streaks
from gpufleet.coordinator.core.model.fleet import Fleet
from gpufleet.coordinator.core.model.versions import request_for
from gpufleet.schemas.messages.link import Cause, Ending
from gpufleet.schemas.messages.views import EarlierAttempt
from gpufleet.schemas.records import Instance, Job, Outcome

MAX_EARLIER = 10
FIRST_PAUSE_S = 1.0  # before a retry; it doubles with each
MAX_PAUSE_S = 60.0


def stop_instance(
    fleet: Fleet, instance: Instance, outcome: Outcome | Literal["pending"], reason: str
) -> None:
    """With `pending` it starts again afterwards."""
    if instance.phase == "pending":
        fleet.put(replace(instance, phase=outcome, reason=reason, ended_at=fleet.now.wall, not_before=None))
    else:
        fleet.put(replace(instance, phase="stopping", stop_as=outcome, reason=reason))


def evict(fleet: Fleet, instance: Instance, reason: str, fault: Cause | None = None) -> None:
    """Stops an attempt for no fault of its own. It goes again if its job allows retries."""
    if fleet.state.jobs[instance.job].service:
        stop_instance(fleet, instance, "pending", reason)
    else:
        outcome: Outcome = "failed" if fault or may_retry(fleet, instance) else "stopped"
        stop_instance(fleet, replace(instance, cause=fault), outcome, reason)


def end_attempt(fleet: Fleet, instance: Instance, ending: Ending) -> None:
    """Releases the booking. The caller knows that the attempt's last process is gone."""
    job = fleet.state.jobs[instance.job]
    ended = replace(
        instance,
        cause=instance.cause or ending.cause,
        exit_code=ending.exit_code,
        ended_at=ending.at,
        ready=False,
        note=None,
    )
    if job.service and instance.stop_as in (None, "pending") and ending.cause == "lost":
        # Its agent may have numbered attempts that we never heard of, so a new instance takes its place.
        kept = {name: getattr(instance, name) for name in ("version", "home", "env", "dataset", "replaces")}
        fleet.put(replace(ended, phase="failed", reason=ending.reason))
        fleet.put(Instance(job=job.id, index=job.size, **kept))
        fleet.put(replace(job, size=job.size + 1))
        return
    if job.service and instance.stop_as in (None, "pending"):
        fleet.put(
            next_attempt(replace(ended, reason=ended.reason if ended.stop_as else ending.reason), False)
        )
        return
    if instance.stop_as is not None:
        ended = replace(ended, phase=instance.stop_as)
    elif ending.cause == "exited" and ending.exit_code == 0:
        ended = replace(ended, phase="succeeded")
    elif ending.cause == "refused":
        ended = replace(ended, phase="failed", reason=f"{instance.machine} refused it: {ending.reason}")
    else:
        ended = replace(ended, phase="failed", reason=ending.reason or f"exit code {ending.exit_code}")
    if instance.stop_as is None and fleet.state.request(job).elements:
        _count_for_machine(fleet, job, ended)
    # A gang goes again as a whole, once all of its ranks have ended.
    goes_again = may_retry(fleet, ended) and not (job.verdict or fleet.state.request(job).is_gang)
    fleet.put(retried(ended, ended, fleet.now.wall) if ended.phase == "failed" and goes_again else ended)


def _count_for_machine(fleet: Fleet, job: Job, ended: Instance) -> None:
    if ended.phase == "succeeded":
        if (counted := streaks.after_success(job, ended.machine or "")) is not job:
            fleet.put(counted)
    elif ended.cause in streaks.COUNTED_CAUSES:
        succeeded = fleet.state.members(job.id).count("succeeded")
        fleet.put(streaks.after_failure(job, ended, succeeded, fleet.now.wall))


def retried(ended: Instance, culprit: Instance, now: float) -> Instance:
    """The pending instance after a failure: its own, or in a gang that of the rank which failed first."""
    if not costs_retry(culprit):
        return next_attempt(ended, as_retry=False)
    pending = away_from(culprit, next_attempt(ended, as_retry=True))
    if culprit.stop_as or culprit.cause == "lost":  # it was interrupted, so there is nothing to wait out
        return pending
    return replace(
        pending, not_before=now + min(FIRST_PAUSE_S * 2 ** min(ended.retries_used, 16), MAX_PAUSE_S)
    )


def away_from(culprit: Instance, pending: Instance) -> Instance:
    if culprit.phase != "failed" or culprit.machine is None:
        return pending
    others = [name for name in pending.failed_on if name != culprit.machine]
    return replace(pending, failed_on=(*others, culprit.machine)[-MAX_EARLIER:])


def lose(fleet: Fleet, instance: Instance, why: str) -> None:
    end_attempt(fleet, instance, Ending(cause="lost", at=fleet.now.wall, reason=f"lost: {why}"))


def costs_retry(ended: Instance) -> bool:
    return ended.cause not in ("refused", "replaced")


def may_retry(fleet: Fleet, instance: Instance) -> bool:
    allowed = request_for(fleet.state, fleet.state.jobs[instance.job], instance).retries
    return not costs_retry(instance) or instance.retries_used < allowed


def next_attempt(ended: Instance, as_retry: bool) -> Instance:
    """A pending instance. One that was never placed keeps its attempt's number."""
    earlier = ended.earlier
    if ended.machine is not None and ended.cause not in ("refused", "cancelled"):
        past = EarlierAttempt(
            attempt=ended.attempt + ended.restarts,
            machine=ended.machine,
            exit_code=ended.exit_code,
            reason=ended.reason,
            version=ended.version,
        )
        earlier = (*earlier, past)[-MAX_EARLIER:]
    return Instance(
        job=ended.job,
        index=ended.index,
        version=ended.version,
        attempt=ended.attempt + ended.restarts + (ended.machine is not None),
        home=ended.home,
        env=ended.env,
        dataset=ended.dataset,
        replaces=ended.replaces,
        reason=ended.reason,
        retries_used=ended.retries_used + as_retry,
        failed_on=ended.failed_on,
        earlier=earlier,
        first_started_at=ended.first_started_at or ended.started_at,
    )
