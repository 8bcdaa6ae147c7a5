"""What a check finds."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    """A failure keeps work from running; a warning costs safety, speed or a feature. Both have a remedy."""

    level: Literal["ok", "warning", "failure"]
    check: str
    message: str
    remedy: str | None = None


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def warning(check: str, message: str, remedy: str) -> Finding:
    return Finding("warning", check, message, remedy)


def failure(check: str, message: str, remedy: str) -> Finding:
    return Finding("failure", check, message, remedy)
