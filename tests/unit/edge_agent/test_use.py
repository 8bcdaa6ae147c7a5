"""What the agent tells the leader of each attempt's use, and of the attempts that it restarted by itself."""

import pytest
from msgspec.structs import replace

from gpufleet.edge_agent.core import past, use
from gpufleet.edge_agent.core.meter import Reading
from gpufleet.edge_agent.gpus.readings import AttemptUsage, UseByPid, meter_reading
from gpufleet.schemas.messages.link import MAX_PAST_PER_REPORT, Booking, Ending, Use
from gpufleet.schemas.messages.telemetry import GpuReading
from tests.unit.edge_agent.test_reconcile import EXITED, ONE, TWO, entry
from tests.unit.edge_agent.test_service_rules import Host, service

START = 0.5  # when every attempt of `Host` starts
BUSY = Reading(valid_s=6, cpu_s=0, cpu=100, memory=100, gpu=80, gpu_memory=1000, watts=300)


def running(*entries):
    host = Host()
    host.apply(1, *entries)
    for each in entries:
        host.see(each.key)
    return host


def sample(host, age_s, keys=(ONE,), **changes):
    use.on_sample(host.state, dict.fromkeys(keys, BUSY._replace(cpu_s=age_s, **changes)), START + age_s)
    host.settle()


def end(host, age_s, totals=None):
    host.see(ONE, Ending(cause="exited", at=START + age_s, exit_code=0, use=totals))
    return host.status().ending


def crash(host, times, job=1):
    for _ in range(times):
        host.see(f"{job}-0.{host.state.attempts[f'{job}-0.1'].number}", EXITED)
        host.wait(60)


def test_samples_are_weighted_by_time_and_cover_the_attempt_from_start_to_end():
    host = running(entry(1, "A"))
    sample(host, 1, gpu=0, cpu=250, memory=500, gpu_memory=0, watts=100)
    sample(host, 5)
    ending = end(host, 10, Use(cpu_s=15, memory_peak=400))
    assert ending.started_at == START
    assert ending.use == Use(
        cpu_s=15,
        cpu_mean=150,
        cpu_peak=250,
        memory_mean=140,
        memory_peak=500,
        gpu_mean=72,
        gpu_peak=80,
        measured_s=10,
        gpu_memory_mean=900,
        gpu_memory_peak=1000,
        joules=2800,
        metered_s=10,
    )
    assert host.status().use is None


def test_what_was_never_read_is_none():
    host = running(entry(1, "A"))
    assert end(host, 0.2, Use(cpu_s=0.1, memory_peak=7)).use == Use(cpu_s=0.1, cpu_mean=50, memory_peak=7)
    host = running(entry(1, "A"))
    assert end(host, 0.2).use is None
    host = running(entry(1, "A"))
    sample(host, 1, gpu=None, gpu_memory=None, watts=None)
    assert end(host, 2).use == Use(cpu_s=1, cpu_mean=100, cpu_peak=100, memory_mean=100, memory_peak=100)


def test_the_meter_outlasts_the_agent_and_its_absence_is_unmeasured():
    host = running(entry(1, "A"))
    sample(host, 4)
    host.restart([host.sighting(ONE)])
    sample(host, 100)
    counted = end(host, 1000, Use(cpu_s=1000)).use
    assert (counted.measured_s, counted.joules, counted.cpu_mean) == (10, 3000, 100)


def test_an_attempt_that_a_reboot_ends_keeps_what_was_measured():
    host = running(entry(1, "A"), service(2, "B"))
    sample(host, 4, keys=(ONE, TWO))
    host.restart([], "boot2")
    for ending in (host.status().ending, host.status(TWO).past[0]):
        assert (ending.cause, ending.started_at, ending.use.joules) == ("lost", START, 1200)


def test_the_running_use_of_all_attempts_changes_together_and_ever_more_seldom():
    host, changes, before = running(entry(1, "A"), entry(2, "B")), [], {}
    for age_s in range(1, 1200):
        sample(host, age_s, keys=(ONE, TWO))
        if host.status().use and (now := host.report.attempts) != before:
            assert now[ONE].use == now[TWO].use and now[ONE].use.measured_s == age_s
            changes.append(age_s)
            before = now
    assert changes == [2, 4, 8, 16, 32, 64, 128, 256, 512, 812, 1112]


@pytest.mark.parametrize(
    ("vram", "by_pid", "expected"),
    [
        (0, UseByPid(), (80, 600, 200)),
        (250, UseByPid(), (20, 150, 50)),
        (250, UseByPid({7: 400, 8: 200}, {7: 70, 8: 10}), (70, 400, 50)),
        (250, UseByPid({7: 400, 8: 200}), (20, 400, 50)),
    ],
)
def test_a_share_is_charged_its_part_of_what_is_known_only_for_the_card(vram, by_pid, expected):
    card = GpuReading(
        index=0, uuid="A", model="m", memory_total=1000, memory_used=600, utilization=80, power=200
    )
    gpus = {"A": card, "B": GpuReading(index=1, uuid="B", model="m")}
    booking = Booking(gpus=("A", "B"), vram=vram)
    attempt = AttemptUsage(
        job=1, index=0, attempt=1, user="u", booking=booking, pids=(7,), cpu_s=1, memory_bytes=1
    )
    reading = meter_reading(attempt, 0, gpus, {"A": by_pid}, 10**6, 6)
    assert (reading.gpu, reading.gpu_memory, reading.watts, reading.metered_part) == (*expected, 0.5)


def test_a_long_backlog_of_endings_reaches_the_leader_whole_and_before_the_last_end():
    host = running(service(1, spec="plain"))
    crash(host, 250)
    host.see("1-0.251")
    host.restart([host.sighting("1-0.251")])
    host.apply(2, service(1, spec="plain", stop=True))
    host.see("1-0.251", EXITED)
    heard = []
    for revision in (3, 4):
        assert host.status().ending is None and len(host.status().past) == MAX_PAST_PER_REPORT
        heard += host.status().past
        host.apply(revision, replace(service(1, spec="plain", stop=True), recorded=len(heard)))
    assert host.status().ending and [*heard, *host.status().past] == list(range(250))
    host.apply(5)
    assert list(host.disk) == ["membership"]


def test_each_restart_has_a_meter_of_its_own():
    host = running(service(1, spec="plain"))
    sample(host, 4)
    crash(host, 2)
    first, second = host.status().past.values()
    assert first.use.joules == 1200 and second == replace(EXITED, started_at=START)


def test_at_the_bound_the_longest_backlog_loses_its_oldest(monkeypatch):
    monkeypatch.setattr(past, "MAX_KEPT", 4)
    host = running(service(1, spec="plain"), service(2, "B", spec="plain"))
    crash(host, 4)
    crash(host, 1, job=2)
    assert (list(host.status().past), list(host.status(TWO).past)) == ([1, 2, 3], [0])
