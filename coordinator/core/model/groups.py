"""Groups: instances that are placed together, fail together and are retried together.

A gang (`--nodes` or `--span`) is one group. The instances of any other job belong to none. A job with
several groups (`Job.groups`) divides its indexes evenly among them, in order.
"""

from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.coordinator.core.model.elements import has_new, new_indexes
from gpufleet.coordinator.core.model.state import Members
from gpufleet.schemas.inputs.request import JobRequest
from gpufleet.schemas.messages.link import Rendezvous
from gpufleet.schemas.records import Instance, Job, Phase


class Group(NamedTuple):
    number: int
    indexes: range
    members: Members  # those that have records; a group has none until it is first placed

    def rank_of(self, instance: Instance) -> int:
        return instance.index - self.indexes.start


def group_of(job: Job, request: JobRequest, members: Members, index: int) -> Group | None:
    """`members` are the whole job's."""
    return _group(job, members, _number_of(job, index)) if request.is_gang else None


def groups_with(job: Job, request: JobRequest, members: Members, *phases: Phase) -> list[Group]:
    """The groups that have an instance in one of these phases, in order."""
    if not request.is_gang:
        return []
    numbers = {_number_of(job, index) for phase in phases for index in members.by_phase.get(phase, ())}
    return [_group(job, members, number) for number in sorted(numbers)]


def next_group(job: Job, request: JobRequest, members: Members, version: int) -> Group | None:
    """The group of that version to place next: one that is retried, or else one that has never run."""
    candidates = [
        group
        for group in groups_with(job, request, members, "pending")
        if any(job.in_force(own) == version for own in group.members.due)
    ]
    if request.is_gang and version == job.version and has_new(job, members):
        candidates.append(_group(job, members, _number_of(job, next(new_indexes(members)))))
    return next((group for group in candidates if not _is_pausing(group.members)), None)


def rendezvous_of(job: Job, index: int) -> Rendezvous | None:
    number = _number_of(job, index)
    return job.later_rendezvous.get(number) if number else job.rendezvous


def with_rendezvous(job: Job, group: Group, rendezvous: Rendezvous) -> Job:
    if group.number:
        return replace(job, later_rendezvous=job.later_rendezvous | {group.number: rendezvous})
    return replace(job, rendezvous=rendezvous)


def _number_of(job: Job, index: int) -> int:
    return 0 if job.groups == 1 else index // (job.size // job.groups)


def _group(job: Job, members: Members, number: int) -> Group:
    size = job.size // job.groups
    indexes = range(number * size, (number + 1) * size)
    if job.groups == 1:
        return Group(number, indexes, members)
    own = Members()
    for index in indexes:
        if instance := members.by_index.get(index):
            own.add(instance)
    return Group(number, indexes, own)


def _is_pausing(members: Members) -> bool:
    return sum(map(len, members.due.values())) < members.count("pending")
