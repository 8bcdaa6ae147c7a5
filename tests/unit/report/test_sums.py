"""The arithmetic of `gpufleet report`, on entries that are made up."""

import csv
import sys

import pytest
from msgspec.structs import astuple, replace

from gpufleet.cli.commands.fleet.report import print_csv, print_tables
from gpufleet.report.reading import sum_up
from gpufleet.report.sums import Sums, TimeSpan
from gpufleet.schemas.messages.ledger import Entry, LedgerPage, charges_of

H = 3600.0
DAY = TimeSpan(0, 24 * H)


def entry(start_h, end_h, **fields):
    times = {"started_at": start_h and start_h * H, "ended_at": end_h and end_h * H}
    usual = {"job": 1, "index": 0, "attempt": 1, "name": "train", "user": "ana", "machine": "gpu1"}
    return Entry(**usual | {"gpu_models": ("A100",)} | times | fields)


def summed(*entries, by="job", user=None):
    sums = Sums(DAY, by, user)
    sums.add(table := charges_of(entries, final=True), table.packed())
    return sums


def booked(entries, by, user=None):
    rows = summed(*entries, by=by, user=user).rows()
    return {next(iter(row.key.values())): row.figures.booked_gpu_hours for row in rows}


def test_two_gpus_for_two_and_a_half_hours():
    use = {"gpu_mean": 40, "measured_s": 2.5 * H, "joules": 2 * 300 * 2.5 * H, "metered_s": 2.5 * H}
    total = summed(entry(1, 3.5, gpu_models=("A100",) * 2, **use)).total()
    assert astuple(total) == (5, 2, 3, 0, 40, 1.5, 0, False)


def test_a_job_that_was_renamed_has_one_row():
    sums = summed(entry(1, 2, name="new"))
    sums.add(table := charges_of([entry(0, 1, name="old")], final=True), table.packed())
    assert [(row.key["name"], row.figures.booked_gpu_hours) for row in sums.rows()] == [("new", 2)]


def test_time_without_a_reading_is_neither_used_nor_idle():
    assert astuple(summed(entry(0, 4, gpu_mean=50, measured_s=H)).total()) == (
        4,
        0.5,
        0.5,
        3,
        50,
        None,
        4,
        False,
    )


def test_a_job_with_no_reading_is_no_idle_holder():
    sums = summed(entry(0, 4))
    assert (astuple(sums.total()), sums.idle_holders(5)) == ((4, None, None, 4, None, None, 4, False), [])


@pytest.mark.parametrize(
    ("start", "end", "hours"),
    [(-5, 2, 2), (23, 30, 1), (-5, -1, 0), (25, 26, 0), (None, 3, 0)],
)
def test_only_the_part_within_the_range_counts(start, end, hours):
    assert booked([entry(start, end)], "user") == ({"ana": hours} if hours else {})


def test_an_attempt_that_the_range_cuts_has_that_part_of_its_use_and_energy():
    use = {"gpu_mean": 25, "measured_s": 8 * H, "joules": 8 * 3.6e6, "metered_s": 8 * H}
    assert astuple(summed(entry(-6, 2, **use)).total()) == (2, 0.5, 1.5, 0, 25, 2, 0, False)


@pytest.mark.parametrize(("mean", "expected"), [(10, (1, 0.4, 0.6)), (50, (1, 2, 0))])
def test_a_quarter_of_a_card_for_four_hours(mean, expected):
    assert astuple(summed(entry(0, 4, share=0.25, gpu_mean=mean, measured_s=4 * H)).total())[:3] == expected


def test_each_card_goes_to_its_model_and_each_attempt_to_the_pool_that_it_had():
    entries = [
        entry(0, 1, gpu_models=("A100", "T4", "T4"), pool="old"),
        entry(2, 6, gpu_models=(None,), pool="new", attempt=2),
        entry(0, 9, gpu_models=(), job=2),
    ]
    assert booked(entries, "model") == {None: 4, "T4": 2, "A100": 1}
    assert (booked(entries, "pool"), booked(entries, "job")) == ({"new": 4, "old": 3}, {"1": 7})


def test_a_report_for_one_user_leaves_the_others_out():
    entries = [entry(0, 1), entry(0, 2, job=2, user="bo", simulated=True)]
    assert (booked(entries, "user", "ana"), booked(entries, "job", "ana")) == ({"ana": 1}, {"1": 1})
    assert not summed(*entries, by="pool", user="ana").total().simulated


def test_the_worst_idle_holders_are_those_that_wasted_most():
    uses = [(1, 1, 0), (2, 4, 50), (3, 9, 100)]
    sums = summed(
        *(entry(0, hours, job=job, gpu_mean=mean, measured_s=hours * H) for job, hours, mean in uses)
    )
    assert [(r.key["job"], r.figures.idle_gpu_hours) for r in sums.idle_holders(5)] == [("2", 2), ("1", 1)]
    assert [row.key["job"] for row in sums.idle_holders(1)] == ["2"]


async def test_an_attempt_that_ends_or_is_filed_during_a_report_counts_once():
    first, second, third = (entry(1, 24, index=index) for index in range(3))
    tables = [
        charges_of([first, second, third], final=False),
        charges_of([replace(first, ended_at=2 * H), replace(second, ended_at=9 * H)], final=False),
        charges_of([replace(second, ended_at=3 * H)], final=True),
    ]

    async def pages():
        for table in tables:
            yield LedgerPage(since=0, until=24 * H, tables=[table.packed()], next=None, incomplete=False)

    sums, _ = await sum_up(pages(), "job", None)
    assert sums.total().booked_gpu_hours == 1 + 2 + 23


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", ' =a,"b"'])
def test_a_cell_that_starts_like_a_formula_stays_text(name, capsys):
    print_csv("job", summed(entry(0, 0.00001, name=name, user=name, gpu_mean=50, measured_s=0.036)).rows())
    [row] = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (row["name"], row["user"]) == (f"'{name}", f"'{name}")
    assert (row["booked_gpu_hours"], row["utilization"], row["energy_kwh"]) == ("0.00001", "50", "")


def test_a_large_fleets_table_fits_80_columns_with_its_figures_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    use = {"gpu_mean": 50, "measured_s": 20 * H, "joules": 700 * 20 * H, "metered_s": 20 * H}
    sums = summed(*[entry(0, 24, job=123456, name="n" * 64, user="u" * 30, **use)] * 20_000)
    print_tables(DAY, "job", sums.rows(), sums.total(), sums.idle_holders(5))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[4].split() == ["total", "480000", "200000", "200000", "80000", "50%", "280000"]


def test_rows_come_largest_first_and_equal_ones_by_name():
    entries = [entry(0, hours, job=job) for job, hours in [(3, 1), (2, 5), (1, 1)]]
    assert list(booked(entries, "job")) == ["2", "1", "3"]
