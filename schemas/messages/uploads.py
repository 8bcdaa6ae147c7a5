"""The requests and replies of the two verbs that put a directory's archive into a user's bucket."""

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
    """Starts an upload, or without `name` only checks `size`. Only an admin may name another `user`."""

    size: Annotated[int, Meta(ge=1, lt=2**62)]
    name: ObjectName | None = None
    user: Name | None = None


class EndUpload(Struct, frozen=True, kw_only=True):
    """Stores the archive if all its chunks have arrived. Otherwise, or with `abandon`, discards them."""

    size: Annotated[int, Meta(ge=1, lt=2**62)]
    name: ObjectName
    draft: Annotated[str, Meta(pattern="^[0-9a-f]{16}", max_length=16)]
    user: Name | None = None
    abandon: bool = False


class UploadView(Struct, frozen=True, kw_only=True):
    """If `stored` is false, publish the archive on `subject`, in order, in chunks of `chunk_size`."""

    stored: bool
    draft: str | None = None
    subject: str | None = None
    chunk_size: int = CHUNK_BYTES


def secret_of(fleet_key: str, purpose: str, user: str) -> str:
    return hashlib.blake2b(
        user.encode(), key=fleet_key.encode(), person=purpose.encode(), digest_size=16
    ).hexdigest()


def bucket_of(fleet_key: str, user: str) -> str:
    """The name is a secret, because any machine that knows it can read the bucket. Jobs carry it."""
    return "gpufleet-" + secret_of(fleet_key, "read", user)
