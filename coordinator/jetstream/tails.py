"""Fetches the stored end of an attempt's output from JetStream."""

import contextlib

import msgspec
from nats.aio.client import Client
from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError

from gpufleet.bus import subjects
from gpufleet.bus.streams import TAILS_PER_SUBJECT, TAILS_STREAM
from gpufleet.coordinator.core.model.effects import ReadTail
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.formats import refuse_newer
from gpufleet.schemas.messages.tails import LogTail, StoredTail


async def read_tail(client: Client, query: ReadTail) -> LogTail:
    """The newest valid tail. A client can get other messages stored here, by using it as a reply subject."""
    subject = subjects.tail(query.machine, query.fleet, query.instance, query.attempt, query.stream)
    jetstream, newest, sequence = client.jetstream(), None, 1
    with contextlib.suppress(NotFoundError):
        for _ in range(TAILS_PER_SUBJECT):
            message = await jetstream.get_msg(TAILS_STREAM, seq=sequence, subject=subject, next=True)
            newest, sequence = _decode(message, subject) or newest, (message.seq or 0) + 1
    if newest is None:
        raise FleetError(
            "not_found", f"no {query.stream} of attempt {query.attempt} of {query.instance} is stored"
        )
    return LogTail(data=newest.data, offset=newest.offset, ended=newest.ended)


def _decode(message: RawStreamMsg, subject: str) -> StoredTail | None:
    try:
        tail = msgspec.msgpack.decode(message.data or b"", type=StoredTail)
    except (ValueError, RecursionError):
        refuse_newer("the stored end of that output", message.data or b"")
        return None
    return tail if tail.subject == subject else None
