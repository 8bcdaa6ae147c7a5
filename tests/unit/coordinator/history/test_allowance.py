"""How much of a shared stream one machine may take."""

import pytest

from gpufleet.bus.streams import MINUTES_STREAM, TAILS_STREAM, streams_of
from gpufleet.coordinator.history.allowance import Allowance, Members
from gpufleet.coordinator.history.fill import DAY_S, Fill
from gpufleet.schemas.inputs.config import StreamLimits
from gpufleet.schemas.units import GIB, MIB

STREAMS = {stream.name: stream for stream in streams_of(StreamLimits())}


def allowance(name, held, limit):
    (made := Allowance(STREAMS[name])).measured(Fill(held=held, limit=limit))
    return made


def flood(counted, members, day=0):
    """The bytes that it lets one machine add."""
    stored = 0
    while counted.admit("greedy", f"{day}.{stored}", MIB, day * DAY_S, members):
        stored += MIB
    return stored


@pytest.mark.parametrize(("machines", "share"), [(2, 1 / 2), (5, 1 / 5), (10, 1 / 10), (5000, 1 / 10)])
@pytest.mark.parametrize("coordinators", [1, 3])
def test_one_machine_adds_only_its_share_to_a_full_stream(machines, share, coordinators):
    members = Members(machines, coordinators)
    counts = [allowance(MINUTES_STREAM, 9 * GIB, 10 * GIB) for _ in range(coordinators)]
    stored = sum(flood(counted, members, day) for day in range(35) for counted in counts)
    assert 0.95 * share <= stored / (10 * GIB) <= share
    assert counts[0].admit("modest", "subject", MIB, 34 * DAY_S, members)


def test_any_machine_may_use_the_first_half():
    assert flood(allowance(MINUTES_STREAM, GIB, 10 * GIB), Members(5000)) == 4 * GIB


def test_a_stream_that_is_too_small_still_takes_what_a_busy_machine_sends():
    counted, eight_gpus_a_day = allowance(MINUTES_STREAM, 16 * MIB, 16 * MIB), 3 * MIB // 2
    assert all(
        counted.admit("gpu1", "subject", eight_gpus_a_day, day * DAY_S, Members(50)) for day in range(35)
    )


def test_an_only_machine_has_the_whole_stream():
    assert allowance(MINUTES_STREAM, GIB, GIB).admit("gpu1", "subject", GIB, 0, Members(1))


def test_a_tail_that_is_sent_again_counts_once():
    counted, members = allowance(TAILS_STREAM, GIB, GIB), Members(50)
    assert counted.admit("greedy", "running", MIB, 0, members)
    assert flood(counted, members)
    assert counted.admit("greedy", "running", MIB, 0, members)
    assert not counted.admit("greedy", "running", 2 * MIB, 0, members)
