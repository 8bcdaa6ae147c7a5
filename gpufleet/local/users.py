"""Adds and removes the users of a local fleet. A change is in force when its function returns."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import nats.errors

from gpufleet.bus.connection import close, connect
from gpufleet.bus.context import Context, load_context
from gpufleet.bus.streams import TELEMETRY_STREAM
from gpufleet.local.directory import Directory
from gpufleet.local.disk import locked, write_json
from gpufleet.local.roster import LocalUser
from gpufleet.schemas.errors import FleetError, suggest
from gpufleet.schemas.inputs.config import Role

PATIENCE_S = 15.0
POLL_S = 0.02


async def add(directory: Directory, name: str, role: Role, output: Path | None = None) -> None:
    with locked(directory.path):
        record = directory.record()
        if name in record.roster.users:
            remedy = "for another role or password, `gpufleet user remove` them first"
            raise FleetError("already_exists", f"there is already a user named {name!r}; {remedy}")
        record.roster.users[name] = LocalUser(role)
        context = record.roster.user_context(name)
        if output:
            _write_context(output, context)  # first, so that a bad path adds nobody
        directory.save(record)
        await _reload(directory, lambda: _admits(context), expected=True)
        if role == "reader":  # nats-server starts a new account's imports only at the second reload
            await _reload(directory, lambda: _can_replay(context), expected=True)


async def remove(directory: Directory, name: str) -> None:
    with locked(directory.path):
        record = directory.record()
        roster = record.roster
        if name not in roster.users:
            raise FleetError("not_found", f"no user is named {name!r}; {suggest(name, roster.users)}")
        if roster.admins() == [name]:
            raise FleetError("forbidden", f"{name} is the last admin; add another with --role admin first")
        context = roster.user_context(name)
        del roster.users[name]
        directory.save(record)
        await _reload(directory, lambda: _admits(context), expected=False)


def _write_context(output: Path, context: Context) -> None:
    target = Path(os.path.realpath(output))
    try:
        if output.exists() and not _replaceable(target, context):
            raise FleetError("already_exists", f"{output} holds something else; give --output a new file")
        write_json(target, context)
    except OSError as error:
        raise FleetError("invalid_request", f"cannot write {output}: {error.strerror}") from None


def _replaceable(path: Path, context: Context) -> bool:
    """An empty file, or the same user's context from before they were removed."""
    if not path.is_file():
        return False
    with contextlib.suppress(FleetError):
        old = load_context(path)
        return (old.url, old.user) == (context.url, context.user)
    return path.stat().st_size == 0


async def _reload(
    directory: Directory, probe: Callable[[], Awaitable[bool | None]], *, expected: bool
) -> None:
    """Reloads nats-server, which drops removed users' connections, and waits for `expected` from `probe`."""
    server = next((p for p in directory.processes() if p.role == "nats" and p.alive()), None)
    if server is None:
        return
    server.send(signal.SIGHUP)
    deadline = time.monotonic() + PATIENCE_S
    while await probe() != expected:
        if time.monotonic() >= deadline:
            problem = "the change is saved, but nats-server has not taken it up"
            raise FleetError("unavailable", f"{problem}; see {directory.nats}/nats.log")
        await asyncio.sleep(POLL_S)


async def _admits(context: Context) -> bool | None:
    """Whether nats-server accepts these credentials, or None if it does not answer."""
    try:
        await close(await connect(context, "gpufleet"))
    except FleetError as error:
        return False if error.code == "forbidden" else None
    return True


async def _can_replay(context: Context) -> bool:
    with contextlib.suppress(FleetError, nats.errors.Error):
        client = await connect(context, "gpufleet")
        try:
            await client.request(f"$JS.API.STREAM.INFO.{TELEMETRY_STREAM}")
            return True
        finally:
            await close(client)
    return False
