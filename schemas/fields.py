"""Limits and field types that several messages share. `reader.read` applies their parsers."""

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from gpufleet.schemas.units import parse_duration, parse_size

MAX_REQUEST_BYTES = 256 * 1024
MAX_NAME_CHARS = 128
MAX_DURATION_S = 100 * 365 * 86400


def parsed(parse: Callable[[Any], Any], **json_schema: Any) -> Meta:
    """Marks a field whose input is first given to `parse`, which raises ValueError to refuse it."""
    return Meta(extra={"parse": parse}, extra_json_schema=json_schema or None)


def from_text(parse: Callable[[str], Any]) -> Callable[[Any], Any]:
    """Applies `parse` to text, and leaves any other value for msgspec to check."""
    return lambda value: parse(value) if isinstance(value, str) else value


def _name(value: Any) -> Any:
    if isinstance(value, str) and not (value.isprintable() and value.strip()):
        raise ValueError(f"{value!r} is not a name: it must be printable and not blank")
    return value


def _reference(value: Any) -> Any:
    return str(value) if type(value) is int else _name(value)


Size = Annotated[int, Meta(gt=0, lt=2**62), parsed(from_text(parse_size), type=["integer", "string"])]
Duration = Annotated[
    float, Meta(ge=0, le=MAX_DURATION_S), parsed(from_text(parse_duration), type=["number", "string"])
]
Period = Annotated[
    float, Meta(gt=0, le=MAX_DURATION_S), parsed(from_text(parse_duration), type=["number", "string"])
]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS), parsed(_name)]
Offset = Annotated[int, Meta(ge=0, lt=2**62)]  # in bytes
JobRef = Annotated[str, Meta(max_length=MAX_NAME_CHARS), parsed(_reference, type=["string", "integer"])]
