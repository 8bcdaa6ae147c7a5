"""`AsyncJob`: a job's view, with the methods of the fleet that take a job."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from gpufleet.client.fleet import AsyncFleet
from gpufleet.client.values import JobLike
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.views import JobView

P = ParamSpec("P")
T = TypeVar("T")


def on_job(method: Callable[Concatenate[Any, JobLike, P], T]) -> Callable[Concatenate[JobView, P], T]:
    """Turns `fleet.method(job, ...)` into `job.method(...)`."""

    def call(job: JobView, /, *args: P.args, **keys: P.kwargs) -> T:
        if "fleet" not in vars(job):
            raise FleetError(
                "invalid_request", f"a copy of a job has no connection; use fleet.job({job.id!r})"
            )
        return method(vars(job)["fleet"], job, *args, **keys)

    call.__name__, call.__doc__ = method.__name__, method.__doc__
    vars(call)["__wrapped__"] = functools.partial(method, None)  # the signature that `help` shows
    return call


def job_repr(job: JobView) -> str:
    machines = sorted({each.machine for each in job.instances if each.machine})
    where = f" on {machines[0] if len(machines) == 1 else f'{len(machines)} machines'}" if machines else ""
    return f"<{job.kind} {job.id} {job.name!r}: {job.state}{where}{f', {job.reason}' if job.reason else ''}>"


class AsyncJob(JobView, kw_only=True, dict=True):
    """A job as it was when it was read. Its methods are the fleet's, and return a newer one."""

    __repr__ = job_repr
    refresh = on_job(AsyncFleet.job)
    wait = on_job(AsyncFleet.wait)
    why = on_job(AsyncFleet.why)
    stop = on_job(AsyncFleet.stop)
    retry = on_job(AsyncFleet.retry)
    update = on_job(AsyncFleet.update)
    hold = on_job(AsyncFleet.hold)
    release = on_job(AsyncFleet.release)
    logs = on_job(AsyncFleet.logs)
    follow_logs = on_job(AsyncFleet.follow_logs)
    usage = on_job(AsyncFleet.usage)
    exec = on_job(AsyncFleet.exec)
    forward = on_job(AsyncFleet.forward)
    fetch = on_job(AsyncFleet.fetch)
    files = on_job(AsyncFleet.files)
    clean = on_job(AsyncFleet.clean)
