"""Answers click's completion script for bash, zsh or fish.

Click's own answer would put a job's name on a bash line unquoted, and another user chooses that name.
It would also drop the `--flag=` of `--flag=value` in zsh and fish. This module corrects both.
"""

import glob
import os
import re

import click
from click.shell_completion import CompletionItem, ShellComplete, get_completion_class, split_arg_string

from gpufleet.cli.catalog import COMPLETE_VARIABLE
from gpufleet.cli.completion.candidates import candidates
from gpufleet.schemas.errors import BadUsage

SHELLS = ("bash", "zsh", "fish")


def shell_named(name: str) -> ShellComplete:
    if name not in SHELLS or not (kind := get_completion_class(name)):
        raise BadUsage(f"there is no completion for {name!r}; choose one of {', '.join(SHELLS)}")
    return kind(click.Command("gpufleet"), {}, "gpufleet", COMPLETE_VARIABLE)


def answer(instruction: str) -> str:
    """`instruction` is `<shell>_complete`. The script passes the line in COMP_WORDS and COMP_CWORD."""
    shell = shell_named(instruction.removesuffix("_complete"))
    items = _for_bash() if shell.name == "bash" else _for_zsh_or_fish(*shell.get_completion_args())
    return "\n".join(map(shell.format_completion, items))


def _flag_in(word: str) -> str:
    """The `--flag=` that the word starts with, if any."""
    return found[0] if (found := re.match(r"--[\w-]+=", word)) else ""


def _for_zsh_or_fish(args: list[str], incomplete: str) -> list[CompletionItem]:
    """These shells replace the whole word, and do their own quoting."""
    flag, words = _flag_in(incomplete), candidates(args, incomplete)
    if words is None and not flag:
        return [CompletionItem(incomplete, type="file")]
    if words is None:
        paths = glob.glob(glob.escape(incomplete.removeprefix(flag)) + "*")
        words = [path + "/" * os.path.isdir(path) for path in sorted(paths)]
    return [CompletionItem(flag + word) for word in words]


def _for_bash() -> list[CompletionItem]:
    """Bash replaces only the part of the word after an open quote, or else after the last `:` or `=`."""
    pieces = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    # Bash splits `a:b` and `a=b` into three words, so they are joined again.
    *before, typed = re.sub(r"\n([:=]+)\n?", r"\1", "\n".join(pieces)).split("\n")
    incomplete = "".join(split_arg_string(typed))
    if (words := candidates(split_arg_string(" ".join(before))[1:], incomplete)) is None:
        return [CompletionItem(incomplete, type="file")]
    kept, quote = _kept_by_bash(typed)
    rests = [(_flag_in(incomplete) + word)[len("".join(split_arg_string(kept))) :] for word in words]
    # The script reads each line with `read`, which removes one level of backslashes.
    return [CompletionItem(_quoted(rest, quote).replace("\\", "\\\\")) for rest in rests]


def _kept_by_bash(typed: str) -> tuple[str, str]:
    """The start of the word that bash leaves on the line, and the quote that is still open, if any."""
    kept = ""
    for token in re.finditer(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|['":=]""", typed):
        if token[0] in ("'", '"'):
            return typed[: token.start()], token[0]
        if token[0] in (":", "="):
            kept = typed[: token.end()]
    return kept, ""


def _quoted(text: str, quote: str) -> str:
    """Makes bash read `text` literally, and closes the open quote."""
    if not quote:
        return re.sub(r"[^\w./:=,+-]", r"\\\g<0>", text)
    # The script expands *, ? and [ against the files here, unless a backslash stands before them.
    special = r"['*?[]" if quote == "'" else r'["\\$`!*?[]'
    quoted = re.sub(special, lambda found: f"{quote}\\{found[0]}{quote}", text) + quote
    # Readline lets a quote at the start of a completion replace the one that opened it.
    return quote + quoted if quoted.startswith(quote) else quoted
