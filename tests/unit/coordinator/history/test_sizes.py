"""Choosing the streams' sizes, and the warnings where they fall short."""

import pytest

from gpufleet.bus.streams import (
    ARCHIVE_STREAM,
    LEDGER_STREAM,
    MINUTES_STREAM,
    SAMPLES_STREAM,
    TELEMETRY_STREAM,
    streams_of,
)
from gpufleet.coordinator.history import needs, sizes
from gpufleet.coordinator.history.fill import DAY_S, Fill, Mark, Notes
from gpufleet.coordinator.history.needs import THOUSAND_GPUS, Census
from gpufleet.coordinator.history.warnings import warning_of
from gpufleet.schemas.inputs.config import StreamLimits
from gpufleet.schemas.units import GIB, MIB

NOW = 1_800_000_000.0
LAPTOP = Census(1, 1, 1)


class Plan:
    def __init__(self, census=LAPTOP, free=None, fills=None, **settings):
        limits = StreamLimits(**settings)
        claims = [
            sizes.claim_of(each, limits, census, (fills or {}).get(each.name, Fill()), NOW)
            for each in streams_of(limits)
        ]
        self.sizes = sizes.choose(claims, None if free is None else sizes.room_on_disk(claims, free))
        self.total = sum(self.sizes.values()) + self.sizes[TELEMETRY_STREAM]
        found = (warning_of(each, *[self.sizes[each.stream.name]] * 2, NOW) for each in claims)
        self.warnings = {each.stream: f"{each.message}; {each.remedy}" for each in found if each}


def filled(held, limit, days, dropped=0):
    messages = held // 1000
    return Fill(held, limit, messages, dropped + 1, dropped + messages, NOW - days * DAY_S)


def marked(fill, seq_a_day_ago):
    return fill._replace(notes=Notes(marks=(Mark(NOW - DAY_S, seq_a_day_ago),)))


def test_growth_is_measured_from_a_mark_that_is_one_to_two_days_old():
    fill = Fill()
    for hour in range(1, 100):
        fill = fill._replace(last_seq=hour)
        fill = fill._replace(notes=fill.next_notes(NOW + hour * 3600))
        assert hour < 26 or 24 <= hour - fill.notes.marks[0].seq < 48


def test_a_busy_machine_has_an_instance_for_each_gpu_or_more():
    assert needs.census_of([(8, 0), (1, 4), (0, 0)]) == Census(machines=3, gpus=9, instances=13)


@pytest.mark.parametrize("free", [None, GIB, 500 * GIB])
def test_a_laptop_has_no_warning_and_reserves_little(free):
    plan = Plan(free=free)
    assert plan.warnings == {}
    assert plan.total <= min(
        sum(each.first_size for each in streams_of(StreamLimits())) + GIB, (free or 2**60) / 2
    )


def test_sizes_hold_a_thousand_gpus_and_grow_in_proportion():
    thousand, more = Plan(THOUSAND_GPUS, free=100 * GIB), Plan(Census(5000, 5000, 5000))
    assert thousand.warnings == more.warnings == {}
    assert thousand.sizes[MINUTES_STREAM] > 7 * GIB and thousand.sizes[ARCHIVE_STREAM] > 10**6 * 3900
    assert more.sizes[MINUTES_STREAM] == pytest.approx(5 * thousand.sizes[MINUTES_STREAM])


def test_a_small_disk_is_shared_in_proportion_and_warned_of_before_anything_is_stored():
    plan, roomy = Plan(THOUSAND_GPUS, free=10 * GIB), Plan(THOUSAND_GPUS)
    assert 4.99 * GIB < plan.total <= 5 * GIB
    parts = [plan.sizes[name] / roomy.sizes[name] for name in plan.warnings]
    assert len(parts) >= 4 and max(parts) < min(parts) * 1.1
    assert "will keep only" in plan.warnings[MINUTES_STREAM] and "disk" in plan.warnings[MINUTES_STREAM]


def test_needs_are_met_before_any_stream_gets_room_to_spare():
    assert Plan(Census(20, 160, 160), free=7 * GIB).warnings == {}


