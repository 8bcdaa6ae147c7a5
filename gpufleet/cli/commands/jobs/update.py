"""`gpufleet update`, `hold` and `release`: changing a job that waits."""

from typing import Annotated, Any

from gpufleet.cli.connection import ContextFlag, JobArgument, JsonFlag, connected
from gpufleet.cli.flags import CommandArgument, given_keys, with_resource_flags
from gpufleet.cli.parameters import Argument, Option
from gpufleet.client.jobs.changes import cleared
from gpufleet.client.submission.request import changes
from gpufleet.console.change_words import held, updated
from gpufleet.console.tables import print_lines, print_result
from gpufleet.schemas.errors import BadUsage
from gpufleet.schemas.messages.api import KEYS_FIXED_IN_UPDATE
from gpufleet.schemas.units import plural, some


@with_resource_flags(without={"no_inherit_env", *KEYS_FIXED_IN_UPDATE} - {"request_id"})
async def update(
    reference: JobArgument,
    command: CommandArgument = None,
    *,
    unset: Annotated[
        list[str] | None,
        Option("--unset", metavar="FLAG", help="Take back a flag, such as after-ok or on. Repeatable."),
    ] = None,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Change what still waits of a job.

    Flags and a command that are left out keep their values. --env and --secret add to the job's.
    What runs keeps what it has, except for --time: you may lower that, and an admin may raise it.
    """
    keys = cleared(unset or (), changes(given_keys(flags, command)))
    request_id = keys.pop("request_id", None)
    if not keys:
        raise BadUsage(f"say what to change, as in `gpufleet update {reference} --time 2h`")
    async with connected(context) as fleet:
        job = await fleet.update_request(reference, keys, request_id=request_id)
    print_lines(job, updated(job), as_json)


async def hold(reference: JobArgument, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Keep what waits of a job from starting.

    What runs goes on. `gpufleet release` ends the hold.
    """
    async with connected(context) as fleet:
        job = await fleet.hold(reference)
    print_result(job, held(job), as_json)


async def release(
    reference: Annotated[str | None, Argument(metavar="JOB", help="A job's id or name.")] = None,
    every: Annotated[bool, Option("--all", help="Every job that a restore has held. For admins.")] = False,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Let a job go on that is held.

    Only an admin may end the hold of an admin or of a restore.
    """
    if every == (reference is not None):
        raise BadUsage("give either a job or --all")
    async with connected(context) as fleet:
        reply = await fleet.release(reference, all=every)
    news = f"released {plural(len(reply.released), 'job')}: {some(reply.released)}"
    print_result(reply, news if reply.released else "nothing was held", as_json)
