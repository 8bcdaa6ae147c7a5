"""`--output` and `--error`, on a real agent and keeper."""

import os
import stat
import tempfile
from pathlib import Path

import pytest

from tests.support.leader import Leader
from tests.support.waiting import eventually

BOTH = "for n in $(seq 200); do echo out $n; echo err $n >&2; done"


def numbered(*words):
    return "".join(f"{word} {n}\n" for n in range(1, 201) for word in words)


async def test_the_files_and_the_logs_get_all_the_output_in_order(leader, tmp_path):
    here = {"workdir": str(tmp_path), "single": True, "stop_grace_s": 0}
    (tmp_path / "out").write_text("from another job\n")
    assert await leader.run(BOTH, output="out", error="new/folder/err", umask=0o027, **here) == numbered(
        "out"
    )
    assert (tmp_path / "out").read_text() == numbered("out")
    assert (tmp_path / "new/folder/err").read_text() == numbered("err")
    assert stat.S_IMODE((tmp_path / "new/folder/err").stat().st_mode) == 0o640

    await leader.run(BOTH, output="both", error="./both", **here)
    assert (tmp_path / "both").read_text() == numbered("out", "err")

    await leader.run("seq 700000 | tee expected; wait", output="large", **here)
    assert (tmp_path / "large").read_bytes() == (tmp_path / "expected").read_bytes()


async def test_instances_that_share_a_file_all_append_and_exec_writes_nothing_there(leader, tmp_path):
    shared = tmp_path / "shared"
    shared.write_text("before\n")
    script = "seq 1000 | while read n; do echo {index} $n; done; echo end; exec sleep 600"
    keys = [await leader.shell(script, index=index, output=str(shared)) for index in (0, 1)]
    await eventually(lambda: shared.read_text().count("end") == 2)
    done = await leader.ask(
        "exec", {"instance": "1-0", "command": ["echo", "exec"], "request_id": "a", "wait": 20}
    )
    assert done["exit_code"] == 0
    for key in keys:
        await leader.stop(key)
        assert (await leader.ending(key)).exit_code == 143
    expected = [f"{index} {n}" for index in (0, 1) for n in range(1, 1001)]
    assert sorted(shared.read_text().splitlines()) == sorted(["before", "end", "end", *expected])


async def test_a_file_that_fails_or_hangs_is_named_and_holds_up_nothing_else(leader, tmp_path):
    ending = await leader.ending(await leader.shell("true", output=str(tmp_path)))
    assert ending.cause == "start_failed" and "for its output: Is a directory" in ending.reason

    full = await leader.shell("echo one; echo two", output="/dev/full")
    assert (await leader.ending(full)).exit_code == 0
    assert await leader.output(full) == "one\ntwo\n"
    assert (await leader.output(full, stream="stderr")).count("No space left on device") == 1

    # A named pipe that nobody reads blocks as a mount that hangs does: first the open, then a write.
    os.mkfifo(pipe := tmp_path / "pipe")
    opening = await leader.shell("true", output=str(pipe))
    assert await leader.run("echo fine") == "fine\n"
    await leader.stop(opening)
    assert (await leader.ending(opening)).exit_code == 143
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)):
        writing = await leader.place("yes", output=str(pipe), stop_grace_s=0.2)
        assert (await leader.output(writing)).startswith("y\n")
        await leader.stop(writing)
        assert (await leader.ending(writing)).exit_code == 143


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run tasks as another account")
async def test_a_file_is_opened_with_the_tasks_account(nats_server, tmp_path):
    settings = {"run_as_agent": False, "accounts": {"alice": "daemon"}}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o777)
        (folder / "roots").write_text("kept")
        (folder / "link").symlink_to("roots")
        async with Leader(nats_server, tmp_path, **settings) as leader:
            await leader.run("echo hello > /dev/stdout", workdir=name, output="new/log")
            refused = await leader.ending(
                await leader.shell("echo", workdir=name, output="link", single=True)
            )
        assert refused.reason == "cannot open 'link' for its output: Permission denied"
        assert ((folder / "roots").read_text(), (folder / "new/log").read_text()) == ("kept", "hello\n")
        assert (folder / "new").owner() == (folder / "new/log").owner() == "daemon"
