"""The only requests that the page can have sent to the fleet. All of them merely read."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from gpufleet.bus.caller import Requester
from gpufleet.client.fleet import USAGE_QUERY_S
from gpufleet.client.values import typed
from gpufleet.console.tables import Document
from gpufleet.schemas.errors import FleetError, suggest
from gpufleet.schemas.fields import Name
from gpufleet.schemas.inputs.reader import read
from gpufleet.schemas.messages.views import JobView
from gpufleet.web.overview import job_page


class AskAgent(Struct, frozen=True, kw_only=True):
    machine: Name
    request: dict[str, Any]


async def _job(fleet: Requester, request: Document) -> Document:
    return job_page(typed(await fleet.call("job", request), JobView))


async def _logs(fleet: Requester, request: Document) -> Any:
    asked = read(AskAgent, request)
    return await fleet.call_agent(asked.machine, "logs", asked.request | {"wait": 0})


READS: dict[str, Callable[[Requester, Document], Awaitable[Any]]] = {
    "job": _job,
    "instances": lambda fleet, request: fleet.call("instances", request),
    "why": lambda fleet, request: fleet.call("why", request),
    "usage": lambda fleet, request: fleet.call("usage", request, takes_s=USAGE_QUERY_S),
    "logs": _logs,
    "log-tail": lambda fleet, request: fleet.call("log-tail", request),
}


async def answer(fleet: Requester, verb: str, request: Document) -> Any:
    if verb not in READS:
        raise FleetError("forbidden", f"the dashboard does not pass on {verb!r}; {suggest(verb, READS)}")
    return await READS[verb](fleet, request)
