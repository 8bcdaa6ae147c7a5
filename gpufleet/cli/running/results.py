"""What `job`, `wait` and `run` say about the files that a job has made."""

import msgspec

from gpufleet.client.fleet import AsyncFleet
from gpufleet.client.jobs.results import find_results
from gpufleet.console.tables import moment, print_json
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.results import ResultsView
from gpufleet.schemas.messages.views import JobView
from gpufleet.schemas.units import format_size, plural, some

MAX_INSTANCES_SUMMED = 20_000  # reading more of them would hold up `job` and `wait`


async def describe_results(fleet: AsyncFleet, job: JobView) -> tuple[list[ResultsView], list[str]]:
    """The results that the caller may fetch, and lines about them."""
    if not job.keeps_results:
        return [], []
    if job.size > MAX_INSTANCES_SUMMED:
        return [], [f"`gpufleet fetch {job.id} --list` shows any files that job {job.id} has made"]
    try:
        results = await find_results(fleet, job)
    except FleetError as error:
        return [], [] if error.code == "forbidden" else [f"cannot look for its files: {error.message}"]
    latest = [each for each in results.latest() if each.files]
    lines = [_summary(job.id, latest)] if latest else []
    lines += [f"{each.instance}: {each.notice}" for each in results.latest() if each.notice][:1]
    if machines := sorted(set(results.out_of_reach().values())):
        lines.append(f"job {job.id} may have files on {some(machines)}, which cannot be asked now")
    return latest, lines


def print_with_results(job: JobView, results: list[ResultsView]) -> None:
    print_json(msgspec.to_builtins(job) | ({"results": results} if results else {}))


def amount(files: int, size: int) -> str:
    return f"{plural(files, 'file')} ({format_size(size)})"


def _summary(job_id: str, latest: list[ResultsView]) -> str:
    made = amount(sum(each.files for each in latest), sum(each.bytes for each in latest))
    where = some(sorted({each.machine for each in latest}))
    expiries = [each.kept_until for each in latest if each.kept_until]
    until = f"until {moment(min(expiries), '%Y-%m-%d %H:%M')}" if expiries else "while it runs and after"
    return f"job {job_id} has {made}, kept on {where} {until}; copy them with `gpufleet fetch {job_id}`"
