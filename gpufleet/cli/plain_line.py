"""Reads a plainly right command line by the command's own typer annotations.

Typer's parser loads pydantic, which takes as long as the rest of a command, and which a daemon would hold
for good. So it gets only the lines that this declines: help, mistakes and anything unusual.
"""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import typer
from typer.models import ArgumentInfo, ParameterInfo

_UNDERSTOOD = {"default", "param_decls", "help", "metavar", "show_default", "hidden", "min", "max"}


class _Declined(Exception):
    pass


class _Parameter(NamedTuple):
    name: str
    kind: Any
    default: Any
    info: ParameterInfo

    def flags(self) -> list[str]:
        # Within Annotated, the first of an option's names lands in `default`.
        names = [
            name for name in (self.info.default, *(self.info.param_decls or ())) if isinstance(name, str)
        ]
        return [name for name in names or [f"--{self.name.replace('_', '-')}"] if "/" not in name]


def read(function: Callable[..., Any], args: list[str], takes_command: bool) -> dict[str, Any] | None:
    """The arguments with which typer would call the function, or None to leave the line to typer."""
    try:
        parameters = [_parameter(each) for each in inspect.signature(function).parameters.values()]
        options = [each for each in parameters if not isinstance(each.info, ArgumentInfo)]
        given, words = _split({flag: each for each in options for flag in each.flags()}, args, takes_command)
        for each in parameters:
            if isinstance(each.info, ArgumentInfo) and words:
                count = len(words) if each.kind == list[str] else 1
                given[each.name], words = words[:count], words[count:]
        return None if words else {each.name: _value(each, given.get(each.name)) for each in parameters}
    except _Declined:
        return None


def _parameter(declared: inspect.Parameter) -> _Parameter:
    if len(parts := get_args(declared.annotation)) != 2 or not isinstance(info := parts[1], ParameterInfo):
        raise _Declined
    usual = vars(typer.Argument() if isinstance(info, ArgumentInfo) else typer.Option())
    if any(value != usual[key] for key, value in vars(info).items() if key not in _UNDERSTOOD):
        raise _Declined
    kind = get_args(parts[0])[0] if get_args(parts[0])[1:] == (type(None),) else parts[0]
    return _Parameter(declared.name, kind, declared.default, info)


def _split(
    options: dict[str, _Parameter], args: list[str], takes_command: bool
) -> tuple[dict[str, list[str]], list[str]]:
    """Each option's values, and the other words."""
    given: dict[str, list[str]] = {}
    words: list[str] = []
    rest = iter(args)
    for word in rest:
        flag, equals, value = word.partition("=")
        if word == "--":
            words += rest
        elif not word.startswith("-"):
            words += [word, *rest] if takes_command else [word]
        elif (option := options.get(flag)) is None or (equals and (option.kind is bool or flag[1] != "-")):
            raise _Declined
        elif option.kind is bool or equals or not (value := next(rest, "-")).startswith("-"):
            given.setdefault(option.name, []).append(value)
        else:
            raise _Declined
    return given, words


def _value(parameter: _Parameter, words: list[str] | None) -> Any:
    kind, info = parameter.kind, parameter.info
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    if not words:
        if parameter.default in (None, *choices) or type(parameter.default) is kind:
            return parameter.default
        raise _Declined
    word = words[-1]
    if word in choices:
        return word
    if kind is bool:
        return True
    if kind in (str, list[str]):
        return word if kind is str else words
    if kind is Path and (os.access(word, os.R_OK) or not os.path.exists(word)):
        return Path(word)
    if kind is int and word.isascii() and word.isdigit() and len(word) < 10:
        number = int(word)
        if (info.min is None or number >= info.min) and (info.max is None or number <= info.max):
            return number
    raise _Declined
