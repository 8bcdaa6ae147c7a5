"""Effects: I/O that the core asks `leader.py` to do, once the changes of the same batch are committed."""

from typing import Any, NamedTuple

from gpufleet.schemas.messages.history import UsageQuery
from gpufleet.schemas.messages.ledger import Entry
from gpufleet.schemas.messages.link import DesiredSet, Refusal
from gpufleet.schemas.messages.views import Capacity, Event
from gpufleet.schemas.records import ArchivedJob


class Call(NamedTuple):
    """A decoded API request, with its user and the subject to reply on."""

    user: str
    verb: str
    request: Any
    reply: str
    # What the archive holds for job references that are not in etcd; None if it holds nothing.
    recalled: dict[str, ArchivedJob | None] | None = None


class Answer(NamedTuple):
    reply: str
    document: Any


class Tell(NamedTuple):
    """Send a message to a machine's agent."""

    machine: str
    message: DesiredSet | Refusal


class ReadUsage(NamedTuple):
    reply: str
    query: UsageQuery
    user: str


class ReadTail(NamedTuple):
    reply: str
    machine: str
    fleet: str
    instance: str
    attempt: int
    stream: str
    user: str = ""  # who asks


class Recall(NamedTuple):
    """Look a job up in the archive, and make the call again with what was found."""

    call: Call
    reference: str


class ListArchive(NamedTuple):
    """Answer a `jobs` call with archived jobs, from this stream sequence on."""

    call: Call
    sequence: int


class LedgerScope(NamedTuple):
    """The attempts that ran between two times: those of one job, or all."""

    since: float
    until: float
    job: int | None = None


class ReadLedger(NamedTuple):
    """Answer a call with these attempts that run, and with the ledger's batches from `cursor` on."""

    call: Call
    scope: LedgerScope
    running: list[Entry]
    cursor: str


Effect = Answer | Tell | ReadUsage | ReadTail | ReadLedger | Recall | ListArchive | Event | Capacity
