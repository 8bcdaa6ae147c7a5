"""What may come next on a command line, by the table of commands and each command's own annotations."""

import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args, get_origin

from gpufleet.cli import catalog
from gpufleet.cli.catalog import COMMANDS, Command

if TYPE_CHECKING:
    from typer.models import ParameterInfo

FILES = "files"
SOURCES = {"JOB": "jobs", "MACHINE": "machines", "NAME:INDEX": "gpus", "POOL": "pools"}
SOURCES |= {"MODEL:N": "models", "MODEL": "models", "DIR": FILES, "FILE": FILES, "FILE|NAME": FILES}
# What a NAME argument is, by the command's first word.
NAMES = {"service": "services", "machine": "machines", "machines": "machines"}
OF_LIVE_JOBS = ("stop", "exec", "priority", "why", "release")
CHOICES = {
    "--cpu-mode": ("reserve", "pin", "burst"),
    "--strategy": ("auto", "pack", "each", "fill"),
    "--role": ("user", "reader", "admin"),
}


class Expected(NamedTuple):
    words: tuple[str, ...] = ()
    source: str | None = None  # of more: FILES, or a kind of name that the fleet knows
    prefix: str = ""  # `--flag=`, if the value is in the same word


class _Parameter(NamedTuple):
    name: str
    kind: Any
    metavar: str
    flags: list[str]  # none, for an argument


def expected(before: list[str], current: str) -> Expected:
    """`before` has the whole words that follow the program's name."""
    while before and (before[0] == "--json" or before[0].startswith("--context")):
        if before == ["--context"]:
            return Expected(source=FILES)
        before = before[2 if before[0] == "--context" else 1 :]
    if found := catalog.find(before):
        return _within(*found, current)
    if current.startswith("-"):
        return Expected(("--help",) if before else ("--context", "--help", "--json", "--version"))
    before = before[before[:1] == ["help"] :]
    names = [name.split() for command in COMMANDS for name in (command.name, *command.aliases)]
    return Expected(tuple(name[len(before)] for name in names if name[:-1][: len(before)] == before))


def context_in(before: list[str]) -> str | None:
    given = None
    for word, following in zip(before, [*before[1:], None], strict=False):
        if word == "--":
            break
        if word.partition("=")[0] == "--context":
            given = word.partition("=")[2] or following
    return given and os.path.expandvars(given)


def _within(command: Command, before: list[str], current: str) -> Expected:
    parameters = _parameters(command)
    options = {flag: each for each in parameters for flag in each.flags}
    position = 0
    words = iter(before)
    for word in words:
        if word == "--" or (command.takes_command and not word.startswith("-")):
            return Expected(source=FILES)  # the rest is the task's own
        if word in options and options[word].kind is not bool and next(words, None) is None:
            return _value(command, options[word])
        position += not word.startswith("-")
    flag, equals, _ = current.partition("=")
    if equals and flag in options:
        return _value(command, options[flag])._replace(prefix=flag + equals)
    arguments = [each for each in parameters if not each.flags]
    if current.startswith("-") or not arguments:
        return Expected((*(flag for flag in options if flag.startswith("--")), "--help"))
    if get_origin(arguments[-1].kind) is list:
        position = min(position, len(arguments) - 1)
    return _value(command, arguments[position]) if position < len(arguments) else Expected()


def _value(command: Command, parameter: _Parameter) -> Expected:
    metavar, flag = parameter.metavar.strip("[]."), next(iter(parameter.flags), None)
    if flag in CHOICES:
        return Expected(CHOICES[flag])
    if get_origin(parameter.kind) is Literal:
        return Expected(get_args(parameter.kind))
    if "|" in metavar and (choices := tuple(filter(str.islower, metavar.split("|")))):
        return Expected(choices)
    if parameter.kind is Path or (metavar == "-- CMD" and command.takes_command):
        return Expected(source=FILES)
    if flag == "--machine" or command.name == "top":
        return Expected(source=SOURCES.get(metavar, "machines"))
    if metavar == "NAME" and not flag and command.name != "service create":
        return Expected(source=NAMES.get(command.name.split()[0]))
    if metavar == "JOB" and command.name in OF_LIVE_JOBS:
        return Expected(source="live jobs")
    return Expected(source=SOURCES.get(metavar))


def _parameters(command: Command) -> list[_Parameter]:
    parameters = []
    for declared in inspect.signature(command.function()).parameters.values():
        kind, info = get_args(declared.annotation)
        kind = get_args(kind)[0] if type(None) in get_args(kind) else kind
        parameters.append(_Parameter(declared.name, kind, info.metavar or "", _flags(declared.name, info)))
    return parameters


def _flags(name: str, info: "ParameterInfo") -> list[str]:
    from typer.models import ArgumentInfo  # here, because the names of commands need no typer

    if isinstance(info, ArgumentInfo):
        return []
    # Within Annotated, the first of an option's names lands in `default`.
    declared = [each for each in (info.default, *(info.param_decls or ())) if isinstance(each, str)]
    return [flag for each in declared for flag in each.split("/")] or [f"--{name.replace('_', '-')}"]
