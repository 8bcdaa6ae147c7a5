"""Which instances of a task have no record yet, and which of them is placed next.

An instance gets its record when it is first placed, or when a user stops or retries it before that. So the
indexes that have records may have gaps.
"""

from collections.abc import Iterator

from gpufleet.coordinator.core.model.state import Members
from gpufleet.schemas.records import Job


def count_unrecorded(job: Job, members: Members) -> int:
    return job.size - len(members.by_index)


def has_new(job: Job, members: Members) -> bool:
    """Whether any instance without a record waits to be placed."""
    return not job.rest_stopped and count_unrecorded(job, members) > 0


def new_indexes(members: Members) -> Iterator[int]:
    """The indexes without a record, in the order in which they are placed. It never ends."""
    index = members.first_gap()
    while True:
        if index not in members.by_index:
            yield index
        index += 1
