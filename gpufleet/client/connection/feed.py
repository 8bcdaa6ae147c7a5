"""A subscription to events or telemetry, read as typed documents."""

from collections.abc import Callable
from typing import Generic, Self, TypeVar

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from gpufleet.bus.connection import Unreachable

T = TypeVar("T")


class AsyncFeed(Generic[T]):
    """Gives the messages in the order of their arrival. One that cannot be decoded is skipped."""

    def __init__(
        self, subscription: Subscription, decode: Callable[[Msg], T], what: str, notify: Callable[[str], None]
    ) -> None:
        self.raw = b""  # the latest message as it was sent, with any keys that this version does not know
        self._subscription = subscription
        self._decode = decode
        self._what = what
        self._notify = notify

    async def next(self, timeout: float | None = None) -> T:
        """Raises TimeoutError if no message arrives for `timeout` seconds."""
        while True:
            try:
                message = await self._subscription.next_msg(timeout)
            except nats.errors.TimeoutError:
                raise TimeoutError(f"waited {timeout} s for {self._what}") from None
            except nats.errors.Error:
                raise Unreachable("lost the connection to NATS") from None
            try:
                self.raw = message.data
                return self._decode(message)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                self._notify(f"skipping a message on {message.subject} that is not {self._what}: {error}")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await self.next()
