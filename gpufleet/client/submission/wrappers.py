"""Which word of a command is its program, behind wrappers such as `nice` and launchers such as `torchrun`."""

import os
import re
from collections.abc import Sequence

# For each wrapper, its options that take a value. Numbers are always skipped, so those need no entry.
_WRAPPERS = {
    r"env": r"-[uCa]|--(unset|chdir|argv0)",
    r"timeout": r"-s|--signal",
    r"time": r"-[fo]|--(format|output)",
    r"stdbuf": r"-[ioe]",
    r"nice|ionice|nohup|setsid|taskset|numactl|exec": r"",
    r"(conda|(micro)?mamba) run": r"-[npr]|--(name|prefix|root-prefix|cwd)",
    r"(uv|poetry|pdm|pipenv|pixi) run": (
        r"-[pwefiCP]|--(python|with.*|extra|(only-|no-)?group|package|project|directory|(default-)?index"
        r"|.*-(url|file|dir|path)|environment)"
    ),
}
_CHANGES_FOLDER = r"-C|--(chdir|cwd|directory)(=.*)?"
_LAUNCHERS = {
    r"accelerate launch|accelerate-launch|accelerate\.commands\.launch": "accelerate",
    r"torchrun|torch\.distributed\.(run|launch)": "torchrun",
    **{name: name for name in ("deepspeed", "mpirun", "mpiexec", "horovodrun")},
}
MODULE_OPTION = r"-m|--module"
_LAUNCHER_SWITCH = rf"{MODULE_OPTION}|--(standalone|no.python|run.path|cpu|multi.gpu|use.\w+)|.*=.*"
PYTHON_NAMES = r"(python|pypy)[0-9.]*t?"


def _after(names: str, words: Sequence[str], at: int) -> int | None:
    """Where the arguments begin, if one of these names of one or two words stands at `at`."""
    for end in range(at + 1, min(at + 2, len(words)) + 1):
        if re.fullmatch(names, " ".join([os.path.basename(words[at]), *words[at + 1 : end]])):
            return end
    return None


def program_at(words: Sequence[str]) -> int:
    """The first word that is no wrapper, option, number or variable. Past the end if there is none."""
    at, takes_value = 0, ""
    while at < len(words):
        for names, options in _WRAPPERS.items():
            if end := _after(names, words, at):
                at, takes_value = end, options
                break
        else:
            if not re.match(r"-|\w+=|[0-9][0-9a-fx.,-]*[smhd]?$", words[at]):
                break
            at += 2 if re.fullmatch(takes_value, words[at]) else 1
    return min(at, len(words))


def changes_folder(words: Sequence[str]) -> bool:
    return any(re.fullmatch(_CHANGES_FOLDER, word) for word in words[: program_at(words)])


def launcher_at(words: Sequence[str], at: int) -> tuple[str, int, int] | None:
    """The name of the launcher that stands at `at`, and where its own options begin and end."""
    if _after(PYTHON_NAMES, words, at):
        at = next((i for i in range(at + 1, len(words)) if not words[i].startswith("-")), at)
        if words[at - 1] != "-m":
            return None
    for spellings, name in _LAUNCHERS.items():
        if start := _after(spellings, words, at):
            return name, start, next((i for i in range(start, len(words)) if _runs(words, i)), len(words))
    return None


def _runs(words: Sequence[str], at: int) -> bool:
    """Whether this word is the program that the launcher runs. A `$VARIABLE` may hold more options."""
    word, before = words[at], words[at - 1]
    is_value = before.startswith("-") and not re.fullmatch(_LAUNCHER_SWITCH, before)
    return not word.startswith("-") and (word.endswith(".py") or not (is_value or word.startswith("$")))
