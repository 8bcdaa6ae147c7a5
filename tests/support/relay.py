"""A coordinator's relay alone, for tests that store usage or tails as a machine does."""

import contextlib

from gpufleet.coordinator.history.relay import Relay
from gpufleet.schemas.inputs.config import StreamLimits


@contextlib.asynccontextmanager
async def relaying(coordinator):
    """`coordinator` is a client with a coordinator's login."""
    async with Relay(coordinator, StreamLimits(), tuple, lambda: 1).open():
        await coordinator.request("$JS.API.INFO", b"", 10)  # by its answer, NATS has the subscriptions
        yield
