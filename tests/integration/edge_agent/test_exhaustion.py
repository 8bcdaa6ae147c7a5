"""What a task leaves behind, or a user holds open, neither ends the keeper nor stays for ever."""

import os
import resource
import subprocess
import sys

from gpufleet.edge_agent.files import cache
from gpufleet.edge_agent.keeper import podman
from gpufleet.edge_agent.keeper.protocol import Task
from tests.support.waiting import eventually

NEST = "import os\nprint(os.getcwd(), flush=True)\nfor _ in range(1500): os.mkdir('a'); os.chdir('a')"


def nest(folder):
    folder.mkdir()
    subprocess.run([sys.executable, "-c", NEST], cwd=folder, check=True, capture_output=True)


async def test_a_deep_scratch_folder_is_removed(leader):
    key = await leader.place(sys.executable, "-c", NEST)
    assert (await leader.ending(key)).exit_code == 0
    scratch = (await leader.output(key)).strip()
    await eventually(lambda: not os.path.exists(scratch), what=f"{scratch} to go")


def test_a_deep_copy_of_an_upload_is_removed(tmp_path):
    nest(tmp_path / "copy")
    cache.remove(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_deep_folder_of_a_container_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    task = Task(key="1-0.1", incarnation="", note="", mark=1, grace_s=0, launch={"container": {"image": "x"}})
    nest(folder := tmp_path / "gpufleet-1-0.1-1")
    podman.clean_up(task)
    assert not folder.exists()


async def test_terminals_cannot_use_up_the_keepers_files(leader):
    await leader.output(await leader.shell("echo up; exec sleep 600"))
    keeper = leader.keeper_pid()
    resource.prlimit(keeper, resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    results = []
    for number in range(32):
        named = {"instance": "1-0", "request_id": str(number)}
        results.append(await leader.ask("exec", named | {"command": ["cat"], "stdin": True, "wait": 0}))
    assert await leader.run("echo still", booking={"memory": 2**28}) == "still\n"
    assert leader.keeper_pid() == keeper
    assert results[0]["state"] == "running" and "LimitNOFILE" in results[-1]["reason"]
