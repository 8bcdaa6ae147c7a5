"""The report's arithmetic and its layout, against values worked out by hand."""

import csv
import sys

import pytest
from msgspec.structs import asdict

from gpufleet.cli.commands.fleet.report import print_csv, print_tables
from gpufleet.coordinator.usage.series import SeriesPlan, shape
from gpufleet.report.sums import (
    TimeSpan,
    earlier_spans,
    figures_of,
    holdings_of,
    idle_holders,
    integrate,
    meter,
    rows_of,
    steps_of,
)
from gpufleet.schemas.messages.history import Table
from gpufleet.schemas.messages.views import EarlierAttempt, InstanceUsage
from tests.support.made_up_documents import GIB, gpu, instance, job, machine

H = 3600
DAY = TimeSpan(0, 24 * H)
MACHINES = {
    "gpu1": machine(),
    "gpu2": machine("gpu2", pool="edge", gpus=[gpu(0, "T4"), gpu(1, "L4")], simulated=True),
}


def hourly(readings):
    return [(hour * H, value) for hour, value in readings.items()]


def held(job, instance, readings, period=DAY, device_wide=False):
    """`readings` are percent, by the hour."""
    usage = InstanceUsage(
        id=instance.id,
        job=job.id,
        machine=instance.machine,
        address=None,
        simulated=False,
        step=H,
        gpu_device_wide=device_wide,
        cpu_utilization=[],
        memory_utilization=[],
        gpu_utilization=hourly(readings),
        gpu_memory_used=[],
    )
    return holdings_of(job, instance, usage, MACHINES, period)


def hours(holdings):
    of = figures_of(holdings)
    return of.booked_gpu_hours, of.used_gpu_hours, of.idle_gpu_hours, of.unmeasured_gpu_hours


def failed_on(*machines):
    return tuple(EarlierAttempt(attempt=1, machine=name, exit_code=1, reason=None) for name in machines)


def test_two_gpus_for_two_and_a_half_hours():
    first, second = held(job(gpus=2), instance(0.5 * H, 3 * H, gpus=[0, 1]), {0: 100, 1: 50, 2: 0})
    meter(first, steps_of(hourly({0: 400, 1: 200, 2: 100, 3: 999}), H))  # 200 + 200 + 100 Wh
    meter(second, steps_of(hourly({0: None, 1: 300}), H))
    assert asdict(figures_of([first, second])) == {
        "booked_gpu_hours": 5,
        "used_gpu_hours": 2,
        "idle_gpu_hours": 3,
        "unmeasured_gpu_hours": 0,
        "utilization": 40,
        "energy_kwh": 0.8,
        "unmetered_gpu_hours": 1.5,
        "simulated": False,
    }


def test_a_null_and_a_gap_are_neither_used_nor_idle():
    holdings = held(job(), instance(0, 4 * H), {0: 80, 1: None, 3: 20})
    assert hours(holdings) == (4, 1, 1, 2)
    assert figures_of(holdings).utilization == 50


def test_a_job_with_no_reading_is_no_idle_holder():
    holdings = holdings_of(job(), instance(0, 4 * H), None, MACHINES, DAY)
    assert hours(holdings) == (4, None, None, 4)
    assert (figures_of(holdings).energy_kwh, idle_holders(holdings, 5)) == (None, [])


@pytest.mark.parametrize(
    ("start", "end", "booked"),
    [(0, 3, 1), (3, 9, 2), (0, 9, 3), (3, None, 2), (0, 2, 0), (5, 9, 0), (None, None, 0)],
)
def test_only_the_part_within_the_range_counts(start, end, booked):
    ran = instance(start and start * H, end and end * H)
    holdings = held(job(), ran, dict.fromkeys(range(9), 100), TimeSpan(2 * H, 5 * H))
    assert hours(holdings)[:2] == (booked, booked or None)


def test_a_first_step_shown_at_the_ranges_start_ends_on_the_hour():
    holdings = held(job(), instance(0, None), {0.75: 100, 1: 0}, TimeSpan(0.75 * H, 2 * H))
    assert hours(holdings) == (1.25, 0.25, 1, 0)


def test_minutes_that_stand_in_for_dropped_samples_count_whole():
    """Three minutes at 100 W, and then half a minute of samples at 200 W, as the leader shapes them."""
    plan = SeriesPlan(("gpu", "GPU-0"), ("gpu1",), ("power",), 0, 210_000, 10_000, False, 1000)
    minutes = Table([0, 60_000, 120_000], {"power": [100] * 3})
    samples = Table(list(range(180_000, 210_000, 2000)), {"power": [200] * 15})
    table, step_ms, _ = shape(plan, minutes, samples)
    series = [(at / 1000, watts) for at, watts in zip(table.times_ms, table.columns["power"], strict=True)]
    assert integrate(steps_of(series, step_ms / 1000), [TimeSpan(0, 210)]) == (210, 180 * 100 + 30 * 200)


