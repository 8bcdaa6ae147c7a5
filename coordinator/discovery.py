"""Answers `$SRV` discovery, so that `nats micro ls`, `info` and `stats` show the API.

Only the reply types of nats-py's `micro` are used. Its server could not share out its time among users.
"""

import uuid
from datetime import UTC, datetime
from typing import Any

import orjson
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.micro.service import EndpointInfo, EndpointStats, ServiceInfo, ServicePing, ServiceStats

from gpufleet.bus import subjects
from gpufleet.bus.replies import answer, caller_of
from gpufleet.schemas.messages.api import VERBS
from gpufleet.schemas.version import __version__

NAME = "gpufleet"


class Discovery:
    def __init__(self, client: Client, coordinator: str) -> None:
        self._client = client
        self._id = uuid.uuid4().hex
        self._metadata = {"coordinator": coordinator}
        self._started = datetime.now(UTC).replace(tzinfo=None)
        self._stats = {
            verb: EndpointStats(
                name=verb,
                subject=f"{subjects.API}.*.{verb}",
                queue_group="",
                num_requests=0,
                num_errors=0,
                processing_time=0,
                average_processing_time=0,
            )
            for verb in VERBS
        }

    def count(self, verb: str, took_ns: int, error_code: str | None) -> None:
        if stats := self._stats.get(verb):
            stats.num_requests += 1
            stats.processing_time += took_ns
            stats.average_processing_time = stats.processing_time // stats.num_requests
            if error_code is not None:
                stats.num_errors += 1
                stats.last_error = error_code

    async def serve(self, message: Msg) -> None:
        if (caller := caller_of(message, subjects.DISCOVERY)) is None:
            return
        verb, *target = caller.verb.split(".")
        if target == [NAME, self._id][: len(target)] and (reply := self._reply(verb)):
            await answer(self._client, caller.reply, reply.to_dict())

    def _reply(self, verb: str) -> ServicePing | ServiceInfo | ServiceStats | None:
        us: dict[str, Any] = {
            "name": NAME,
            "id": self._id,
            "version": __version__,
            "metadata": self._metadata,
        }
        if verb == "STATS":
            return ServiceStats(**us, started=self._started, endpoints=list(self._stats.values()))
        if verb == "INFO":
            description = "Schedules tasks on a fleet of GPU machines"
            return ServiceInfo(**us, description=description, endpoints=list(map(self._endpoint, VERBS)))
        return ServicePing(**us) if verb == "PING" else None

    def _endpoint(self, verb: str) -> EndpointInfo:
        metadata = {"summary": VERBS[verb].summary, "example": orjson.dumps(VERBS[verb].example).decode()}
        return EndpointInfo(name=verb, subject=self._stats[verb].subject, queue_group="", metadata=metadata)
