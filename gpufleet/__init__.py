"""gpufleet runs tasks and services on a fleet of GPU machines. `gpufleet.connect()` talks to one.

`bus`, `schemas`, `coordinator` and `edge_agent` are links to the folders at the top of the repository.
Every gpufleet process imports this file, so the client is loaded only when one of its names is used.
"""

__all__ = ["AsyncFleet", "AsyncJob", "Error", "Fleet", "SyncJob", "connect", "connect_async"]

TYPE_CHECKING = False  # type checkers take it as true, and `typing` is slow to import
if TYPE_CHECKING:
    from gpufleet.client import AsyncFleet, AsyncJob, Error, Fleet, SyncJob, connect, connect_async
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'gpufleet' has no attribute {name!r}")
        from gpufleet import client

        return getattr(client, name)

    def __dir__():
        return [*globals(), *__all__]
