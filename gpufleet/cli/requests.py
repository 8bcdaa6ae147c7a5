"""From a job file, the flags and the caller's surroundings to the requests that go on the wire."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from bus.calling import new_request_id
from gpufleet.cli.environment import inherited
from gpufleet.cli.exits import BadUsage
from gpufleet.cli.flags import as_text, current_directory, directory, given_keys
from gpufleet.cli.printing import Document
from gpufleet.cli.terminal import is_utf8, say
from schemas import api, files
from schemas.errors import FleetError
from schemas.reading import InputError, Null, Text, read
from schemas.request import PLACEHOLDERS, JobRequest, check_combination
from schemas.uploads import FILE_KEYS

CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="-- CMD", help="The program and its arguments. No shell reads them."),
]
FileFlag = Annotated[
    Path | None,
    typer.Option("--file", "-f", metavar="JOB.yaml", help="A job file, YAML or JSON. Flags override it."),
]
_RIVALS = {"upload": "workdir", "workdir": "upload"}  # giving one drops an earlier value of the other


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
    document = _runnable(request, file)
    if not request.image:  # that has an environment and a directory of its own
        if inherits:
            document["env"] = _inheritance(request) | request.env
        if "upload" not in directories:
            document["workdir"] = request.workdir or current_directory()
    for slip in _likely_slips(request, document.get("env", {})):
        say(slip)
    return document | directories


def _likely_slips(request: JobRequest, env: Mapping[str, str]) -> Iterator[str]:
    """What is allowed, but would most often waste a run."""
    texts = [*request.command, *env.values()]
    marks = [f"{{{key}}}" for key in request.grid]
    if unused := [mark for mark in marks if not any(mark in text for text in texts)]:
        yield f"no argument or variable holds {', '.join(unused)}, so the elements do not get those values"
    flags = {word.partition("=")[0] for word in request.command}
    if "--gpus" in flags and not (request.gpus or request.vram):
        yield f"no GPU is booked: a --gpus after {request.command[0]!r} goes to that program"


def build_service(command: list[str] | None, flags: Mapping[str, Any], file: Path | None = None) -> Document:
    """The request of `service-create`. A service outlives its caller's shell, so it inherits nothing."""
    request, _, directories = asked(command, flags, file)
    if request.name is None:
        raise BadUsage("a service needs a name; give it after `service create`, or as `name` in the file")
    return _runnable(request, file) | directories


def _runnable(request: JobRequest, file: Path | None) -> Document:
    if not request.command:
        remedy = f"give {file} a `command`, or put it" if file else "put it"
        raise BadUsage(f"there is no command to run; {remedy} after `--`, as in `--gpus 1 -- nvidia-smi`")
    document: Document = msgspec.to_builtins(request)
    return document | {"request_id": request.request_id or new_request_id()}


def _inheritance(request: JobRequest) -> dict[str, str]:
    variables = {name: value for name, value in inherited(os.environ).items() if name not in request.env}
    kept = {name: value for name, value in variables.items() if is_utf8(name + value)}
    if dropped := sorted(variables.keys() - kept.keys()):
        say(f"not sending variables that are not UTF-8: {', '.join(dropped)}")
    # A request has one `env`, so the agent cannot tell these from the values of --env.
    marks = [f"{{{key}}}" for key in (*PLACEHOLDERS, *request.grid)]
    if altered := sorted(name for name, value in kept.items() if any(mark in value for mark in marks)):
        say(f"these inherited variables hold placeholders, which get replaced: {', '.join(altered)}")
    return kept
