"""`gpufleet retry` and `gpufleet priority`: putting a job in the queue again, or elsewhere in it."""

from typing import Annotated, Any

import typer

from bus.calling import new_request_id
from gpufleet.cli.connecting import ContextFlag, JobArgument, JsonFlag, connected
from gpufleet.cli.describing import progress
from gpufleet.cli.flags import with_resource_flags
from gpufleet.cli.printing import print_json, print_sentence
from gpufleet.cli.requests import CommandArgument, change, changes
from gpufleet.cli.uploading import with_files_sent
from schemas.request import KEYS_FIXED_IN_RETRY


@with_resource_flags(without=["no_inherit_env", *KEYS_FIXED_IN_RETRY])
async def retry(
    reference: JobArgument,
    command: CommandArgument = None,
    *,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Run again what failed or was stopped.

    Flags and a command that are left out keep their values. --env adds to the job's environment.
    """
    keys = changes(flags) | ({"command": command} if command else {})
    request_id = keys.pop("request_id", None) or new_request_id()
    async with connected(context) as fleet:
        keys = await with_files_sent(fleet, keys, reference)
        job = await fleet.call("retry", {"job": reference, "changes": keys, "request_id": request_id})
    if as_json:
        print_json(job)
    else:
        print_sentence(progress(job))


async def priority(
    reference: JobArgument,
    number: Annotated[str, typer.Argument(metavar="N", help="Higher goes first. Above 0 is for admins.")],
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Move a job in the queue."""
    request = change("priority", job=reference, priority=number)
    async with connected(context) as fleet:
        job = await fleet.call("priority", request)
    if as_json:
        print_json(job)
    else:
        print(f"job {job['id']} has priority {job['priority']}")
