"""`gpufleet submit` and `gpufleet run`."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import Unreachable
from gpufleet.cli.commands.jobs.status import request_stop
from gpufleet.cli.connection import ContextFlag, JsonErrorsFlag, JsonFlag, connected
from gpufleet.cli.flags import with_resource_flags
from gpufleet.cli.parameters import Exit, Option
from gpufleet.cli.requests import CommandArgument, FileFlag, build_request
from gpufleet.cli.running.attachment import LEAVING_SIGNALS, TerminalFlag, follow_terminal, with_terminal
from gpufleet.cli.running.job_watch import until_ended, watch
from gpufleet.cli.running.output import follow_output
from gpufleet.cli.running.results import told_results
from gpufleet.console import exits
from gpufleet.console.job_words import Narrator, ending, exit_status, progress, receipt
from gpufleet.console.tables import Document, print_json
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import FleetError


@with_resource_flags()
async def submit(
    command: CommandArgument = None,
    file: FileFlag = None,
    *,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Submit a task, and print its id."""
    request = build_request(command, flags, file)
    async with connected(context) as fleet:
        job = await _submit(fleet, await fleet.send_files(request))
        if as_json:
            print_json(job)
        else:
            print(job["id"], flush=True)
            for line in [*receipt(job), progress(job)]:
                say(line)


@with_resource_flags()
async def run(
    command: CommandArgument = None,
    file: FileFlag = None,
    *,
    interactive: Annotated[bool, Option("--interactive", "-i", help="Only as -it.")] = False,
    tty: TerminalFlag = False,
    context: ContextFlag = None,
    as_json: JsonErrorsFlag = False,
    **flags: Any,
) -> None:
    """Run a task, show its output and end with its exit code.

    Ctrl-C stops the job and waits for it to end; a second one leaves at once.
    With -it the command gets every key, and Enter ~ . hangs it up.
    """
    request = with_terminal(build_request(command, flags, file), interactive, tty)
    async with connected(context) as fleet:
        request = await fleet.send_files(request)
        job, about_files = await told_results(fleet, await _Attendance(fleet).attend(request))
    for line in filter(None, [ending(job), *about_files]):
        say(line)
    raise Exit(exit_status(job))


async def _submit(fleet: Requester, request: Document) -> Document:
    try:
        job: Document = await fleet.call("submit", request)
    except Unreachable as error:
        remedy = f"to try again with no risk of a second job, add --request-id {request['request_id']}"
        raise Unreachable(f"{error.message}\n{remedy}") from None
    except FleetError as error:
        if error.code != "too_large":
            raise
        remedy = "the environment counts too, unless you add --no-inherit-env"
        raise FleetError("too_large", f"{error.message}; {remedy}") from None
    return job


class _Attendance:
    """Stays with one job from its submission to its end, and stops it if the caller wants to leave."""

    def __init__(self, fleet: Requester) -> None:
        self._fleet = fleet
        self._job: Document = {}
        self._interrupted = asyncio.Event()
        self._hung_up = False
        self._leaving: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def attend(self, request: Document) -> Document:
        # Set before the request leaves, so that no moment exists at which Ctrl-C would orphan the job.
        for number in LEAVING_SIGNALS if request.get("terminal") else (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        staying = asyncio.create_task(self._stay(request))
        either: list[asyncio.Future[Any]] = [staying, self._leaving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not staying.done():
            staying.cancel()
            await asyncio.gather(staying, return_exceptions=True)
            say("leaving before the job has ended; see `gpufleet jobs`")
            raise Exit(exits.SIGNALLED + self._leaving.result())
        staying.result()
        return self._job

    def _on_signal(self, number: int) -> None:
        if self._interrupted.is_set() and not self._leaving.done():
            self._leaving.set_result(number)
        self._hung_up |= number == signal.SIGHUP
        self._interrupted.set()

    async def _stay(self, request: Document) -> None:
        self._job = await _submit(self._fleet, request)
        for line in receipt(self._job):
            say(line)
        stopping = asyncio.create_task(self._stop_when_interrupted())
        try:
            if request.get("terminal"):
                await follow_terminal(self._fleet, self._narrated(), self._interrupted)
                return
            for gap in await follow_output(self._fleet, self._narrated()):
                say(gap.message)
        except OSError as error:
            # As for a local program whose pipe has closed: nobody is left to read it or to stop it.
            cause = "its pipe has closed" if isinstance(error, BrokenPipeError) else error.strerror
            say(f"cannot write the output: {cause}; stopping job {self._job['id']}")
            await request_stop(self._fleet, self._job["id"])
            await until_ended(self._fleet, self._job["id"])
            raise
        finally:
            stopping.cancel()

    async def _stop_when_interrupted(self) -> None:
        await self._interrupted.wait()
        say(f"stopping job {self._job['id']}; interrupt again to leave without waiting")
        while True:
            try:
                await request_stop(self._fleet, self._job["id"], hung_up=self._hung_up)
                return
            except FleetError as error:
                say(f"could not stop job {self._job['id']}: {error.message}")
                if not isinstance(error, Unreachable):
                    return

    async def _narrated(self) -> AsyncIterator[Document]:
        narrator = Narrator()
        async for job in watch(self._fleet, self._job):
            self._job = job
            for line in narrator.news(job, time.monotonic()):
                say(line)
            yield job
