"""Which fleet a command talks to, and the flags that every such command has."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

from gpufleet.bus.caller import Fleet, open_fleet
from gpufleet.bus.connection import Unreachable
from gpufleet.bus.context import Context, load_context
from gpufleet.cli.parameters import Argument, Option
from gpufleet.console.terminal import say
from gpufleet.local.current import running_context
from gpufleet.schemas.errors import FleetError, suggest

QUIET_CONNECT_S = 2.0

ContextFlag = Annotated[
    str | None,
    Option(
        "--context",
        metavar="FILE|NAME",
        help="The fleet, as a nats CLI context. Default: $GPUFLEET_CONTEXT, else the local fleet, "
        "else the nats CLI's selected context.",
    ),
]
JsonFlag = Annotated[bool, Option("--json", help="Print the result, or the error, as JSON.")]
JsonErrorsFlag = Annotated[bool, Option("--json", help="Print an error as JSON.")]
JobArgument = Annotated[str, Argument(metavar="JOB", help="A job's id or name.")]
ServiceArgument = Annotated[str, Argument(metavar="NAME", help="A service's name or id.")]


@contextlib.asynccontextmanager
async def connected(context: str | None) -> AsyncIterator[Fleet]:
    found = load_context(path := find_context(context))
    if (user := os.environ.get("GPUFLEET_USER")) and not (context or os.environ.get("GPUFLEET_CONTEXT")):
        found = _as_tasks_user(user, found, path)
    async with contextlib.AsyncExitStack() as stack:
        # In a task of its own, because nats-py can swallow the cancellation that stands for Ctrl-C.
        opening = asyncio.create_task(stack.enter_async_context(open_fleet(found)))
        try:
            await asyncio.wait([opening], timeout=QUIET_CONNECT_S)
            if not opening.done() and sys.stderr.isatty():
                say(f"waiting for NATS at {found.url}")
            await asyncio.wait([opening])
        finally:
            opening.cancel()
        yield opening.result()


def _as_tasks_user(user: str, default: Context, path: Path) -> Context:
    """A task acts as the user who submitted it, whatever context its account happens to find."""
    if default.fleet_user() == user:
        return default
    if path == running_context():
        from gpufleet.local.directory import Directory  # here, because it is slow to import

        if user in (roster := Directory(path.parent).record().roster).users:
            return roster.user_context(user)
    raise FleetError(
        "forbidden",
        f"this task is {user}'s, and the context that it finds is {default.fleet_user()}'s; "
        f"give it one of {user}'s, with --context FILE or GPUFLEET_CONTEXT",
    )


def find_context(given: str | None) -> Path:
    if given is not None and not given.strip():
        # Most likely an unset shell variable, and the default could be quite another fleet.
        raise FleetError("invalid_request", "--context is empty; give a file or a name")
    if named := given or os.environ.get("GPUFLEET_CONTEXT"):
        path = os.path.expanduser(named)
        is_file = "/" in named or named.endswith(".json") or os.path.isfile(path)
        return Path(path) if is_file else _by_name(named)
    if local := running_context():
        return local
    if selected := os.environ.get("NATS_CONTEXT") or _selected_name():
        return _by_name(selected)
    raise Unreachable(
        "there is no fleet to talk to; start one here with `gpufleet up --detach`, "
        "or name one with --context FILE or GPUFLEET_CONTEXT"
    )


def _nats_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "nats"


def _selected_name() -> str:
    try:
        return (_nats_folder() / "context.txt").read_text(errors="replace").strip()
    except OSError:
        return ""


def _by_name(name: str) -> Path:
    folder = _nats_folder() / "context"
    known = {path.stem: path for path in folder.glob("*.json")}
    if name not in known:
        raise FleetError("not_found", f"no context named {name!r} in {folder}; {suggest(name, known)}")
    return known[name]
