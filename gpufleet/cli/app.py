"""Runs one command line: finds the command, reads its flags, and turns failures into a status."""

import difflib
import gc
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Coroutine
from typing import NoReturn

from gpufleet.cli import catalog
from gpufleet.cli.catalog import COMMANDS, Command
from gpufleet.console import exits
from gpufleet.console.exits import BadUsage
from gpufleet.console.terminal import is_utf8, say
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.version import __version__

# What people type who know other schedulers.
ELSEWHERE = {
    "run": "srun salloc",
    "submit": "sbatch qsub",
    "jobs": "squeue sacct qstat queue ps ls list",
    "stop": "scancel qdel kill rm delete",
    "machines": "sinfo",
    "job": "show describe inspect info",
}


def run() -> NoReturn:
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = Invocation(sys.argv[1:]).run()
    except KeyboardInterrupt:
        status = exits.INTERRUPTED
    except BrokenPipeError:
        status = exits.CLOSED_PIPE
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # Python flushes once more as it exits, and would complain and end with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()  # or Python would search every object for garbage as it exits
    sys.exit(status)


def _open_closed_streams() -> None:
    """After `>&-` our next socket would get that number, and with it a task's output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            lowest_free = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(lowest_free, True)
            setattr(sys, name, os.fdopen(lowest_free, mode))


def split_shared_flags(args: list[str]) -> tuple[list[str], list[str]]:
    """The `--context` and `--json` that come before the command, and the rest."""
    end = 0
    while end < len(args) and (args[end] in ("--json", "--context") or args[end].startswith("--context=")):
        end += 2 if args[end] == "--context" else 1
    return args[:end], args[end:]


class Invocation:
    """One command line, and what is known so far about how to report its failure."""

    def __init__(self, args: list[str]) -> None:
        self.args = args
        self.command: Command | None = None
        # A guess, for a line that does not parse.
        self.as_json = "--json" in itertools.takewhile(lambda arg: arg != "--", args)

    def run(self) -> int:
        try:
            status = self._dispatch()
            sys.stdout.flush()
        except FleetError as error:
            return self._fail(error)
        except BrokenPipeError:
            raise
        except OSError as error:
            return self._fail(FleetError("internal", re.sub(r"^\[Errno \d+\] ", "", str(error))))
        except Exception as error:
            # A bug. Left to Python it would end with 1, which `run` keeps for the task.
            sys.excepthook(type(error), error, error.__traceback__)
            return self._fail(FleetError("internal", f"a bug in gpufleet; please report it: {error!r}"))
        return status

    def _dispatch(self) -> int:
        if self.args[:1] == ["__complete"]:
            from gpufleet.cli.completion.answering import answer

            answer(*self.args[1:])
            return 0
        shared, words = split_shared_flags(self.args)
        if words[:1] == ["help"]:
            words = [*words[1:], "--help"]
        if not (found := catalog.find(words)):
            return _without_command(words)
        self.command, args = found
        if bad := [arg for arg in self.args if not is_utf8(arg)]:
            raise BadUsage(f"the argument {os.fsencode(bad[0])!r} is not UTF-8; rename it, or use a script")
        if self.args == ["decode"]:
            # The nats CLI starts this for each message, and typer takes longer to import than it to run.
            self.command.function()()
            return 0
        return self._invoke(self.command, shared + args)

    def _invoke(self, command: Command, args: list[str]) -> int:
        import typer

        from gpufleet.cli import plain_line

        function = command.function()
        try:
            if (values := plain_line.read(function, args, command.takes_command)) is None:
                from gpufleet.cli import full_line

                values = full_line.read(command, args)
            self.as_json = values.get("as_json", self.as_json)
            if command.takes_command or command.needs_dashes:
                _check_dashes(command, args, list(values["command"] or ()))
            gc.freeze()
            gc.enable()
            if isinstance(outcome := function(**values), Coroutine):
                import asyncio

                asyncio.run(outcome)
        except typer.Exit as end:
            return end.exit_code
        except typer.TyperException as error:
            problem = error.format_message().rstrip(".")
            raise BadUsage(f"{problem}; see `gpufleet {command.name} --help`") from None
        return 0

    def _fail(self, error: FleetError) -> int:
        try:
            if self.as_json:
                print(json.dumps(error.document()), flush=True)
            else:
                say(error.message)
        except BrokenPipeError:
            raise
        except OSError:
            say(error.message)
        return exits.OWN_FAILURE if self.command and self.command.ends_as_job else exits.status_for(error)


def _check_dashes(command: Command, args: list[str], parsed: list[str]) -> None:
    """Else a program's own `--port` would be taken for ours, or a stray word for a new program."""
    end = args.index("--") if "--" in args else len(args)
    for flag, first, second in zip(args[:end], args[1:end], args[2:end], strict=False):
        is_ours = command.needs_dashes or parsed[:1] == [second]  # and not the program's own flag
        if is_ours and flag in ("--env", "--grid", "--selector", "-l") and re.match(r"\w[\w.-]*=", second):
            raise BadUsage(f"{flag} takes one value; write `{flag} {first} {flag} {second}`")
    if command.needs_dashes and parsed != args[end + 1 :]:
        whose = "JOB" if command.group == catalog.JOBS else "NAME"
        raise BadUsage(f"write it as `gpufleet {command.name} {whose} [flags] -- CMD`, with the `--`")
    if end < len(args) and parsed != args[end + 1 :]:
        raise BadUsage(
            f"{parsed[0]!r} stands before `--`, but is no flag's value. A flag takes one value, so repeat "
            f"the flag or quote the value; if {parsed[0]!r} is the program, put `--` before it"
        )
    if parsed and re.match(r"[A-Za-z_]\w*=", parsed[0]):
        raise BadUsage(
            f"{parsed[0]!r} is not a program; to set a variable, write `--env {parsed[0]}` before `--`"
        )


def _without_command(words: list[str]) -> int:
    if words == ["--version"]:
        print(f"gpufleet {__version__}")
        return 0
    # The first word may name a group of commands, as `machine` does in `machine drain`.
    group = [command for command in COMMANDS if command.name.split()[:1] == words[:1]]
    rest = words[1:] if group else words
    if rest[:1] in ([], ["--help"], ["-h"]):
        print(catalog.overview(group or COMMANDS), file=sys.stdout if rest else sys.stderr)
        return 0 if rest else exits.BAD_USAGE
    if rest[0].startswith("-"):
        raise BadUsage(f"{rest[0]} must come after a command; see `gpufleet --help`")
    typed = " ".join(words[: 2 if group else 1])
    names = [name for command in group or COMMANDS for name in (command.name, *command.aliases)]
    meant = [name for name, others in ELSEWHERE.items() if typed in others.split()]
    nearest = meant or difflib.get_close_matches(typed.lower(), names, n=1)
    remedy = f"did you mean {nearest[0]!r}?" if nearest else "see `gpufleet --help`"
    raise BadUsage(f"unknown command {typed!r}; {remedy}")
