"""From a job file, the flags and the caller's surroundings to the requests that go on the wire."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gpufleet.bus.caller import new_request_id
from gpufleet.cli.flags import as_text, current_directory, directory, given_keys
from gpufleet.cli.parameters import Argument, Option
from gpufleet.client.submission import environment, launchers, scripts
from gpufleet.console.exits import BadUsage
from gpufleet.console.tables import Document
from gpufleet.console.terminal import is_utf8, say
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs import files
from gpufleet.schemas.inputs.reader import InputError, Null, Text, read
from gpufleet.schemas.inputs.request import JobRequest, check_combination
from gpufleet.schemas.messages import api
from gpufleet.schemas.messages.link import Script
from gpufleet.schemas.messages.uploads import FILE_KEYS
from gpufleet.schemas.wire import MAX_REQUEST_BYTES

CommandArgument = Annotated[
    list[str] | None,
    Argument(metavar="-- CMD", help="The program and its arguments. No shell reads them."),
]
FileFlag = Annotated[
    Path | None,
    Option("--file", "-f", metavar="JOB.yaml", help="A job file, YAML or JSON. Flags override it."),
]
_RIVALS = {"upload": "workdir", "workdir": "upload"}  # giving one drops an earlier value of the other
_NOT_IN_FILES = ("inherited", "script")
_SPARE_BYTES = (
    32 * 1024
)  # of a request, beside its script: for what is added later, and for a retry's changes


def change(verb: str, **keys: Any) -> Document:
    """The request of a verb that changes something, from words as they were typed."""
    try:
        request = read(api.VERBS[verb].request, as_text(keys) | {"request_id": new_request_id()})
    except InputError as error:
        raise BadUsage(error.message) from None
    document: Document = msgspec.to_builtins(request)
    return document


def changes(flags: Mapping[str, Any], file: Path | None = None) -> Document:
    """The keys that were given, in wire form, even those that name a default. Directories stay paths."""
    keys = _overlaid(load_job_file(file).data if file else {}, given_keys(flags))
    keys.pop("no_inherit_env", None)
    paths = _take_directories(keys)
    request = read(JobRequest, keys)
    cleared = {other: None for key, other in _RIVALS.items() if key in keys or key in paths}
    return {key: msgspec.to_builtins(getattr(request, key)) for key in keys} | paths | cleared


def _take_directories(keys: Document) -> dict[str, Path]:
    """They stay out of the request until `uploading.with_files_sent` has named them."""
    if _RIVALS.keys() <= keys.keys():
        raise BadUsage("upload becomes the working directory, so leave out workdir")
    return {key: keys.pop(key) for key in FILE_KEYS if key in keys}


def _overlaid(from_file: Document, typed: Document) -> Document:
    maps = {key: from_file.get(key, {}) | value for key, value in typed.items() if isinstance(value, dict)}
    kept = {key: value for key, value in from_file.items() if _RIVALS.get(key) not in typed}
    return kept | typed | maps


class Asked(NamedTuple):
    request: JobRequest
    inherits: bool  # the caller's environment
    directories: dict[str, Path]  # to be sent, by key


def asked(command: list[str] | None, flags: Mapping[str, Any], file: Path | None) -> Asked:
    """What the file and the flags ask for."""
    if command and command[0].endswith((".yaml", ".yml", ".json")) and not shutil.which(command[0]):
        raise BadUsage(f"{command[0]} is not a program; for a job file, write `--file {command[0]}`")
    typed = given_keys(flags) | ({"command": command} if command else {})
    document = load_job_file(file) if file else files.Document("")
    keys = _overlaid(document.data, typed)
    directories = _take_directories(keys)
    try:
        inherits = not read(
            files.JobFile, {"no_inherit_env": keys.pop("no_inherit_env", None)}
        ).no_inherit_env
        request = read(JobRequest, keys)
        check_combination(request)
    except FleetError as error:
        if named := [
            key for key in re.findall(r"\w+", error.message) if key in document.data.keys() - typed.keys()
        ]:
            raise BadUsage(document.error(document.lines[named[0],], error.message).message) from None
        raise BadUsage(error.message) from None
    return Asked(request, inherits, directories)


def load_job_file(path: Path) -> files.Document:
    """Checked, with only the keys that have a value, `mem` as `memory` and absolute paths."""
    document = files.load(path)
    if not (data := document.data):
        raise document.error(None, "the file is empty; give it keys such as `gpus` and `command`")
    for key in _NOT_IN_FILES:
        if key in data:
            remedy = "what to run goes in `command`, and variables in `env`"
            raise document.error(document.lines[key,], f"{key} is not a key of job files; {remedy}")
    for key in ("workdir", *FILE_KEYS):
        if isinstance(place := data.get(key), Text) and not isinstance(place, Null):
            if "\0" in place:
                raise document.error(document.lines.get((key,)), f"{key} cannot hold a NUL character")
            folder = os.path.join("/" if path.is_absolute() else current_directory(), path.parent)
            data[key] = os.path.normpath(os.path.join(folder, os.path.expanduser(place)))
    document.check_each(files.JobFile)
    data = document.data = {k: v for k, v in data.items() if v is not None and not isinstance(v, Null)}
    for key in data.keys() & FILE_KEYS:
        try:
            data[key] = directory(data[key])
        except ValueError as error:
            raise document.error(document.lines[key,], f"{key}: {error}") from None
    if "mem" in data:
        if "memory" in data:
            raise document.error(document.lines["mem",], "mem is short for memory, which is also given")
        data["memory"], document.lines["memory",] = data.pop("mem"), document.lines["mem",]
    return document


def build_request(command: list[str] | None, flags: Mapping[str, Any], file: Path | None = None) -> Document:
    """The request of `submit`, with the caller's directory and environment."""
    request, inherits, directories = asked(command, flags, file)
    request = _runnable(request, file)
    scripts.check_input(request.command)
    umask = environment.umask() if request.umask is None else request.umask
    request = replace(request, umask=umask, ulimits=environment.soft_limits() | request.ulimits)
    variables = {}
    if not request.image:  # that has an environment and a directory of its own
        variables = _inheritance(request) if inherits else {}
        if "upload" not in directories:
            request, directories = _in_callers_directory(request, directories)
    whole = replace(request, env=variables | request.env, inherited=tuple(variables))
    room = (MAX_REQUEST_BYTES - _SPARE_BYTES - len(msgspec.json.encode(whole))) * 3 // 4  # it goes as base64
    script = checked_script(request, directories.get("upload"), room)
    for slip in _likely_slips(request):
        say(slip)
    document: Document = msgspec.to_builtins(replace(whole, script=script))
    return document | directories


