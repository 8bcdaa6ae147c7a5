"""Downloads an object from a JetStream bucket to a file, and resumes after a lost connection."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import nats.errors
from nats.aio.client import Client
from nats.js.errors import BadRequestError

from gpufleet.bus.files import objects
from gpufleet.edge_agent.files.archive import Unusable
from gpufleet.schemas.messages.uploads import NAME_PREFIX
from gpufleet.schemas.units import format_size

T = TypeVar("T")

FIRST_TIMEOUT_S = 5.0
MAX_TIMEOUT_S = 60.0  # enough for one chunk at 50 kbit/s
RETRY_PAUSE_S = 0.25
_MISSING = "it is not in its user's bucket: it was never sent, or has been collected; send it again"


async def fetch(
    link: Callable[[], Client | None], bucket: str, name: str, path: Path, on_progress: Callable[[str], None]
) -> None:
    """Progress is given in steps of 10%, because the leader commits each change of it to etcd."""

    async def with_retries(ask: Callable[[Client, float], Awaitable[T | None]]) -> T:
        timeout_s = FIRST_TIMEOUT_S
        while True:
            try:
                if (client := link()) and client.is_connected:
                    if (found := await ask(client, timeout_s)) is None:
                        raise Unusable(_MISSING)
                    return found
            except BadRequestError:
                raise Unusable("its description in the bucket is damaged") from None
            except (nats.errors.Error, TimeoutError):
                timeout_s = min(2 * timeout_s, MAX_TIMEOUT_S)
            on_progress("waiting for JetStream")
            await asyncio.sleep(RETRY_PAUSE_S)

    info = await with_retries(lambda client, timeout_s: objects.find(client, bucket, name, timeout_s))
    digest, size, sequence = hashlib.sha256(), 0, 0

    def ask_for_next(client: Client, timeout_s: float) -> Awaitable[tuple[int, bytes] | None]:
        return objects.next_chunk(client, bucket, info.nuid, sequence, timeout_s)

    with path.open("xb") as file:
        while size < info.size:
            on_progress(f"{10 * size // info.size * 10}% of {format_size(info.size)}")
            sequence, chunk = await with_retries(ask_for_next)
            digest.update(chunk)
            size += await asyncio.to_thread(file.write, chunk)
        if NAME_PREFIX + digest.hexdigest() != name:
            raise Unusable("its content does not match its hash")
        await asyncio.to_thread(file.flush)
        await asyncio.to_thread(os.fsync, file.fileno())
