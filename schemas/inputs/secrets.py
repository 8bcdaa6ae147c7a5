"""A secret's name and value, and how a request names one. No error here quotes what may be a value."""

import re
from typing import Annotated, Any

from msgspec import Meta

from gpufleet.schemas.errors import is_utf8
from gpufleet.schemas.fields import from_text, parsed

MAX_SECRET_BYTES = 32 * 1024
_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w{0,127}", re.ASCII)


def _parse_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("a secret's name has up to 128 letters, digits, _, . and -, such as HF_TOKEN")
    return name


def _parse_value(value: str) -> str:
    if not value or "\0" in value or not is_utf8(value):
        raise ValueError("a secret is UTF-8 text that is not empty and has no NUL character")
    if len(value.encode()) > MAX_SECRET_BYTES:
        raise ValueError(f"a secret may have {MAX_SECRET_BYTES} bytes")
    return value


def split_use(use: str) -> tuple[str, str]:
    """The variable and the secret's name, from `NAME` or `VARIABLE=NAME`."""
    variable, equals, name = use.partition("=")
    return variable, name if equals else variable


def _parse_use(use: str) -> str:
    variable, name = split_use(use)
    _parse_name(name)
    if not _VARIABLE.fullmatch(variable):
        raise ValueError(f"{variable!r} cannot be the name of a variable; write VARIABLE=NAME")
    return use


def _from_map(uses: Any) -> Any:
    return [f"{variable}={name}" for variable, name in uses.items()] if isinstance(uses, dict) else uses


SecretName = Annotated[str, parsed(from_text(_parse_name))]
SecretValue = Annotated[str, parsed(from_text(_parse_value))]
SecretUses = Annotated[
    tuple[Annotated[str, parsed(from_text(_parse_use))], ...],
    Meta(max_length=100),
    parsed(_from_map, type=["array", "string", "object"]),
]