def _in_callers_directory(
    request: JobRequest, directories: dict[str, Path]
) -> tuple[JobRequest, dict[str, Path]]:
    """A task's own directory may be gone when a job that it submits starts, so that job gets a copy."""
    workdir = request.workdir or current_directory()
    if not environment.is_callers_own(workdir, os.environ):
        return replace(request, workdir=workdir), directories
    if request.workdir:
        raise BadUsage(f"{workdir} belongs to this task, and will not last; send a copy with --upload")
    if not os.listdir(workdir):
        return request, directories
    say("this task's directory will not last, so the new job gets a copy, as with `--upload .`")
    return request, directories | {"upload": Path(workdir)}


def checked_script(
    request: JobRequest, upload: Path | None, room: int = scripts.MAX_CONTENT_BYTES
) -> Script | None:
    """Refuses a command that cannot run as meant. Returns its script, if no upload or image holds that."""
    folder = upload or request.workdir
    # An image has files of its own, at any absolute path.
    script = (
        scripts.snapshot(request.command, folder, room, only_inside=bool(request.image)) if folder else None
    )
    launchers.check_gang(request, scripts.shell_text(request.command, script))
    return None if upload or request.image else script


def _likely_slips(request: JobRequest) -> Iterator[str]:
    """What is allowed, but would most often waste a run."""
    texts = [*request.command, *request.env.values()]
    # Without the shell's `${name}` and the escaped `{{name}}`.
    texts = [re.sub(r"\$\{+[^{}]*\}|\{\{[^{}]+\}\}", "", text) for text in texts]
    marks = [f"{{{key}}}" for key in request.grid]
    if unused := [mark for mark in marks if not any(mark in text for text in texts)]:
        yield f"no argument or --env holds {', '.join(unused)}, so the elements do not get those values"
    for key, values in request.grid.items():
        if len(values) == 1 and (ends := re.fullmatch(r"\{?(\d+)(?:-|:|\.\.)(\d+)\}?", values[0])):
            yield f"{key} has the one value {values[0]}; for a range, write {key}={ends[1]}..{ends[2]}"
        if not values[-1]:
            yield f"the last value of {key} is empty; if that is not meant, drop its comma"
    flags = {word.partition("=")[0] for word in request.command}
    if "--gpus" in flags and not (request.gpus or request.vram):
        yield f"no GPU is booked: a --gpus after {request.command[0]!r} goes to that program"


def build_service(command: list[str] | None, flags: Mapping[str, Any], file: Path | None = None) -> Document:
    """The request of `service-create`. A service outlives its caller's shell, so it inherits nothing."""
    request, _, directories = asked(command, flags, file)
    if request.name is None:
        raise BadUsage("a service needs a name; give it after `service create`, or as `name` in the file")
    document: Document = msgspec.to_builtins(_runnable(request, file))
    check_uploaded_script(document | directories)
    return document | directories


def check_uploaded_script(keys: Document) -> None:
    """For a service, whose other paths are the machine's and say nothing about files here."""
    if keys.get("command") and (upload := keys.get("upload")):
        scripts.snapshot(keys["command"], upload, only_inside=True)


def _runnable(request: JobRequest, file: Path | None) -> JobRequest:
    if not request.command:
        remedy = f"give {file} a `command`, or put it" if file else "put it"
        raise BadUsage(f"there is no command to run; {remedy} after `--`, as in `--gpus 1 -- nvidia-smi`")
    return replace(request, request_id=request.request_id or new_request_id())


def _inheritance(request: JobRequest) -> dict[str, str]:
    variables = {
        name: value for name, value in environment.inherited(os.environ).items() if name not in request.env
    }
    kept = {name: value for name, value in variables.items() if is_utf8(name + value)}
    if dropped := sorted(variables.keys() - kept.keys()):
        say(f"not sending variables that are not UTF-8: {', '.join(dropped)}")
    return kept
