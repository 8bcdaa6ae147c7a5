"""The end of an attempt's output. JetStream keeps it, so it can be read when the machine is gone."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpufleet.schemas.fields import Name

TAIL_BYTES = 16 * 1024


class AskTail(Struct, frozen=True, kw_only=True):
    """The stored end of an attempt's output, for its owner or an admin."""

    instance: Name
    attempt: Annotated[int, Meta(ge=1, lt=2**62)]
    stream: Literal["stdout", "stderr"] = "stdout"


class LogTail(Struct, kw_only=True):
    """The last bytes that the machine sent, in base64."""

    data: bytes
    offset: int  # where `data` starts in the whole stream
    ended: bool  # sent after the attempt's end, so nothing followed


class StoredTail(Struct, frozen=True, kw_only=True):
    """A tail as stored, in msgpack."""

    v: Literal[1] = 1
    subject: str
    data: Annotated[bytes, Meta(max_length=TAIL_BYTES)]
    offset: Annotated[int, Meta(ge=0)]
    ended: bool
