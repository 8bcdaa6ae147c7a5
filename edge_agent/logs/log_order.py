"""The order in which an attempt wrote to stdout and stderr. `keeper/parent/capture.py` records it.

ATTEMPT.order has one record for each switch between the streams: the bytes written to each so far. The record
is written before the new stream grows. The file is trimmed like a log, and may be missing. Where no record
gives the order, stdout comes first.
"""

import bisect
import contextlib
import struct
from collections.abc import Callable, Iterable
from pathlib import Path

from gpufleet.edge_agent.logs.stream_file import opened

ORDER = "order"
MAX_TURNS = 16384  # the most switches in one answer
_RECORD = struct.Struct("<QQ")

Counts = tuple[int, int]  # of bytes, in stdout and in stderr


def switches_after(path: Path, position: Counts, measure: Callable[[], Counts]) -> list[Counts]:
    """The switches after `position`, followed by the streams' end. `measure` returns the streams' sizes."""
    end = measure()  # measure first, so that every switch before `end` is already in the file
    found: list[Counts] = []
    with contextlib.suppress(FileNotFoundError), opened(path) as order:
        sizes = measure()  # a record can exceed these only if a power cut damaged it

        def is_ahead(point: Counts) -> bool:
            return any(min(point[at], sizes[at]) > position[at] for at in (0, 1))

        def records(first: int, count: int) -> list[Counts]:
            data = order.read(first * _RECORD.size, (first + count) * _RECORD.size)
            return list(_RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]))

        kept = range(-(-order.start // _RECORD.size), order.size // _RECORD.size)
        first = kept.start + bisect.bisect_left(kept, True, key=lambda at: is_ahead(records(at, 1)[0]))
        found = records(first, MAX_TURNS)
    return found if len(found) == MAX_TURNS else [*found, end]


def turns(position: Counts, switches: Iterable[Counts], sizes: Counts, most_bytes: int) -> list[int]:
    """The lengths of the pieces after `position`, alternating between stdout (first) and stderr."""
    reached, lengths = list(position), [0]
    for point in switches:
        for stream in (0, 1):
            if (length := min(min(point[stream], sizes[stream]) - reached[stream], most_bytes)) > 0:
                if (len(lengths) - 1) % 2 != stream:
                    lengths.append(0)
                lengths[-1] += length
                reached[stream] += length
                most_bytes -= length
    return lengths
