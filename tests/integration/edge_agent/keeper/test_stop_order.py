"""Whom a stop signals first: the rules on described trees, and then real pipelines under a real keeper."""

import asyncio
import os
import shlex
import sys

import pytest

from gpufleet.edge_agent.keeper.processes.stop_order import Member, next_turn
from tests.support.waiting import eventually


def member(pid, parent=0, kind="program", *, stdin=None, stdout=None, **more):
    reads, writes = frozenset(filter(None, [stdin])), frozenset(filter(None, [stdout]))
    return Member(pid, parent, kind, stdin=stdin, reads=reads, prints_to=writes, writes=writes)._replace(
        **more
    )


def turn(*members, warned=(), **options):
    return next_turn({each.pid: each for each in members}, warned, **options)


SHELL = member(1, kind="shell")
SAVER = member(2, 1, handles=True, stdout="a")
TORCHRUN = member(1, handles=True)
RANKS = [member(pid, 1, handles=True, is_rank=True) for pid in (2, 3)]
FIRST_SIGNALLED = {
    "no handlers": (
        [SHELL, member(2, 1, stdout="a"), member(3, 1, stdin="a"), member(4, 2, "loader")],
        [1, 2, 3, 4],
    ),
    "filters": ([SHELL, SAVER, member(3, 1, stdin="a", stdout="b"), member(4, 1, stdin="b")], [1, 2]),
    "a filter with a handler": ([SHELL, SAVER, member(3, 1, "filter", stdin="a", handles=True)], [1, 2]),
    "the reader saves": ([SHELL, member(2, 1, stdout="a"), member(3, 1, stdin="a", handles=True)], [1, 3, 2]),
    "both save": ([SHELL, SAVER, member(3, 1, stdin="a", handles=True)], [1, 2, 3]),
    "a parent relays": ([member(1, reads={"a"}), SAVER], [2]),
    "a shell collects": ([member(1, kind="shell", reads={"a"}), SAVER], [1, 2]),
    "a shell's trap": ([SHELL._replace(handles=True), member(2, 1, "shell"), member(3, 1)], [1, 2, 3]),
    "loaders": ([SAVER, member(3, 2, "loader"), member(4, 3, "loader", handles=True)], [2]),
    "helpers": ([SAVER, member(3, 2, "fork", handles=True), member(4, 2, "spawn")], [2]),
    "awaited forks": ([SAVER._replace(joining=True), member(3, 2, "fork"), member(4, 2, "loader")], [2, 3]),
    "children that save": (
        [SAVER, member(3, 2, handles=True), member(4, 2, "spawn", handles=True)],
        [2, 3, 4],
    ),
    "torchrun": ([TORCHRUN, *RANKS, member(4, 2, "loader", is_rank=True)], [2, 3]),
    "spawned trainers": ([member(1), member(2, 1, "spawn", handles=True)], [2]),
    "timeout": ([member(1, kind="forwarder", handles=True), SAVER], [2]),
}


@pytest.mark.parametrize("case", FIRST_SIGNALLED)
def test_who_is_signalled_first(case):
    members, expected = FIRST_SIGNALLED[case]
    assert turn(*members).terminate == expected


def test_those_who_waited_get_their_turn():
    others = [member(3, 1, "filter", stdin="a"), member(4, 2, "loader"), member(5, 2, "fork")]
    others.append(member(6, 2, is_late=True))
    assert turn(SAVER, *others, warned={2}).terminate == []
    assert turn(SAVER, *others, warned={2}, half_over=True).terminate == [5]
    assert turn(SAVER._replace(alive=False), *others, warned={2}).terminate == [3, 4, 5, 6]


def test_a_launcher_never_runs_between_its_first_workers_end_and_its_last():
    ended = [rank._replace(alive=False) for rank in RANKS]
    assert turn(TORCHRUN, *RANKS, warned={2, 3}) == ([], set(), {1}, {1})
    assert turn(TORCHRUN, RANKS[0], ended[1], warned={2, 3}) == ([], set(), {1}, set())
    assert turn(TORCHRUN, *ended, warned={2, 3}) == ([1], set(), set(), set())