def test_a_size_that_is_set_wins_and_is_named_if_it_is_too_small():
    plan = Plan(THOUSAND_GPUS, free=200 * GIB, minutes_size=GIB, samples_size=50 * GIB)
    assert (plan.sizes[MINUTES_STREAM], plan.sizes[SAMPLES_STREAM]) == (GIB, 50 * GIB)
    assert list(plan.warnings) == [MINUTES_STREAM]
    assert "remove `streams.minutes_size`" in plan.warnings[MINUTES_STREAM]


def test_neither_a_full_disk_nor_fewer_machines_make_a_stream_drop_what_it_holds():
    for free in (0, None):
        assert (
            Plan(free=free, fills={MINUTES_STREAM: filled(20 * GIB, 30 * GIB, 35)}).sizes[MINUTES_STREAM]
            > 20 * GIB
        )
    at_limit = filled(GIB - 500, GIB, 10, dropped=5)
    assert Plan(free=0, fills={MINUTES_STREAM: at_limit}).sizes[MINUTES_STREAM] == GIB


def test_a_small_fleet_with_many_jobs_grows_its_archive_unasked():
    plan = Plan(fills={ARCHIVE_STREAM: filled(600 * MIB, GIB, days=10)})
    assert plan.sizes[ARCHIVE_STREAM] == pytest.approx(2100 * MIB, rel=0.01) and plan.warnings == {}


def test_growth_beyond_that_of_a_thousand_gpus_is_warned_of_before_the_stream_is_full():
    plan = Plan(fills={ARCHIVE_STREAM: filled(400 * MIB, GIB, days=1)})
    assert plan.sizes[ARCHIVE_STREAM] == Plan(THOUSAND_GPUS).sizes[ARCHIVE_STREAM]
    assert "at its present growth" in plan.warnings[ARCHIVE_STREAM]
    assert "set `streams.archive_size` to 14G" in plan.warnings[ARCHIVE_STREAM]


def test_the_last_day_counts_and_not_a_quiet_year_or_one_burst():
    year = filled(400 * MIB, GIB, days=365)
    assert not Plan(fills={ARCHIVE_STREAM: year}).warnings
    assert Plan(fills={ARCHIVE_STREAM: marked(year, year.last_seq // 2)}).warnings
    assert not Plan(fills={ARCHIVE_STREAM: filled(50 * MIB, GIB, days=0.01)}).warnings


def test_a_full_archive_is_warned_of_only_if_it_has_dropped_early():
    def warnings(days, size):
        fill = filled(GIB, GIB, days, dropped=5)
        return Plan(fills={ARCHIVE_STREAM: marked(fill, fill.last_seq)}, archive_size=size).warnings

    assert "dropped history early, and keeps 7d of the promised 35d" in warnings(7, GIB)[ARCHIVE_STREAM]
    assert warnings(400, GIB) == warnings(7, 5 * GIB) == {}


def test_the_ledger_gets_its_room_first_and_grows_without_a_ceiling():
    assert LEDGER_STREAM not in Plan(THOUSAND_GPUS, free=4 * GIB).warnings
    years = filled(40 * GIB, 41 * GIB, days=3000)
    assert Plan(fills={LEDGER_STREAM: years}).sizes[LEDGER_STREAM] == 80 * GIB
    warnings = Plan(fills={LEDGER_STREAM: years}, ledger_size=41 * GIB).warnings
    assert "will be full in 75d at its present growth" in warnings[LEDGER_STREAM]


def test_the_ledgers_busy_day_makes_no_other_stream_drop_history():
    fills = {LEDGER_STREAM: filled(100 * MIB, 2 * GIB, days=1), ARCHIVE_STREAM: filled(600 * MIB, GIB, 10)}
    plan = Plan(free=10 * GIB, fills=fills)
    assert plan.sizes[ARCHIVE_STREAM] > 2000 * MIB and list(plan.warnings) == [LEDGER_STREAM]


def test_a_job_that_was_archived_twice_is_no_cut():
    assert filled(MIB, GIB, days=1, dropped=1).cut_at is None


def test_history_is_whole_from_its_cut_or_from_its_age():
    fill = filled(MIB, GIB, days=1)._replace(age_s=35 * DAY_S)
    assert fill.whole_from(NOW) is None
    assert fill._replace(first_seq=9).whole_from(NOW) == NOW - 35 * DAY_S
    assert fill._replace(first_seq=9, limit=MIB).whole_from(NOW) == NOW - DAY_S
