"""Exit statuses, and which failure gets which."""

from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage, FleetError

FAILED = 1
BAD_USAGE = 2
UNREACHABLE = 3
TIME_LIMIT = 124
OWN_FAILURE = 125
SIGNALLED = 128  # plus the signal's number
INTERRUPTED = 130
CLOSED_PIPE = 141


def raise_last(errors: list[FleetError]) -> None:
    """Prints each error but the last, which is raised and so decides the exit status."""
    for error in errors[:-1]:
        say(error.message)
    if errors:
        raise errors[-1]


def status_for(error: FleetError) -> int:
    if isinstance(error, BadUsage):
        return BAD_USAGE
    from gpufleet.bus.connection import Unreachable  # here, because nats is slow to import

    return UNREACHABLE if isinstance(error, Unreachable) else FAILED
