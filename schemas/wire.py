"""Constants that every client needs. They are kept apart because the other schemas are slow to import."""

MAX_REQUEST_BYTES = 256 * 1024
ENDED = frozenset({"succeeded", "failed", "stopped", "skipped"})  # the final states of a job


def is_utf8(text: str) -> bool:
    """Python holds the other bytes of an argument or variable as lone surrogates, which JSON cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
