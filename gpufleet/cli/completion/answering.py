"""`gpufleet __complete SHELL LINE [WORD]`: prints `files`, or `words` and then one on each line."""

import contextlib
import itertools
import os
import re
import signal

from gpufleet.cli.completion import quoting
from gpufleet.cli.completion.expecting import FILES, context_in, expected

PATIENCE_S = 1.5


def answer(shell: str = "", line: str = "", replaced: str = "", *_: str) -> None:
    """`line` ends at the cursor. Bash also gives the end of it that it is going to replace."""
    *words, current = quoting.read(line).words
    before = list(itertools.dropwhile(re.compile(r"\w+=").match, words))[1:]
    offered, source, prefix = expected(before, current)
    if source == FILES:
        print(FILES)
        return
    if source:
        offered = _from_fleet(source, context_in(before), current.removeprefix(prefix))
    matches = sorted({prefix + word for word in offered if (prefix + word).startswith(current)})
    if shell == "bash":
        matches = [quoting.for_bash(word, line.removesuffix(replaced)) for word in matches]
    print("words", *matches, sep="\n")


def _from_fleet(source: str, context: str | None, current: str) -> tuple[str, ...]:
    import asyncio  # here, because commands and flags need none of these

    from gpufleet.cli.completion import names
    from gpufleet.schemas.errors import FleetError

    # Not asyncio's timeout, which would still wait for a stuck name lookup, and for a polite goodbye.
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    signal.setitimer(signal.ITIMER_REAL, PATIENCE_S)
    try:
        with contextlib.suppress(FleetError, OSError):
            return tuple(filter(names.typeable, asyncio.run(names.known(source, context, current))))
        return ()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
