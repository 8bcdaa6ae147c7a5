"""stdout and stderr come back in the order in which a task wrote them, each on its own stream."""

import subprocess

from tests.support.waiting import until

SCRIPT = (
    "for i in $(seq 1500); do echo out $i; echo err $i >&2; done; echo out last; echo err last > /dev/stderr"
)
LINES = [f"{stream} {number}" for number in [*range(1, 1501), "last"] for stream in ("out", "err")]


def merged(start, *args):
    process = start(*args, stderr=subprocess.STDOUT)
    shown = process.communicate()[0]
    assert process.returncode == 0, shown
    return [line for line in shown.splitlines() if line.startswith(("out ", "err "))]


def test_run_and_logs_keep_the_order(fleet, start):
    assert merged(start, "run", "--name", "both", "--", "sh", "-c", SCRIPT) == LINES
    assert merged(start, "logs", "both") == LINES
    assert merged(start, "logs", "both", "--follow", "--tail", 2) == LINES[-4:]
    apart = fleet.cli("logs", "both")
    assert (apart.stdout.splitlines(), apart.stderr.splitlines()) == (LINES[::2], LINES[1::2])


def test_exec_keeps_the_order(fleet, start):
    job = fleet.submit("sleep", 600)
    until(lambda: fleet.job(job)["instances"][0]["state"] == "running")
    assert merged(start, "exec", job, "--", "sh", "-c", SCRIPT) == LINES


def test_a_sweeps_lines_stay_whole_though_they_are_written_in_parts(fleet):
    script = "for n in 1 2 3 4 5; do printf 'epoch %s' $n; sleep 0.05; echo ' done'; done; printf end"
    lines = fleet.cli("run", "--array", 3, "--", "sh", "-c", script).stdout.splitlines()
    expected = [*(f"epoch {n} done" for n in range(1, 6)), "end"] * 3
    assert sorted(line.partition("] ")[2] for line in lines) == sorted(expected)
