"""Reads a command line with typer's own parser, which also gives the help and names the mistakes."""

import functools
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand

from gpufleet.cli.catalog import Command


def read(command: Command, args: list[str]) -> dict[str, Any]:
    """The arguments of the command's function. Raises typer's errors, or its Exit after printing help."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    settings = {
        "help_option_names": ["-h", "--help"],
        "allow_interspersed_args": not command.takes_command,
        "ignore_unknown_options": command.takes_negative,
    }
    example = f"\b\nExample:\n  gpufleet {command.name} {command.example}".rstrip()
    keep_values = functools.wraps(command.function())(lambda **values: values)
    app.command(command.name, cls=_PlainHelp, context_settings=settings, epilog=example)(keep_values)
    parser = typer.main.get_command(app)
    with parser.make_context(f"gpufleet {command.name}", list(args)) as parsed:
        return dict(parser.invoke(parsed))


class _PlainHelp(TyperCommand):
    """Writes arguments as the manual does. Typer would add braces, and Python's types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[flags]", *map(_in_usage, self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(_name(each), each.help or "") for each in self._arguments()]
        flags = [each.get_help_record(ctx) for each in self.get_params(ctx) if each not in self._arguments()]
        for title, rows in (("Arguments", arguments), ("Flags", list(filter(None, flags)))):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[TyperArgument]:
        return [each for each in self.params if isinstance(each, TyperArgument)]


def _name(argument: TyperArgument) -> str:
    return (argument.metavar or str(argument.name).upper()).strip("[].")


def _in_usage(argument: TyperArgument) -> str:
    name = _name(argument)
    name = name if argument.required else f"[{name}]"
    return name + ("..." if argument.nargs != 1 and "CMD" not in name else "")
