"""`gpufleet wait` and `gpufleet stop`: the end of a job."""

import shlex
from typing import Annotated

from gpufleet.bus.connection import Unreachable
from gpufleet.cli.commands.jobs.filters import (
    LimitFlag,
    MineFlag,
    NameFlag,
    SinceFlag,
    StateFlag,
    UserFlag,
    filters,
)
from gpufleet.cli.connection import ContextFlag, InstanceFlag, JobOrInstance, JsonFlag, connected
from gpufleet.cli.parameters import Argument, Exit, Option
from gpufleet.cli.running.results import describe_results, print_with_results
from gpufleet.client.fleet import AsyncFleet
from gpufleet.client.jobs.watch import has_ended, look_up
from gpufleet.console import change_words
from gpufleet.console.exits import raise_last
from gpufleet.console.job_words import exit_status, instance_news, progress, waits
from gpufleet.console.tables import print_lines
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.messages.views import ENDED


async def wait(
    reference: JobOrInstance,
    instance: InstanceFlag = None,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Wait for a job or one element to end, and end with its exit code."""
    async with connected(context) as fleet:
        found = await look_up(fleet, reference, instance)
        one = found.instance.id if found.instance else None
        if not has_ended(found) and not as_json:
            say(progress(found) if waits(found) else f"waiting for {one or f'job {found.id}'} to end")
        ended = await fleet.wait(found, instance=one)
        results, about_files = ([], []) if one else await describe_results(fleet, ended)
    if as_json:
        print_with_results(ended, results)
    else:
        for line in [instance_news(ended), *about_files]:
            say(line)
    raise Exit(exit_status(ended))


async def stop(
    references: Annotated[
        list[str] | None,
        Argument(metavar="JOB", help="A job's id or name, an element such as 12-3, or several."),
    ] = None,
    succeeded: Annotated[
        bool, Option("--succeeded", help="Declare it finished: it ends as succeeded.")
    ] = False,
    instance: InstanceFlag = None,
    mine: MineFlag = False,
    user: UserFlag = None,
    name: NameFlag = None,
    state: StateFlag = None,
    since: SinceFlag = None,
    limit: LimitFlag = None,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Stop a job: SIGTERM, then SIGKILL after its grace.

    It returns once the request is recorded. `gpufleet wait` waits for the end. Of several jobs, one that
    is refused does not keep the others running.

    In place of jobs, give the filters of `gpufleet jobs`. They stop only your own tasks, unless an admin
    names --user, and never a service.
    """
    chosen = filters(mine, user, name, state, since)
    if bool(references) == bool(chosen or limit) or (instance is not None and not references):
        raise BadUsage("give either the jobs to stop, or filters such as --mine or --name 'trial-*'")
    if as_json and len(references or ()) > 1:
        raise BadUsage("--json gives one job, so name one")
    async with connected(context) as fleet:
        if references:
            await _stop_each(fleet, references, instance, succeeded, as_json)
        else:
            view = await fleet.stop_matching(limit=limit, succeeded=succeeded, **chosen)
            print_lines(view, change_words.stopped(view, user or fleet.user), as_json)


async def _stop_each(
    fleet: AsyncFleet, references: list[str], instance: str | None, succeeded: bool, as_json: bool
) -> None:
    stopped, refusals = [], []
    for reference in references:  # all before any output, which a closed pipe would cut short
        try:
            stopped.append(await fleet.stop(reference, instance=instance, succeeded=succeeded))
        except FleetError as error:
            if error.code == "not_found" and set(reference) & set("*?["):
                hint = f"for a pattern, use `gpufleet stop --name {shlex.quote(reference)}`"
                error = FleetError("not_found", f"no job is named {reference!r}; {hint}")
            refusals.append(error)
            if isinstance(error, Unreachable):
                break
    for each in stopped:
        is_told = each.state in ENDED or each.instance
        news = instance_news(each) if is_told else f"job {each.id} is stopping"
        next_step = change_words.how_to_revive(each) if succeeded and each.state == "succeeded" else []
        print_lines(each, [news, *next_step], as_json)
    raise_last(refusals)
