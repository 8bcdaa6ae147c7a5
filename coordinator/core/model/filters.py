"""Which jobs the filters of `jobs` and `stop-matching` select."""

from fnmatch import fnmatchcase

from gpufleet.schemas.messages.api import JobFilter
from gpufleet.schemas.messages.history import UNIX_FROM
from gpufleet.schemas.records import Job


def submitted_from(asked: JobFilter, now: float) -> float:
    """`since` as a Unix time."""
    if asked.since is None:
        return 0.0
    return asked.since if asked.since >= UNIX_FROM else now - asked.since


def matches(asked: JobFilter, job: Job, now: float) -> bool:
    """A name matches itself too, even if it has brackets."""
    return (
        asked.user in (None, job.user)
        and (not asked.state or job.state in asked.state)
        and job.submitted_at >= submitted_from(asked, now)
        and (asked.name is None or asked.name == job.name or fnmatchcase(job.name, asked.name))
    )