@pytest.mark.parametrize(
    ("reading", "device_wide", "expected"),
    [(10, False, (1, 0.4, 0.6, 0)), (50, False, (1, 2, 0, 0)), (50, True, (1, 0.5, 0.5, 0))],
)
def test_a_quarter_of_a_card_for_four_hours(reading, device_wide, expected):
    readings = dict.fromkeys(range(4), reading)
    [holding] = held(job(vram=20 * GIB), instance(0, 4 * H), readings, device_wide=device_wide)
    meter(holding, steps_of(hourly(dict.fromkeys(range(4), 300)), H))
    assert hours([holding]) == expected
    assert figures_of([holding]).energy_kwh == 0.3


def test_a_retry_counts_both_attempts_and_not_the_wait_between():
    again = instance(5.5 * H, 7 * H, machine="gpu2", earlier=failed_on("gpu1"))
    holdings = held(job(), again, {0: 50, 1: 50, 5: 100, 6: 100})
    assert [
        (row.key, row.figures.booked_gpu_hours, row.figures.used_gpu_hours)
        for row in rows_of(holdings, "pool")
    ] == [
        ({"pool": "default"}, 2, 1),
        ({"pool": "edge"}, 1.5, 1.5),
    ]
    assert {(each.model, each.index) for each in holdings} == {("A100", None), ("T4", 0)}


def test_a_retry_that_still_waits_has_the_gpus_that_it_asked_for():
    waiting = instance(None, None, state="pending", machine=None, gpus=[], earlier=failed_on("gpu1"))
    assert hours(held(job(gpus=2), waiting, {1: 25})) == (2, 0.5, 1.5, 0)


def test_a_service_restarts_on_its_own_card():
    restarted = instance(2.5 * H, 4 * H, gpus=[1], earlier=failed_on("gpu1", "gpu1"))
    holdings = held(job(kind="service"), restarted, dict.fromkeys(range(4), 50))
    assert hours(holdings) == (4, 2, 2, 0)
    assert {each.index for each in holdings} == {1}


def test_earlier_attempts_are_cut_at_the_ranges_ends():
    steps = steps_of(hourly({0.5: 1, 1: None, 3: 1}), H)
    assert earlier_spans(steps, TimeSpan(0.5 * H, 3.25 * H), 9 * H) == [(0.5 * H, 2 * H), (3 * H, 3.25 * H)]


def test_each_card_goes_to_its_model_and_a_removed_machine_to_none():
    holdings = held(job(gpus=2), instance(0, H, machine="gpu2", gpus=[0, 1]), {0: 100})
    holdings += held(job("2"), instance(0, 3 * H, machine="gone"), {})
    rows = [
        (r.key["model"], r.figures.booked_gpu_hours, r.figures.simulated) for r in rows_of(holdings, "model")
    ]
    assert rows == [(None, 3, False), ("L4", 1, True), ("T4", 1, True)]


def test_the_worst_idle_holders_are_those_that_wasted_most():
    holdings = held(job("1"), instance(0, H), {0: 0})
    holdings += held(job("2"), instance(0, 4 * H), dict.fromkeys(range(4), 50))
    holdings += held(job("3"), instance(0, 9 * H), dict.fromkeys(range(9), 100))
    assert [(r.key["job"], r.figures.idle_gpu_hours) for r in idle_holders(holdings, 5)] == [
        ("2", 2),
        ("1", 1),
    ]
    assert [row.key["job"] for row in idle_holders(holdings, 1)] == ["2"]


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", ' =a,"b"'])
def test_a_cell_that_starts_like_a_formula_stays_text(name, capsys):
    print_csv("job", rows_of(held(job(name=name, user=name), instance(0, 0.036), {0: 50}), "job"))
    [row] = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (row["name"], row["user"]) == (f"'{name}", f"'{name}")
    assert (row["booked_gpu_hours"], row["utilization"], row["energy_kwh"]) == ("0.00001", "50", "")


def test_a_large_fleets_table_fits_80_columns_with_its_figures_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    holdings = held(
        job("123456", name="n" * 64, user="u" * 30), instance(0, 24 * H), dict.fromkeys(range(20), 50)
    )
    meter(holdings[0], steps_of(hourly(dict.fromkeys(range(20), 700)), H))
    holdings *= 20_000
    print_tables(DAY, "job", rows_of(holdings, "job"), figures_of(holdings), idle_holders(holdings, 5))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[4].split() == ["total", "480000", "200000", "200000", "80000", "50%", "280000"]
