"""Fetches the stored end of an attempt's output from JetStream."""

import msgspec
from nats.aio.client import Client
from nats.js.errors import NotFoundError

from gpufleet.bus import subjects
from gpufleet.bus.streams import TAILS_STREAM
from gpufleet.coordinator.core.model.effects import ReadTail
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.formats import refuse_newer
from gpufleet.schemas.messages.tails import LogTail, StoredTail


async def read_tail(client: Client, query: ReadTail) -> LogTail:
    subject = subjects.tail(query.machine, query.fleet, query.instance, query.attempt, query.stream)
    missing = f"no {query.stream} of attempt {query.attempt} of {query.instance} is stored"
    try:
        body = (await client.jetstream().get_msg(TAILS_STREAM, subject=subject)).data or b""
    except NotFoundError:
        raise FleetError("not_found", missing) from None
    try:
        tail = msgspec.msgpack.decode(body, type=StoredTail)
    except (ValueError, RecursionError):
        refuse_newer("the stored end of that output", body)
        raise FleetError("not_found", missing) from None
    return LogTail(data=tail.data, offset=tail.offset, ended=tail.ended)
