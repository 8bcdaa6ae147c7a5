"""Names in a sentence, of which a large fleet has too many."""

from collections.abc import Sequence

MAX_NAMED = 8


def some(names: Sequence[str]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
