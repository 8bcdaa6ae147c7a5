"""Where an attempt's results lie on its machine.

The folder's name says whose they are and who may take them over, so they need no record that could be lost.
"""

import hashlib
from typing import NamedTuple

from gpufleet.schemas.messages.link import Assignment
from gpufleet.schemas.names import token

WORK = "work"  # in a place's folder: the task's working directory


class Place(NamedTuple):
    fleet: str  # as a token: job ids start again in a new fleet
    job: int
    number: int  # the index of its instance
    attempt: int
    user: str  # this and the next are made by `tag`
    key: str

    @property
    def instance(self) -> str:
        return f"{self.job}-{self.number}"

    @property
    def run_key(self) -> str:
        return f"{self.instance}.{self.attempt}"

    @property
    def path(self) -> str:
        """Below the machine's folder of results."""
        return f"{self.fleet}/{self.run_key}.{self.user}.{self.key}"


def tag(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def place_of(fleet: str, assignment: Assignment, user: str) -> Place | None:
    """None if the attempt's working directory is not kept."""
    if not assignment.results_key:
        return None
    numbers = assignment.job, assignment.index, assignment.attempt
    return Place(token(fleet), *numbers, tag(user), tag(assignment.results_key))


def parse(fleet: str, name: str) -> Place:
    """The reverse of `Place.path`. Raises ValueError."""
    instance, attempt, user, key = name.split(".")
    job, index = instance.split("-")
    return Place(fleet, int(job), int(index), int(attempt), user, key)
