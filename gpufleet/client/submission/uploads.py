"""Sends the directories of `--upload` and `--dataset` to their owner's bucket."""

import asyncio
import contextlib
import hashlib
import time
from pathlib import Path
from typing import TYPE_CHECKING

import nats.errors
from nats.js.errors import APIError

from gpufleet.bus.caller import Fleet
from gpufleet.bus.connection import Unreachable
from gpufleet.bus.files.objects import STORE_FAILED
from gpufleet.console.progress import byte_progress
from gpufleet.console.tables import Document
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.uploads import FILE_KEYS, NAME_PREFIX

if TYPE_CHECKING:
    from gpufleet.client.submission.archive import Entry

CHUNK_TIMEOUT_S = 20.0
CHUNK_PATIENCE_S = 60.0  # inside the two minutes for which JetStream drops a repeated chunk
RETRY_PAUSE_S = 0.5
ABANDON_TIMEOUT_S = 3.0


async def with_files_sent(fleet: Fleet, keys: Document, job: str | None = None) -> Document:
    """The keys, with objects' names in place of paths. The files go to the owner of `job`, if it is given."""
    paths = {key: keys[key] for key in FILE_KEYS if isinstance(keys.get(key), Path)}
    if not paths:
        return keys
    owner = (await fleet.call("job", {"job": job}))["user"] if job else fleet.user
    names = {}
    for key, path in paths.items():
        try:
            names[key] = await _send(fleet, owner, path, whole=key == "dataset")
        except FleetError as error:
            error.message = f"cannot send {path}: {error.message}"
            raise
        except OSError as error:
            raise FleetError(
                "invalid_request", f"cannot read {error.filename or path} for --{key}: {error.strerror}"
            ) from None
    return keys | names


async def _send(fleet: Fleet, owner: str, directory: Path, whole: bool) -> str:
    from gpufleet.client.submission import archive
    from gpufleet.client.submission.selection import Selection  # here, because pathspec is slow to import

    selection = None if whole else Selection(directory)
    entries = archive.entries_of(directory, selection.takes if selection else None)
    if selection and (left_out := selection.summary()):
        say(left_out)
    if not entries:
        raise FleetError("invalid_request", "it is empty" + ("" if whole else ", or all of it is left out"))
    if outward := [entry.path for entry in entries if archive.leads_outside(entry)]:
        say(f"links that lead out of {directory} are sent without their targets: {', '.join(outward[:5])}")
    size = archive.packed_size(entries)
    request: Document = {"user": owner, "size": size}
    await fleet.call("upload-begin", request)  # so that too much is refused before it is read
    digest = hashlib.sha256()
    with byte_progress("reading", size) as advance:
        for chunk in archive.chunks(directory, entries):
            digest.update(chunk)
            advance(len(chunk))
            await asyncio.sleep(0)  # for NATS's pings, and Ctrl-C
    request["name"] = name = NAME_PREFIX + digest.hexdigest()
    ticket = await fleet.call("upload-begin", request)
    if ticket["stored"]:
        return name
    request["draft"] = ticket["draft"]
    try:
        if await _publish_all(fleet, ticket, directory, entries, size) != name:
            raise archive.changed("a file")
        await fleet.call("upload-end", request)
    except BaseException:
        with contextlib.suppress(FleetError, TimeoutError):
            await asyncio.wait_for(fleet.call("upload-end", request | {"abandon": True}), ABANDON_TIMEOUT_S)
        raise
    return name


async def _publish_all(
    fleet: Fleet, ticket: Document, directory: Path, entries: "list[Entry]", size: int
) -> str:
    """Returns the name of what it sent."""
    from gpufleet.client.submission.archive import chunks

    digest = hashlib.sha256()
    with byte_progress("sending", size) as advance:
        for number, chunk in enumerate(chunks(directory, entries, ticket["chunk_size"])):
            await _publish(fleet, ticket["subject"], chunk, f"{ticket['draft']}.{number}")
            digest.update(chunk)
            advance(len(chunk))
    return NAME_PREFIX + digest.hexdigest()


async def _publish(fleet: Fleet, subject: str, chunk: bytes, chunk_id: str) -> None:
    deadline = time.monotonic() + CHUNK_PATIENCE_S
    while time.monotonic() < deadline:
        try:
            if fleet.client.is_connected:
                await fleet.client.jetstream().publish(
                    subject, chunk, CHUNK_TIMEOUT_S, headers={"Nats-Msg-Id": chunk_id}
                )
                return
        except APIError as error:
            if error.err_code == STORE_FAILED:
                message = f"the bucket is full ({error.description}); ask an admin about streams.bucket_size"
                raise FleetError("over_quota", message) from None
        except (nats.errors.Error, TimeoutError):
            pass
        await asyncio.sleep(RETRY_PAUSE_S)
    raise Unreachable("JetStream has stopped taking it; try again")
