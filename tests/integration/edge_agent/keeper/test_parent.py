"""What a task gets from its parent: whole output in order, its limits, and the submitted script."""

import hashlib
import os
import resource
import signal
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from gpufleet.edge_agent.keeper.parent.notes import ROOM_BYTES
from gpufleet.edge_agent.keeper.parents import parse
from gpufleet.schemas.messages.link import UNLIMITED, Script
from gpufleet.schemas.units import MIB
from tests.support.fleet import running
from tests.support.leader import Leader
from tests.support.waiting import eventually

IS_ROOT = os.geteuid() == 0
needs_root = pytest.mark.skipif(not IS_ROOT, reason="only root can change its account")
ALTERNATE = "for i in $(seq 500); do echo out$i; echo err$i >&2; done"
ALTERNATED = "".join(f"out{number}\nerr{number}\n" for number in range(1, 501))


@pytest.fixture
async def leader(nats_server, tmp_path):
    """As root, alice's tasks run as nobody, and bob's as root."""
    async with Leader(nats_server, tmp_path, run_as_agent=False, accounts={"bob": "root"}) as leader:
        yield leader


@pytest.fixture
def folder():
    """One that any account can write to."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


def log_of(leader, key, suffix):
    instance, _, attempt = key.partition(".")
    return leader.state_dir / "logs" / leader.fleet / instance / f"{attempt}.{suffix}"


def merged(leader, key):
    """Both streams as one, by the record of their order."""
    logs = [log_of(leader, key, stream).read_bytes() for stream in ("stdout", "stderr")]
    counts = [(0, 0), *struct.iter_unpack("<QQ", log_of(leader, key, "order").read_bytes())]
    text = b""
    for before, after in zip(counts, [*counts[1:], tuple(map(len, logs))], strict=True):
        (grown,) = filter(None, (log[begin:end] for log, begin, end in zip(logs, before, after, strict=True)))
        text += grown
    return text.decode()


def script_of(text, argument=0, sent=True):
    digest = hashlib.sha256(text.encode()).hexdigest()
    return Script(argument=argument, sha256=digest, content=text.encode() if sent else None)


async def result(leader, *command, **spec):
    key = await leader.place(*command, **spec)
    ending = await leader.ending(key)
    assert ending.exit_code == 0, (ending, log_of(leader, key, "stderr").read_text())
    return log_of(leader, key, "stdout").read_text()


async def test_the_logs_are_whole_and_their_order_is_recorded(leader):
    for key in [await leader.shell(ALTERNATE) for _ in range(5)]:
        await leader.ending(key)
        assert merged(leader, key) == ALTERNATED

    reopening = "echo 1; echo 2 > /dev/stdout; echo 3 >&2; echo 4 > /dev/stderr"
    for user in ("alice", "bob"):
        key = await leader.shell(f"{reopening}; exec sleep 600", user=user)
        await eventually(lambda key=key: leader.output(key, "admin", stream="stderr", offset=2))
        assert merged(leader, key) == "1\n2\n3\n4\n"
        named = {"instance": key.partition(".")[0], "request_id": user}
        await leader.ask("exec", named | {"command": ["sh", "-c", reopening], "wait": 20}, user)
        for stream in ("stdout", "stderr"):
            assert (await leader.ask("exec-output", named | {"stream": stream}, user))["size"] == 4

    key = await leader.shell("seq 500000")
    await leader.ending(key)
    assert log_of(leader, key, "stdout").read_text().split() == [str(n) for n in range(1, 500001)]
    assert not log_of(leader, key, "order").exists()

    enlarging = "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 2**20); os.write(1, b'x' * 2**23)"
    assert await result(leader, sys.executable, "-c", enlarging, user="bob") == "x" * 2**23


async def test_output_and_exit_codes_need_neither_the_agent_nor_the_keeper(leader, folder):
    wait = f"echo $$; until [ -e {folder}/go ]; do sleep 0.02; done"
    key = await leader.shell(f"{wait}; seq 100000; {ALTERNATE}; exit 7")
    pid = int(await leader.output(key))
    named = {"instance": "2-0", "request_id": "a", "command": ["sh", "-c", f"{wait}; exit 5"]}
    other = await leader.shell("echo up; exec sleep 600")
    await leader.output(other)
    await leader.ask("exec", named | {"wait": 0})
    parent = psutil.Process(pid).parent()
    server = parent.parent()
    leader.kill_agent()
    await leader.signal_keeper(signal.SIGKILL)
    await eventually(lambda: not running(server.pid), what="the fork server to follow its keeper")
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
        parent.send_signal(number)
    (folder / "go").touch()
    await eventually(lambda: not running(parent.pid))
    assert merged(leader, key) == "".join(f"{n}\n" for n in [pid, *range(1, 100001)]) + ALTERNATED
    await leader.start_agent()
    assert (await leader.ending(key)).exit_code == 7
    assert (await leader.ask("exec", named | {"wait": 20}))["exit_code"] == 5
    await leader.stop(other)
    assert (await leader.ending(other)).exit_code == 143
    await eventually(lambda: not os.listdir(leader.state_dir / "parents"))


async def test_a_killed_parent_costs_only_its_tasks_result_and_a_killed_server_nothing(leader):
    keys = [await leader.shell("(setsid sleep 600 & echo $!); exec sleep 600") for _ in range(2)]
    orphans = [psutil.Process(int(await leader.output(key))) for key in keys]
    await eventually(lambda: all(orphan.parent().name() == "gpufleet-parent" for orphan in orphans))
    parent = orphans[0].parent()
    assert Path(f"/proc/{parent.pid}/cgroup").read_text() == (
        Path(f"/proc/{leader.keeper_pid()}/cgroup").read_text()
    )
    for process in (parent.parent(), parent):
        process.kill()
        await eventually(lambda pid=process.pid: not running(pid))
    assert await leader.run("echo next") == "next\n"
    for key in keys:
        await leader.stop(key)
    assert [(await leader.ending(key)).cause for key in keys] == ["unknown", "signalled"]
    assert not any(running(orphan.pid) for orphan in orphans)


async def test_a_parent_that_takes_another_task_keeps_nothing_of_the_last(leader):
    script = "echo $PPID $(umask) $(ulimit -n) $(ls /proc/self/fd/); echo err >&2"
    first = (await leader.run(script)).split()
    seen, files = [], set()

    async def a_parent_came_back():
        key = await leader.shell(script, umask=0o077, ulimits={"nofile": 333})
        await leader.ending(key)
        seen.append(merged(leader, key).split()[0])
        settle = "echo >&2; echo >&2"  # these return once the parent has dealt with all before them
        key = await leader.shell(f"{script}; {settle}; ls /proc/$PPID/fd | wc -l", user="bob")
        await leader.ending(key)
        parent, *shown, err, count = merged(leader, key).split()
        assert (shown, err) == (first[1:], "err")
        files.add(int(count))
        return len(seen) > 1 and parent in seen

    await eventually(a_parent_came_back)
    assert len(files) == 1
    await eventually(lambda: not any(running(int(pid)) for pid in seen), what="idle parents to leave")


async def test_a_task_has_its_callers_umask_and_limits_up_to_the_hard_ones(leader):
    show = "umask; ulimit -Sn; ulimit -Sl; ulimit -Ss; cat /proc/self/oom_score_adj"
    asked = {"umask": 0o077, "ulimits": {"nofile": 333, "memlock": 16384, "stack": 4 * MIB}}
    key = await leader.shell(f"echo $({show}); exec sleep 600", **asked)
    assert await leader.output(key) == "0077 333 16 4096 1000\n"
    inside = ["sh", "-c", f'test "$(echo $({show}))" = "0077 333 16 4096 1000"']
    assert (await leader.ask("exec", {"instance": "1-0", "command": inside, "wait": 20}))["exit_code"] == 0

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for wanted in (UNLIMITED, most + 1):
        assert await leader.run("ulimit -Sn; ulimit -Hn", ulimits={"nofile": wanted}) == f"{most}\n" * 2
    assert await leader.run("umask") == subprocess.check_output(["sh", "-c", "umask"], text=True)

    booked = int(await leader.run("cat /proc/self/oom_score_adj", booking={"memory": 64 * MIB}))
    assert int(Path(f"/proc/{leader.keeper_pid()}/oom_score_adj").read_text()) < booked < 1000


async def test_a_temporary_folder_that_is_no_use_is_replaced_by_a_private_one(leader, folder):
    env = {"TMPDIR": "/no/such/folder", "TMP": "/etc", "TEMP": str(folder)}
    script = "stat -c '%a %u' $TMPDIR; id -u; echo $TMPDIR $TMP $TEMP; mktemp"
    mode, owner, uid, private, closed, usable, made = (await leader.run(script, env=env)).split()
    assert (mode, owner, closed, usable) == ("700", uid, private, str(folder))
    assert os.path.dirname(made) == private
    rays_socket = "ray/session_2026-01-01_00-00-00_000000_4194304/sockets/plasma_store"
    assert len(f"/tmp/{os.path.basename(private)}/{rays_socket}") <= 107
    await eventually(lambda: not os.path.exists(private), what="the temporary folder to go")


async def test_a_script_runs_as_it_was_submitted(leader, folder):
    text = '#!/bin/sh\necho first "$0" "$1"\n'
    (path := folder / "job.sh").write_text(text)
    path.chmod(0o755)
    here = {"workdir": str(folder)}
    for sent in (True, False):
        output = await result(leader, "./job.sh", "x", script=script_of(text, sent=sent), **here)
        assert output == "first ./job.sh x\n"

    path.write_text(text + "echo second\n")
    for command, argument in [(["./job.sh"], 0), (["bash", "-e", "job.sh"], 2), (["job.sh"], 0)]:
        spec = {"script": script_of(text, argument), "env": {"PATH": f"{folder}:/usr/bin:/bin"}, **here}
        word, copy, given = (await result(leader, *command, "x", **spec)).split()
        assert (word, given, (folder / copy).parent, Path(copy).name[0]) == ("first", "x", folder, ".")
    await eventually(lambda: os.listdir(folder) == ["job.sh"], what="the copies to go")

    ending = await leader.ending(await leader.place("./job.sh", script=script_of(text, sent=False), **here))
    assert ending.cause == "start_failed" and "'./job.sh' has changed" in ending.reason
    ending = await leader.ending(await leader.place("./job.sh", script=script_of(text, 1), **here))
    assert ending.cause == "start_failed" and "word 1" in ending.reason

    folder.chmod(0o555)
    for name in (path, "/no/such/job.sh"):
        word, copy = (await result(leader, name, script=script_of(text))).split()
        assert word == "first" and Path(copy).parent != folder
        await eventually(lambda copy=copy: not Path(copy).parent.exists())


@needs_root
async def test_a_script_is_read_and_copied_only_with_its_accounts_rights(leader, folder):
    (closed := folder / "closed").mkdir(0o700)
    (closed / "job.sh").write_text(text := 'echo "$0"\n')
    copy = await result(leader, "sh", closed / "job.sh", script=script_of(text, 1))
    assert not copy.startswith(str(closed))


@needs_root
async def test_output_that_a_full_disk_drops_neither_ends_nor_stops_the_task(leader, folder):
    (logs := leader.state_dir / "logs").mkdir(exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1M", "logs", logs]).returncode:
        pytest.skip("it needs to mount a small disk")
    try:
        (ballast := logs / "ballast").write_bytes(bytes(MIB // 2))
        flood = "set -e; head -c 4M /dev/zero; touch full; until [ -e go ]; do sleep 0.02; done; echo last"
        key = await leader.shell(flood, workdir=str(folder))
        await eventually((folder / "full").exists)
        ballast.unlink()
        (folder / "go").touch()
        assert (await leader.ending(key)).exit_code == 0
        log = log_of(leader, key, "stdout").read_bytes()
        lost = int(log.partition(b"gpufleet: ")[2].split()[0])
        assert log.endswith(b"last\n") and log.count(0) + lost == 4 * MIB
    finally:
        subprocess.run(["umount", "--lazy", logs], check=True)


def test_half_a_note_and_a_kind_that_is_not_known_are_skipped():
    data = b"forked 5 6 7 0.0\nstarted 1.5\nnovelty 1\nexited 25".ljust(ROOM_BYTES, b"\0")
    notes = parse(data, is_locked=True)
    assert (notes.parent_pid, notes.pid, notes.started_at, notes.outcome) == (5, 6, 1.5, None)
    assert not notes.is_over and parse(data, is_locked=False).is_over
