"""`gpufleet exec`."""

import asyncio
import contextlib
import os
import signal
from dataclasses import dataclass, field
from typing import Annotated

from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import Unreachable
from gpufleet.cli.connection import ContextFlag, JsonFlag, connected
from gpufleet.cli.parameters import Argument, Exit, Option
from gpufleet.cli.running import attachment
from gpufleet.cli.running.attachment import Remote, TerminalFlag
from gpufleet.cli.running.output import (
    FROM_THE_START,
    MAX_OPEN_REQUESTS,
    STREAMS,
    WAIT_S,
    by_stream,
    in_order,
    position_after,
    say_losses,
)
from gpufleet.cli.running.targets import InstanceFlag, JobOrInstance, chosen, no_instance
from gpufleet.console import exits, keyboard
from gpufleet.console.outlet import Outlet
from gpufleet.console.tables import Document, print_json
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.messages.agent_api import DEFAULT_EXEC_TIME_S
from gpufleet.schemas.units import parse_duration
from gpufleet.schemas.wire import ENDED

TERMINAL_TIME_S = 365 * 86400.0  # a shell needs no limit, as it is hung up when its caller is gone
MAX_TURN_S = 0.25
MAX_JSON_OUTPUT_BYTES = 2**20  # for each stream of each instance


async def exec(
    reference: JobOrInstance,
    command: Annotated[list[str], Argument(metavar="-- CMD", help="The command and its arguments.")],
    instance: InstanceFlag = None,
    time: Annotated[
        str | None, Option(metavar="DURATION", help="The time limit. Default: 10m, or none with -it.")
    ] = None,
    interactive: Annotated[bool, Option("--interactive", "-i", help="Pass your input on.")] = False,
    tty: TerminalFlag = False,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a command inside a job's running instances, all at once.

    Ctrl-C ends the commands and waits for them; a second one leaves at once.
    With -it the command gets every key, and Enter ~ . hangs it up.
    """
    request: Document = {"command": command, "time": _time_limit_s(time, tty)}
    if tty:
        if as_json:
            raise BadUsage("-it shows a terminal, and no JSON; drop --json")
        attachment.check_terminal(interactive)
    elif interactive:
        request["stdin"] = True
    async with connected(context) as fleet:
        job, wanted = await chosen(fleet, reference, instance)
        targets = await _instances(fleet, job, wanted)
        if interactive:
            targets = _only_one(targets, "-it" if tty else "-i")
        if tty:
            results = [await _in_terminal(fleet, targets[0], request)]
        else:
            results = await _Round(fleet, request, labelled=len(targets) > 1, collects=as_json).run(targets)
    status = exit_status(results)
    if as_json:
        print_json({"job": job["id"], "exit_code": status, "instances": results})
    else:
        for result in results:
            chose_it = tty and result["reason"] == f"exited with code {result['exit_code']}"
            if result["state"] != "succeeded" and not chose_it:
                where = f" on {result['machine']}" if result["machine"] else ""
                say(f"{result['id']}{where}: {result['state'].replace('_', ' ')}: {result['reason']}")
    raise Exit(status)


def exit_status(results: list[Document]) -> int:
    """That of the first instance that failed. Those that had ended count only if there is no other."""
    for result in [each for each in results if each["state"] != "ended"] or results:
        if result["state"] == "timed_out":
            return exits.TIME_LIMIT
        if result["state"] != "succeeded":
            return int(result["exit_code"] or exits.OWN_FAILURE)
    return 0


def _time_limit_s(typed: str | None, tty: bool) -> float:
    if typed is None:
        return TERMINAL_TIME_S if tty else DEFAULT_EXEC_TIME_S
    try:
        limit_s = parse_duration(typed)
    except ValueError as error:
        raise BadUsage(f"--time: {error}") from None
    if limit_s <= 0:
        raise BadUsage("--time: it must be above zero")
    return limit_s


async def _instances(fleet: Requester, job: Document, wanted: str | None) -> list[Document]:
    listed = await fleet.items("instances", {"job": job["id"]})
    if found := [each for each in listed if wanted in (None, each["id"])]:
        return found
    if wanted:
        raise no_instance(job, wanted)
    raise FleetError("not_found", f"job {job['id']} has no instances; see `gpufleet job {job['id']}`")


def _only_one(instances: list[Document], flag: str) -> list[Document]:
    live = [each for each in instances if each["state"] not in ENDED] or instances[:1]
    if len(live) > 1:
        example = next((each for each in live if each["state"] == "running"), live[0])["id"]
        raise BadUsage(f"{flag} needs exactly one instance, not {len(live)}; add --instance {example}")
    return live


async def _in_terminal(fleet: Requester, instance: Document, request: Document) -> Document:
    where = {"id": instance["id"], "machine": instance["machine"], "exit_code": None}
    if unfit := _unfit(instance):
        return where | unfit
    leave = asyncio.Event()
    for number in attachment.LEAVING_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, leave.set)
    name = {"instance": instance["id"], "request_id": os.urandom(16).hex()}
    remote = Remote(fleet, instance["machine"], name)
    await remote.ask("exec", request | {"terminal": keyboard.window(), "term": attachment.terminal_type()})
    await attachment.attach(remote, leave)
    return where | await remote.ask("exec-stop", {"discard": True})


def _unfit(instance: Document) -> Document | None:
    """The result for an instance whose machine is not worth asking."""
    state = instance["state"]
    if state == "unknown":
        return {"state": "unreachable", "reason": "its machine is silent, so the command was not sent"}
    if state in ENDED:
        return {"state": "ended", "reason": f"the instance is not running: it has {state}"}
    if state not in ("starting", "running") or instance["machine"] is None:
        return {"state": "not_running", "reason": f"the instance is {state}"}
    return None


@dataclass
class _Target:
    id: str
    machine: str
    output: dict[str, bytearray] = field(default_factory=lambda: {name: bytearray() for name in STREAMS})
    truncated: bool = False


class _Round:
    """One command in many instances. Each goes at its own pace."""

    def __init__(self, fleet: Requester, request: Document, *, labelled: bool, collects: bool) -> None:
        self._fleet = fleet
        self._request = request
        self._request_id = os.urandom(16).hex()
        self._labelled = labelled
        self._outlet = None if collects else Outlet(*STREAMS.values())
        self._turns = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._interrupted = asyncio.Event()
        self._left_by: int | None = None
        self._write_error: OSError | None = None

    async def run(self, instances: list[Document]) -> list[Document]:
        everything = asyncio.gather(*map(self._attend, instances))

        def on_signal(number: int) -> None:
            if self._interrupted.is_set():
                self._left_by = number
                everything.cancel()
            else:
                say("ending the commands; interrupt again to leave without waiting")
                self._interrupted.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        try:
            results = await everything
        except asyncio.CancelledError:
            if self._left_by is None:
                raise
            raise Exit(exits.SIGNALLED + self._left_by) from None
        if self._write_error:
            raise self._write_error
        return results

    async def _attend(self, instance: Document) -> Document:
        target = _Target(instance["id"], instance["machine"])
        result = _unfit(instance) or await self._execute(target)
        return (
            {"id": target.id, "machine": target.machine}
            | {key: result.get(key) for key in ("state", "exit_code", "reason")}
            | {name: data.decode(errors="backslashreplace") for name, data in target.output.items()}
            | {"truncated": target.truncated}
        )

    async def _execute(self, target: _Target) -> Document:
        stopping = asyncio.create_task(self._stop_when_interrupted(target))
        try:
            await self._ask(target, "exec", self._request)
            feeding = asyncio.create_task(self._feed(target))
            try:
                await self._copy(target)
            finally:
                feeding.cancel()
            return await self._ask(target, "exec-stop", {"discard": True})
        except Unreachable as error:
            return {"state": "unreachable", "reason": f"{error.message}; the command may have started"}
        except FleetError as error:
            return {
                "state": "not_running" if error.code == "not_found" else "failed",
                "reason": error.message,
            }
        finally:
            stopping.cancel()

    async def _stop_when_interrupted(self, target: _Target) -> None:
        await self._interrupted.wait()
        with contextlib.suppress(FleetError):  # `_execute` meets the same trouble, and names it
            await self._ask(target, "exec-stop", {})

    async def _feed(self, target: _Target) -> None:
        if not self._request.get("stdin"):
            return
        name = {"instance": target.id, "request_id": self._request_id}
        try:
            await attachment.pass_input(Remote(self._fleet, target.machine, name))
        except (FleetError, OSError) as error:
            # Stopped, and not given an end of input, which would pass a part off as the whole.
            say(f"cannot pass the input on ({error}); ending the command")
            self._interrupted.set()

    async def _copy(self, target: _Target) -> None:
        position: Document = FROM_THE_START
        while True:
            chunk = await self._ask(target, "exec-output", position | {"wait": WAIT_S})
            position, parts = position_after(chunk), by_stream(chunk).values()
            say_losses(chunk, target.id)
            target.truncated |= any(part["dropped"] for part in parts)
            await self._show(target, in_order(chunk))
            if all(part["ended"] for part in parts):
                return

    async def _show(self, target: _Target, pieces: list[bytes]) -> None:
        if self._outlet is None:
            for at, kept in enumerate(target.output.values()):
                kept += b"".join(pieces[at::2])
                target.truncated |= len(kept) > MAX_JSON_OUTPUT_BYTES
                del kept[:-MAX_JSON_OUTPUT_BYTES]
        elif self._write_error is None:
            try:
                await self._outlet.write(f"[{target.id}] ".encode() if self._labelled else b"", *pieces)
            except OSError as error:
                # As for a local program whose pipe has closed: nobody is left to read it or to stop it.
                self._write_error = error
                self._interrupted.set()

    async def _ask(self, target: _Target, verb: str, request: Document) -> Document:
        """A request that takes long gives up its turn, so a silent machine cannot hold up the others."""
        request = request | {"instance": target.id, "request_id": self._request_id}
        await self._turns.acquire()
        asking = asyncio.create_task(
            self._fleet.call_agent(target.machine, verb, request, takes_s=request.get("wait", 0))
        )
        try:
            try:
                await asyncio.wait([asking], timeout=MAX_TURN_S)
            finally:
                self._turns.release()
            answer: Document = await asking
            return answer
        finally:
            asking.cancel()
