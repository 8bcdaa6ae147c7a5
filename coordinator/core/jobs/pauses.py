"""Ends the pauses before retries, and the rests of machines on which a job has failed.

The end of each is written to the record, so no other code has to compare these times with the clock.
"""

from itertools import islice

from msgspec.structs import replace

from gpufleet.coordinator.core.jobs.attempts import MAX_PAUSE_S
from gpufleet.coordinator.core.model import streaks
from gpufleet.coordinator.core.model.fleet import LiveFleet

MAX_ENDED_PER_TICK = 1000


def end_pauses(fleet: LiveFleet) -> None:
    state, now = fleet.state, fleet.now.wall
    due = state.paused.irange(maximum=(now, 2**63, 0))
    too_late = state.paused.irange(minimum=(now + 2 * MAX_PAUSE_S, 0, 0))  # set by a clock that was ahead
    for _, job_id, index in [*islice(due, MAX_ENDED_PER_TICK), *islice(too_late, MAX_ENDED_PER_TICK)]:
        fleet.put(replace(state.members(job_id).by_index[index], not_before=None))
    for job in [state.jobs[job_id] for job_id in state.with_streaks]:
        if job.ended:
            continue
        if (rested := streaks.after_rests(state, job, now)) is not job:
            fleet.put(rested)
        fleet.dirty.jobs[job.id] = None  # the machines on which it did well may have left
