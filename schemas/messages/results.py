"""An agent's verbs for results: the files that a task made or changed in its own working directory.

A file's name may hold any bytes, so a path on the wire is percent-encoded, as in a URL.
"""

import os
import urllib.parse
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpufleet.schemas.fields import Name, Offset

MAX_READ_BYTES = 512 * 1024  # in base64, inside the 1 MiB that NATS allows a message by default
MAX_DIGEST_BYTES = 64 * 2**20
MAX_PATH_BYTES = 4096
MAX_INSTANCES_CLEANED = 1000

WirePath = Annotated[str, Meta(min_length=1, max_length=3 * MAX_PATH_BYTES)]


def to_wire(path: str) -> str:
    return urllib.parse.quote(os.fsencode(path))


def from_wire(path: str) -> str:
    return os.fsdecode(urllib.parse.unquote_to_bytes(path))


class ListResults(Struct, frozen=True, kw_only=True):
    """The attempts of a job, or of one instance, that have files on this machine."""

    job: Name  # its id
    instance: Name | None = None
    cursor: Name | None = None


class ResultsView(Struct, kw_only=True):
    """What one attempt made or changed, with what it took over from the attempt before."""

    instance: str
    attempt: int
    machine: str
    files: int
    bytes: int
    kept_until: float | None  # null while the attempt runs
    notice: str | None = None  # why it did not start with all the files of the attempt before


class _OfAttempt(Struct, frozen=True, kw_only=True):
    instance: Name
    attempt: Annotated[int, Meta(ge=1)]


class ListFiles(_OfAttempt, frozen=True, kw_only=True):
    """A page of an attempt's results. A folder comes before what is in it."""

    cursor: WirePath | None = None


class FileEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    path: str
    kind: Literal["file", "link", "folder", "unreadable"]
    size: int = 0
    mode: int = 0
    modified_ns: int = 0
    version: str = ""  # differs after any change to the file
    target: str = ""  # of a link; percent-encoded too
    problem: str = ""  # why it is unreadable
    uploaded_crc: int | None = None  # the CRC-32 of the uploaded file at this path, if there was one


class ReadFile(_OfAttempt, frozen=True, kw_only=True):
    """Part of a file."""

    path: WirePath
    offset: Offset = 0
    length: Annotated[int, Meta(ge=0, le=MAX_READ_BYTES)] = MAX_READ_BYTES


class DigestFile(_OfAttempt, frozen=True, kw_only=True):
    """The SHA-256 of part of a file."""

    path: WirePath
    offset: Offset = 0
    length: Annotated[int, Meta(ge=0, le=MAX_DIGEST_BYTES)] = MAX_DIGEST_BYTES


class FilePart(Struct, kw_only=True):
    """`data` is in base64: the bytes that were read, or their digest."""

    data: bytes = b""
    size: int = 0  # of the whole file
    version: str = ""
    gone: bool = False  # the task has removed the file since it was listed


class CleanResults(Struct, frozen=True, kw_only=True):
    """Deletes the files of these instances' attempts, except those that still run."""

    instances: Annotated[tuple[Name, ...], Meta(max_length=MAX_INSTANCES_CLEANED)]


class Cleaned(Struct, kw_only=True):
    files: int
    bytes: int
