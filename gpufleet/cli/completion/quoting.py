"""Reads a command line that is still being typed, and writes a name so that bash takes it as text."""

import re
from typing import NamedTuple


class Typed(NamedTuple):
    words: list[str]  # without their quoting; the last is the unfinished one, and may be empty
    quote: str  # that is still open


def read(line: str) -> Typed:
    """Unlike shlex, it takes an open quote. Nothing is expanded."""
    words, quote, begun = [""], "", False
    chars = iter(line)
    for char in chars:
        if char == "\\" and quote != "'":
            escaped = next(chars, "")
            words[-1] += "\\" * (quote == '"' and escaped not in '"\\$`\n') + escaped.strip("\n")
        elif char == quote or (not quote and char in "'\""):
            quote = "" if quote else char
        elif quote or char not in " \t\n":
            words[-1] += char
        else:
            words += [""] * begun
            begun = False
            continue
        begun = True
    return Typed(words, quote)


def for_bash(word: str, before: str) -> str:
    """What goes after `before` to make the word. Bash replaces only what follows a quote, `:` or `=`."""
    words, quote = read(before)
    rest = word[len(words[-1]) :]
    if not quote:
        return re.sub(r"[^\w./:=,+-]", r"\\\g<0>", rest)
    special = "'" if quote == "'" else r'["\\$`!]'
    quoted = re.sub(special, lambda found: f"{quote}\\{found[0]}{quote}", rest) + quote
    # Readline lets a quote at the start of a completion replace the one that opened it.
    return quote + quoted if quoted.startswith(quote) else quoted