# Its save outlasts several of the keeper's looks, prints, runs a command, and needs its helper.
TRAINER = """
import multiprocessing, os, signal, subprocess, sys, time
helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
helper.start()
terms = []
signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
open("ready" + os.environ.get("RANK", ""), "w").close()
while not terms:
    time.sleep(0.05)
if os.environ.get("RANK") == "1":
    sys.exit(143)
for _ in range(2):
    subprocess.run(["sleep", "0.3"], check=True)
    print("saving", flush=True)
assert helper.is_alive()
open("checkpoint", "w").write(f"after {len(terms)} SIGTERM")
print("saved")
"""
# As torchrun does, but with no patience at all.
LAUNCHER = """
import os, signal, subprocess, sys, time
def end(*_):
    for worker in workers:
        worker.kill()
    sys.exit(1)
signal.signal(signal.SIGTERM, end)
ranks = [os.environ | {"TORCHELASTIC_RUN_ID": "none", "RANK": rank} for rank in "01"]
workers = [subprocess.Popen(sys.argv[1:], env=env, start_new_session=True) for env in ranks]
while not any(worker.poll() for worker in workers):
    time.sleep(0.1)
end()
"""
RELAY = (
    "import subprocess, sys; sys.stdout.buffer.writelines(subprocess.Popen(sys.argv[1:], stdout=-1).stdout)"
)
SCRIPTS = [
    "{train} | tee log",
    "{train} 2>&1 | grep sav | sed s/x/y/ | gzip | gzip -d | tee log",
    '{train} | while read -r line; do /bin/echo "$line"; done',
    "exec > >(tee log) 2>&1; {train}; touch went-on",
    "mkfifo pipe; tee log < pipe & {train} > pipe; touch went-on",
    "{train}; touch went-on",
    "yes | {train}",
    "timeout 1h {train} | tee log",
    "{python} -c {relay} {train}",
    "{python} -c {launcher} {train} | tee log",
]


async def test_a_stop_leaves_time_to_save_and_keeps_the_last_words(leader, tmp_path):
    python = f"{sys.executable} -S"
    words = {"train": f"{python} -c {shlex.quote(TRAINER)}", "python": python}
    words |= {"launcher": shlex.quote(LAUNCHER), "relay": shlex.quote(RELAY)}

    async def stop(number, script):
        (folder := tmp_path / str(number)).mkdir()
        key = await leader.place("bash", "-c", script.format(**words), workdir=str(folder), stop_grace_s=600)
        await eventually(lambda: len(list(folder.glob("ready*"))) == 1 + ("launcher" in script))
        await leader.stop(key)
        await leader.ending(key)
        assert await leader.output(key) == "saving\nsaving\nsaved\n", script
        assert (folder / "checkpoint").read_text() == "after 1 SIGTERM", script
        assert "went-on" not in os.listdir(folder), script

    await asyncio.gather(*(stop(number, script) for number, script in enumerate(SCRIPTS)))


async def test_a_filter_that_outlives_the_main_process_passes_on_the_rest(leader):
    key = await leader.place("bash", "-c", "exec > >(gzip -9 | gzip -d | tail -1); seq 300000")
    assert (await leader.ending(key)).exit_code == 0
    assert await leader.output(key) == "300000\n"


async def test_a_stop_with_nothing_to_save_does_not_use_up_the_grace(leader):
    joins = (
        "import multiprocessing as m, signal, sys, time; m.get_context('fork').Process(target=time.sleep,"
        " args=(600,)).start(); signal.signal(15, lambda *_: sys.exit()); print(flush=True); time.sleep(600)"
    )

    async def stop(script):
        key = await leader.shell(script, stop_grace_s=600)
        await leader.output(key)
        await leader.stop(key)
        await leader.ending(key)

    scripts = [
        "(echo; sleep 600) | tee log | cat",
        "yes | (echo; sleep 600)",
        f'{sys.executable} -c "{joins}"',
    ]
    scripts.append("(trap exit TERM; echo; sleep 600) | (head -1; sleep 600)")
    await asyncio.gather(*map(stop, scripts))
