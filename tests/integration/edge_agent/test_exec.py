"""Commands inside an attempt, through a real agent and keeper."""

import base64
import os
import signal

import pytest

from gpufleet.schemas.errors import FleetError
from tests.support.fleet import running
from tests.support.leader import Leader
from tests.support.waiting import eventually

NAMED = {"instance": "1-0", "request_id": "a"}
# Leaves a process that is neither its child nor in its session, and prints both pids.
HANG = "(setsid sleep 600 & echo $$ $!); exec sleep 600"


async def host(leader, **options):
    key = await leader.shell("echo up; exec sleep 600", **options)
    await leader.output(key)
    return key


async def execute(leader, script, user="alice", **request):
    return await leader.ask("exec", NAMED | {"command": ["sh", "-c", script]} | request, user)


async def output(leader, user="alice", **request):
    chunk = await leader.ask("exec-output", NAMED | {"wait": 20} | request, user)
    return base64.b64decode(chunk["data"]).decode()


async def hang(leader, **request):
    await execute(leader, HANG, **request)
    return [int(word) for word in (await output(leader)).split()]


async def test_a_command_has_the_attempts_setting_and_its_end_leaves_the_attempt(leader):
    key = await host(leader, gpus=[1], env={"MINE": "x"})
    pid = (await leader.ask("status"))["attempts"][0]["pid"]
    result = await execute(
        leader, 'echo "$MINE $CUDA_VISIBLE_DEVICES $(pwd -P)"; echo e >&2; exit 3', wait=20
    )
    assert (result["state"], result["exit_code"]) == ("failed", 3)
    assert await output(leader) == f"x 1 {os.readlink(f'/proc/{pid}/cwd')}\n"
    assert await output(leader, stream="stderr") == "e\n"
    assert running(pid) and await leader.output(key) == "up\n"


async def test_a_request_runs_once_across_restarts_and_its_files_go(leader, tmp_path):
    await host(leader, workdir=str(tmp_path))
    first = await execute(leader, "echo ran >> runs", wait=20)
    await leader.ask("exec-stop", NAMED | {"discard": True})
    assert not list((leader.state_dir / "exec").iterdir())
    leader.kill_agent()
    await leader.signal_keeper(signal.SIGKILL)
    await leader.start_agent()
    assert await execute(leader, "echo ran >> runs", wait=20) == first
    assert (await execute(leader, "echo other >> runs", request_id="b", wait=20))["state"] == "succeeded"
    await leader.ask("exec-stop", NAMED | {"request_id": "late"})
    assert (await execute(leader, "echo late >> runs", request_id="late", wait=20))["state"] == "stopped"
    assert (tmp_path / "runs").read_text() == "ran\nother\n"


async def test_the_time_limit_holds_without_an_agent(leader):
    await host(leader)
    pids = await hang(leader, time=1.5)
    leader.kill_agent()
    await eventually(lambda: not any(map(running, pids)))
    await leader.start_agent()
    assert (await execute(leader, HANG, wait=20))["state"] == "timed_out"
    assert (await leader.ask("status"))["attempts"][0]["state"] == "running"


async def test_a_command_is_gone_before_its_attempt_has_ended(leader):
    key = await host(leader)
    pids = await hang(leader)
    await leader.stop(key)
    await leader.ending(key)
    assert not any(map(running, pids))
    assert (await execute(leader, HANG, wait=20))["state"] == "stopped"
    with pytest.raises(FleetError, match="not running"):
        await execute(leader, "true", request_id="b")


async def test_only_the_owner_and_admins_may_and_bad_requests_are_explained(leader):
    await host(leader)
    assert (await execute(leader, "echo hi", "admin", wait=20))["state"] == "succeeded"
    with pytest.raises(FleetError, match="only alice and admins"):
        await execute(leader, "true", "bob")
    with pytest.raises(FleetError, match="no command with this request_id"):
        await output(leader, "bob")
    for bad in ({"command": []}, {"command": ["a\0"]}, {"instance": "x"}, {"time": 0}):
        with pytest.raises(FleetError) as refusal:
            await execute(leader, "true", **bad)
        assert refusal.value.code == "invalid_request"
    assert (await execute(leader, "", command=["no-such-program"], wait=20))["exit_code"] == 127


async def screen(leader, until, name=NAMED, **request):
    """All that a terminal has shown, once that holds `until`."""

    async def shown():
        chunk = await leader.ask("terminal-read", name | request)
        return until in (text := base64.b64decode(chunk["data"]).decode()) and text

    return await eventually(shown, what=until)


async def type_in(leader, offset, keys, name=NAMED, user="alice"):
    data = base64.b64encode(keys.encode()).decode()
    return (await leader.ask("terminal-write", name | {"offset": offset, "data": data}, user))["next"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a task under another account")
async def test_a_command_and_its_terminal_belong_to_the_tasks_account_whoever_asks(nats_server, tmp_path):
    async with Leader(nats_server, tmp_path, run_as_agent=False, accounts={"alice": "daemon"}) as leader:
        await host(leader)
        script = f"touch mine && id -un >> /dev/stdout; ls {leader.state_dir}"
        assert (await execute(leader, script, "admin", wait=20))["state"] == "failed"
        assert await output(leader, "admin") == "daemon\n"
        assert (await execute(leader, "", request_id="b", command=["no-such"], wait=20))["exit_code"] == 127
        await execute(leader, "stat -c '%U %a' $(tty) > /dev/tty; exec sleep 600", terminal={})
        assert await screen(leader, "\n") == "daemon 600\r\n"
        await type_in(leader, 0, "\x03")
        assert (await execute(leader, "", wait=20))["exit_code"] == 130


async def test_repeated_input_is_typed_once_and_only_by_the_owner_or_an_admin(leader):
    key = await leader.shell("stty -echo; echo up; head -n 1", terminal=True)
    own = {"instance": "1-0"}
    await leader.output(key)
    with pytest.raises(FleetError, match="only alice and admins"):
        await type_in(leader, 0, "x", own, "bob")
    for verb in ("terminal-read", "terminal-hang-up"):
        with pytest.raises(FleetError, match="only alice and admins"):
            await leader.ask(verb, own, "bob")
    assert [await type_in(leader, at, keys, own) for at, keys in [(0, "ab"), (0, "ab"), (1, "bc")]] == [
        2,
        2,
        3,
    ]
    with pytest.raises(FleetError, match="goes on at 3"):
        await type_in(leader, 4, "x", own)
    await execute(leader, "[ -t 0 ] || echo no terminal", wait=20)
    assert await output(leader) == "no terminal\n"
    await type_in(leader, 3, "d\n", own, "admin")
    assert (await leader.ending(key)).exit_code == 0
    assert await leader.output(key) == await screen(leader, "d", own) == "up\r\nabcd\r\n"


async def test_a_terminal_whose_caller_is_gone_ends_even_if_it_ignores_the_hang_up(leader):
    key = await leader.shell("trap '' HUP; echo $$; exec sleep 600", terminal=True)
    pid = int(await leader.output(key))
    await screen(leader, "\n", {"instance": "1-0"}, patience=0.5)
    await leader.ending(key)
    assert not running(pid) and "its caller was gone" in await leader.output(key)


async def test_a_new_keeper_ends_what_has_lost_its_terminal(leader):
    await host(leader)
    await execute(leader, script := "trap '' HUP; echo $$; exec sleep 600", terminal={})
    key = await leader.shell(script, terminal=True)
    pids = [int(await screen(leader, "\n")), int(await leader.output(key))]
    await leader.signal_keeper(signal.SIGKILL)
    await eventually(lambda: not any(map(running, pids)))
