"""The one way to talk to a fleet, for Python programs and for gpufleet's own commands. See docs/python.md.

It may import `bus` and `schemas`. Its names load on first use, as some commands need only a small part.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["AsyncFleet", "AsyncJob", "Error", "Fleet", "SyncJob", "connect", "connect_async"]

if TYPE_CHECKING:
    from gpufleet.client.blocking import Fleet, SyncJob, connect
    from gpufleet.client.fleet import AsyncFleet, AsyncJob, Error, connect_async
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'gpufleet.client' has no attribute {name!r}")
        module = "blocking" if name in ("Fleet", "SyncJob", "connect") else "fleet"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
