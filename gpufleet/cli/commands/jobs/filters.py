"""The filters that `gpufleet jobs` and `gpufleet stop` share."""

from typing import Annotated

from gpufleet.cli.parameters import Option
from gpufleet.client.values import Document
from gpufleet.schemas.inputs.reader import Text

MineFlag = Annotated[bool, Option("--mine", help="Only your own jobs.")]
UserFlag = Annotated[str | None, Option("--user", metavar="USER", help="Only this user's jobs.")]
NameFlag = Annotated[
    str | None, Option("--name", metavar="GLOB", help="Only names that match, such as 'train-*'.")
]
StateFlag = Annotated[
    list[str] | None,
    Option("--state", metavar="STATE", help="Only in this state, such as pending. Repeatable."),
]
SinceFlag = Annotated[
    str | None,
    Option("--since", metavar="WHEN", help="Only those submitted since: 2h for ago, or 2026-03-01T14:30."),
]
LimitFlag = Annotated[int | None, Option("--limit", metavar="N", min=1, help="Only the newest N.")]


def filters(
    mine: bool, user: str | None, name: str | None, states: list[str] | None, since: str | None
) -> Document:
    """Those that were given. States may be separated by commas, and be in any case."""
    state = states and [Text(word) for words in states for word in words.split(",")]
    keys = {"mine": mine or None, "user": user, "name": name, "state": state, "since": since}
    return {key: value for key, value in keys.items() if value is not None}
