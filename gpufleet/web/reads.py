"""The only requests that the dashboard passes from the page to the fleet. None changes anything."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from gpufleet.client.fleet import AsyncFleet
from gpufleet.client.values import Document
from gpufleet.schemas.errors import FleetError, suggest
from gpufleet.schemas.fields import Name
from gpufleet.schemas.inputs.reader import read
from gpufleet.schemas.messages.agent_api import ReadLog
from gpufleet.schemas.messages.api import AskUsage, ListInstances, ShowJob
from gpufleet.schemas.messages.tails import AskTail
from gpufleet.web.overview import job_page

VERBS = ("job", "instances", "why", "usage", "logs", "log-tail")


class AskAgent(Struct, frozen=True, kw_only=True):
    machine: Name
    request: dict[str, Any]


async def answer(fleet: AsyncFleet, verb: str, request: Document) -> object:
    match verb:
        case "job":
            return job_page(await fleet.job(_job_in(request)))
        case "instances":
            return await anext(fleet.instance_pages(**asdict(read(ListInstances, request))))
        case "why":
            return await fleet.why(_job_in(request))
        case "usage":
            return await anext(fleet.usage_pages(read(AskUsage, request)))
        case "logs":
            asked = read(AskAgent, request)
            log = read(ReadLog, asked.request | {"wait": 0})
            return await fleet.agent(asked.machine).logs(**{key: getattr(log, key) for key in asked.request})
        case "log-tail":
            return await fleet.log_tail(**asdict(read(AskTail, request)))
    raise FleetError("forbidden", f"the dashboard does not pass on {verb!r}; {suggest(verb, VERBS)}")


def _job_in(request: Document) -> Any:
    read(ShowJob, request)  # refuses a missing or unknown key
    return request["job"]
