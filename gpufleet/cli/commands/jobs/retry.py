"""`gpufleet retry` and `gpufleet priority`: putting a job in the queue again, or elsewhere in it."""

import shlex
from typing import Annotated, Any

import msgspec

from gpufleet.bus.caller import new_request_id
from gpufleet.cli.connection import ContextFlag, JobArgument, JsonFlag, connected
from gpufleet.cli.flags import with_resource_flags
from gpufleet.cli.parameters import Argument
from gpufleet.cli.requests import CommandArgument, change, changes, checked_script
from gpufleet.cli.running.job_watch import Roll
from gpufleet.client.submission import scripts
from gpufleet.client.submission.uploads import with_files_sent
from gpufleet.console.job_words import progress
from gpufleet.console.tables import Document, print_json, print_sentence
from gpufleet.console.terminal import say
from gpufleet.schemas.inputs.request import KEYS_FIXED_IN_RETRY, JobRequest


@with_resource_flags(without=["no_inherit_env", *KEYS_FIXED_IN_RETRY])
async def retry(
    reference: JobArgument,
    command: CommandArgument = None,
    *,
    context: ContextFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Run again what failed or was stopped.

    Flags and a command that are left out keep their values. --env adds to the job's environment.
    A script keeps the text that it was submitted with, unless `-- CMD` names it again.
    """
    keys = changes(flags) | ({"command": command} if command else {})
    request_id = keys.pop("request_id", None) or new_request_id()
    async with connected(context) as fleet:
        job = await Roll().refresh(fleet, await fleet.call("job", {"job": reference}))
        keys |= _script_change(job, keys)
        if command and job["request"].get("upload") and not keys.keys() & {"upload", "workdir"}:
            say("this runs in the files as they were uploaded; to send your edits, add --upload DIR")
        keys = await with_files_sent(fleet, keys, reference)
        job = await fleet.call("retry", {"job": reference, "changes": keys, "request_id": request_id})
    if as_json:
        print_json(job)
    else:
        print_sentence(progress(job))


def _script_change(job: Document, keys: Document) -> Document:
    """A new command, or a new place to run it in, means another script. Otherwise the submitted one stays."""
    requests = _retried_requests(job)
    known = [each for each in requests if each]
    if moved := {key: keys[key] for key in ("command", "workdir", "image", "upload") if key in keys}:
        upload, found = moved.pop("upload", None), set()
        for old in known:
            new = msgspec.structs.replace(old, **moved, env=keys.get("env", {}) | _given(old))
            scripts.check_input(new.command)
            found.add(checked_script(new, upload))
        if len(found) == 1 and known == requests:
            return {"script": msgspec.to_builtins(found.pop())}
        # A retry gives all its instances the same changes.
        say("these instances may have different scripts, so each runs its file as it is when it starts")
        return {"script": None}
    for notice in dict.fromkeys(filter(None, (_changed_notice(job["id"], old) for old in known))):
        say(notice)
    return {}


def _retried_requests(job: Document) -> list[JobRequest | None]:
    """One for each version that would run again. None stands for one that the reply had no room for."""
    again = [each for each in job["instances"] if each["state"] in ("failed", "stopped")]
    versions = sorted({max(job["version"], each["version"]) for each in again} or {job["version"]})
    requests = job["other_requests"] | {str(job["version"]): job["request"]}
    return msgspec.convert([requests.get(str(version)) for version in versions], list[JobRequest | None])


def _changed_notice(job_id: str, old: JobRequest) -> str | None:
    if not (old.script and scripts.has_changed(old.script, old.command, old.workdir or "/")):
        return None
    outcome = "runs the submitted text" if old.script.content is not None else "cannot run it"
    return (
        f"{old.command[old.script.argument]} has changed since it was submitted, "
        f"and this retry {outcome}; "
        f"for the new text, use `gpufleet retry {job_id} -- {shlex.join(old.command)}`"
    )


def _given(request: JobRequest) -> dict[str, str]:
    return {name: value for name, value in request.env.items() if name not in request.inherited}


async def priority(
    reference: JobArgument,
    number: Annotated[str, Argument(metavar="N", help="Higher goes first. Above 0 is for admins.")],
    context: ContextFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Move a job in the queue."""
    request = change("priority", job=reference, priority=number)
    async with connected(context) as fleet:
        job = await fleet.call("priority", request)
    if as_json:
        print_json(job)
    else:
        print(f"job {job['id']} has priority {job['priority']}")
