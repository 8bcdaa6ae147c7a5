"""`gpufleet wait` and `gpufleet stop`: the end of a job."""

from typing import Annotated

from gpufleet.bus.connection import Unreachable
from gpufleet.cli.connection import ContextFlag, JobArgument, JsonFlag, connected
from gpufleet.cli.parameters import Argument, Exit, Option
from gpufleet.cli.running.results import describe_results, print_with_results
from gpufleet.console.exits import raise_last
from gpufleet.console.job_words import exit_status, outcome, progress, waits
from gpufleet.console.tables import print_result
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.messages.views import ENDED


async def wait(reference: JobArgument, context: ContextFlag = None, as_json: JsonFlag = False) -> None:
    """Wait for a job to end, and end with its exit code."""
    async with connected(context) as fleet:
        found = await fleet.job(reference)
        if found.state not in ENDED and not as_json:
            say(progress(found) if waits(found) else f"waiting for job {found.id} to end")
        ended = await fleet.wait(found)
        results, about_files = await describe_results(fleet, ended)
    if as_json:
        print_with_results(ended, results)
    else:
        for line in [outcome(ended), *about_files]:
            say(line)
    raise Exit(exit_status(ended))


async def stop(
    references: Annotated[list[str], Argument(metavar="JOB", help="A job's id or name, or several.")],
    succeeded: Annotated[
        bool, Option("--succeeded", help="Declare it finished: it ends as succeeded.")
    ] = False,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Stop a job: SIGTERM, then SIGKILL after its grace.

    It returns once the request is recorded. `gpufleet wait` waits for the end. Of several jobs, one that
    is refused does not keep the others running.
    """
    if as_json and len(references) > 1:
        raise BadUsage("--json gives one job, so name one")
    stopped, refusals = [], []
    async with connected(context) as fleet:
        for reference in references:  # all before any output, which a closed pipe would cut short
            try:
                stopped.append(await fleet.stop(reference, succeeded=succeeded))
            except FleetError as error:
                refusals.append(error)
                if isinstance(error, Unreachable):
                    break
    for each in stopped:
        print_result(each, outcome(each) if each.state in ENDED else f"job {each.id} is stopping", as_json)
    raise_last(refusals)
