"""Putting a directory's archive in a user's bucket: what the two verbs take and give."""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct

from gpufleet.schemas.fields import Name
from gpufleet.schemas.inputs.request import ObjectName

FILE_KEYS = ("upload", "dataset")  # of a request
NAME_PREFIX = "sha256-"
CHUNK_BYTES = 256 * 1024  # in base64, well inside the 1 MiB that NATS allows a message by default
MAX_ENTRIES = 1_000_000  # files, folders and links in one archive
MAX_DEPTH = 100


class BeginUpload(Struct, frozen=True, kw_only=True):
    """Without `name`, it only checks `size` against the limit. Only an admin may name another `user`."""

    size: Annotated[int, Meta(ge=1, lt=2**62)]
    name: ObjectName | None = None
    user: Name | None = None


class EndUpload(Struct, frozen=True, kw_only=True):
    """Makes the chunks an object if all are there. Otherwise, and with `abandon`, it discards them."""

    size: Annotated[int, Meta(ge=1, lt=2**62)]
    name: ObjectName
    draft: Annotated[str, Meta(pattern="^[0-9a-f]{16}", max_length=16)]
    user: Name | None = None
    abandon: bool = False


class UploadView(Struct, frozen=True, kw_only=True):
    """Unless it is `stored`, publish the archive on `subject`, in order, in chunks of `chunk_size`."""

    stored: bool
    draft: str | None = None
    subject: str | None = None
    chunk_size: int = CHUNK_BYTES


def secret_of(fleet_key: str, purpose: str, user: str) -> str:
    return hashlib.blake2b(
        user.encode(), key=fleet_key.encode(), person=purpose.encode(), digest_size=16
    ).hexdigest()


def bucket_of(fleet_key: str, user: str) -> str:
    """A machine can read a bucket only by its name, which it learns from that user's jobs."""
    return "gpufleet-" + secret_of(fleet_key, "read", user)
