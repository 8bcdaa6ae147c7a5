"""`gpufleet retry` and `gpufleet priority`: putting a job in the queue again, or elsewhere in it."""

from typing import Annotated, Any

from gpufleet.cli.connection import ContextFlag, InstanceFlag, JobArgument, JobOrInstance, JsonFlag, connected
from gpufleet.cli.flags import CommandArgument, change, given_keys, with_resource_flags
from gpufleet.cli.parameters import Argument, Option
from gpufleet.client.submission.request import changes
from gpufleet.console.change_words import retried
from gpufleet.console.tables import print_lines, print_result
from gpufleet.schemas.inputs.request import KEYS_FIXED_IN_RETRY


@with_resource_flags(without=["no_inherit_env", *KEYS_FIXED_IN_RETRY])
async def retry(
    reference: JobOrInstance,
    command: CommandArgument = None,
    *,
    instance: InstanceFlag = None,
    downstream: Annotated[
        bool, Option("--downstream", help="Also revive the jobs that were skipped for it.")
    ] = False,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Run again what failed or was stopped.

    Flags and a command that are left out keep their values. --env adds to the job's environment.
    A script keeps the text that it was submitted with, unless `-- CMD` names it again.
    """
    keys = changes(given_keys(flags, command))
    async with connected(context) as fleet:
        job = await fleet.retry_request(
            reference, keys, instance=instance, downstream=downstream, request_id=keys.pop("request_id", None)
        )
    print_lines(job, retried(job, downstream), as_json)


async def priority(
    reference: JobArgument,
    number: Annotated[str, Argument(metavar="N", help="Higher goes first. Above 0 is for admins.")],
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Move a job in the queue."""
    request = change("priority", job=reference, priority=number)
    async with connected(context) as fleet:
        job = await fleet.set_priority(**request)
    print_result(job, f"job {job.id} has priority {job.priority}", as_json)
