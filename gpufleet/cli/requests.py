"""From a command line to a request, which is checked before the command connects."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from gpufleet.cli.flags import as_text, given_keys
from gpufleet.cli.parameters import Argument, Option
from gpufleet.client.submission import request
from gpufleet.client.values import Document, checked_request
from gpufleet.console.terminal import say

CommandArgument = Annotated[
    list[str] | None,
    Argument(metavar="-- CMD", help="The program and its arguments. No shell reads them."),
]
FileFlag = Annotated[
    Path | None,
    Option("--file", "-f", metavar="JOB.yaml", help="A job file, YAML or JSON. Flags override it."),
]


def change(verb: str, **keys: Any) -> Document:
    """The request of a verb that changes something, from words as they were typed."""
    return checked_request(verb, as_text(keys))


def changes(flags: Mapping[str, Any], file: Path | None = None) -> Document:
    return request.changes(given_keys(flags), file)


def asked(command: list[str] | None, flags: Mapping[str, Any], file: Path | None) -> request.Asked:
    return request.asked(_keys(command, flags), file)


def build_request(command: list[str] | None, flags: Mapping[str, Any], file: Path | None = None) -> Document:
    return request.task_request(_keys(command, flags), file, say)


def build_service(command: list[str] | None, flags: Mapping[str, Any], file: Path | None = None) -> Document:
    return request.service_request(_keys(command, flags), file)


def _keys(command: list[str] | None, flags: Mapping[str, Any]) -> Document:
    return given_keys(flags) | ({"command": command} if command else {})
