"""Which script a retry runs: the one that was submitted, or the file as it is now."""

import shlex
from collections.abc import Callable

import msgspec

from gpufleet.client.submission import scripts
from gpufleet.client.submission.request import checked_script
from gpufleet.client.values import Document
from gpufleet.schemas.inputs.request import JobRequest
from gpufleet.schemas.messages.link import Runner
from gpufleet.schemas.messages.views import JobView


def script_change(
    job: JobView, keys: Document, notify: Callable[[str], None], retry_words: str | None = None
) -> Document:
    """A new command, or a new place to run it in, means another script. Otherwise the submitted one stays.

    `retry_words` are what followed `gpufleet retry`, if that was more than the job.
    """
    requests = _retried_requests(job)
    known = [each for each in requests if each]
    if moved := {key: keys[key] for key in ("command", "workdir", "image", "upload") if key in keys}:
        upload, found = moved.pop("upload", None), set()
        for old in known:
            new = msgspec.structs.replace(old, **moved, env=keys.get("env", {}) | _given(old))
            if "runner" in keys or tuple(new.command) != old.command:  # the leader does the same
                new = msgspec.structs.replace(new, runner=msgspec.convert(keys.get("runner"), Runner | None))
            scripts.check_input(new.command)
            found.add(checked_script(new, upload))
        if len(found) == 1 and known == requests:
            return {"script": msgspec.to_builtins(found.pop())}
        # A retry gives all its instances the same changes.
        notify("these instances may have different scripts, so each runs its file as it is when it starts")
        return {"script": None}
    if job.state == "succeeded":  # it does not run again
        return {}
    for notice in dict.fromkeys(filter(None, (_changed_notice(retry_words or job.id, old) for old in known))):
        notify(notice)
    return {}


def _retried_requests(job: JobView) -> list[JobRequest | None]:
    """The request of each version that would run again, or None where the reply had no room for it."""
    again = [each for each in job.instances if each.state in ("failed", "stopped")]
    versions = sorted({max(job.version, each.version) for each in again} or {job.version})
    requests = job.other_requests | {str(job.version): job.request}
    return [requests.get(str(version)) for version in versions]


def _changed_notice(retry_words: str, old: JobRequest) -> str | None:
    if not (old.script and scripts.has_changed(old.script, old.command, old.workdir or "/")):
        return None
    outcome = "runs the submitted text" if old.script.content is not None else "cannot run it"
    return (
        f"{old.command[old.script.argument]} has changed since it was submitted, "
        f"and this retry {outcome}; "
        f"for the new text, use `gpufleet retry {retry_words} -- {shlex.join(old.command)}`"
    )


def _given(request: JobRequest) -> dict[str, str]:
    return {name: value for name, value in request.env.items() if name not in request.inherited}
