"""How much of a shared stream one machine may take."""

import pytest

from gpufleet.bus.streams import MINUTES_STREAM, TAILS_STREAM, streams_of
from gpufleet.coordinator.history.allowance import Allowance, Members
from gpufleet.coordinator.history.fill import DAY_S, Fill
from gpufleet.schemas.inputs.config import StreamLimits
from gpufleet.schemas.units import GIB, MIB

STREAMS = {stream.name: stream for stream in streams_of(StreamLimits())}
NOW = 1_800_000_000


def allowance(name, held, limit, oldest_s=60):
    (made := Allowance(STREAMS[name])).measured(Fill(held=held, limit=limit, first_at=NOW - oldest_s), NOW)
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


def test_tails_that_shrank_cannot_grow_again_for_free():
    counted, members, names = allowance(TAILS_STREAM, 0, GIB), Members(50), []
    for turn in range(4):
        counted.measured(Fill(held=0, limit=GIB), NOW)  # it has replaced each with a tiny one
        names += [name for n in range(600) if counted.admit("greedy", name := f"{turn}.{n}", MIB, 0, members)]
    counted.measured(Fill(held=0, limit=GIB), NOW)
    assert len(names) > 1024
    assert sum(counted.admit("greedy", name, MIB, 0, members) for name in names) < 0.52 * 1024


def test_a_busy_machines_tails_replace_those_of_earlier_days():
    counted, members = allowance(TAILS_STREAM, GIB, GIB), Members(50, 3)
    flood(counted, members)
    for turn in range(1000):
        counted.measured(Fill(held=GIB, limit=GIB, first_at=NOW - 2 * DAY_S), NOW)
        assert counted.admit("greedy", f"new.{turn}", MIB, 0, members)
    counted.measured(Fill(held=GIB, limit=GIB, first_at=NOW - DAY_S / 2), NOW)
    assert not counted.admit("greedy", "newest", MIB, 0, members)
