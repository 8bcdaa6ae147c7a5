"""A local fleet's files and its list of processes, with no fleet running."""

import json
import os
import signal
import subprocess
import sys

import msgspec
import pytest

from gpufleet.client.connection import local_fleet
from gpufleet.local import processes
from gpufleet.local.directory import Directory
from gpufleet.schemas.inputs import files
from gpufleet.schemas.inputs.config import (
    AgentConfig,
    CoordinatorConfig,
    DeclaredGpus,
    DeclaredMachine,
    StreamLimits,
)
from gpufleet.schemas.units import GIB


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "600"]) as child:
        yield processes.LocalProcess("nats", "nats", child.pid, local_fleet.birth(child.pid))
        child.kill()


def test_a_reused_pid_is_never_signalled(sleeper):
    earlier = msgspec.structs.replace(sleeper, birth=local_fleet.birth(1))
    processes.end([earlier], signal.SIGKILL)
    assert sleeper.alive()
    assert processes.end([sleeper]) == []
    assert not sleeper.alive()


def test_a_pid_file_alone_makes_no_keeper(sleeper, tmp_path):
    (tmp_path / "keeper.pid").write_text(str(sleeper.pid))
    assert processes.find_keeper("gpu1", tmp_path) is None


def test_the_latest_fleet_that_runs_is_the_current_one(sleeper, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert local_fleet.running_context() is None
    default, latest = Directory(local_fleet.default_dir()), Directory(tmp_path / "other")
    for directory in (default, latest):
        directory.path.mkdir(parents=True)
        directory.note(sleeper)
    local_fleet.remember(latest.path)
    assert local_fleet.running_context() == latest.context
    (latest.path / "processes.json").write_text("[torn")
    assert local_fleet.running_context() == default.context
    processes.end([sleeper])
    assert local_fleet.running_context() is None


def test_finding_the_current_fleet_imports_no_library():
    script = """
import sys
before = set(sys.modules)
import gpufleet.client.connection.local_fleet
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["gpufleet"]


def test_the_stream_sizes_that_an_earlier_release_wrote_down_become_automatic(tmp_path):
    directory = Directory(tmp_path)
    old = {"format": 1, "roster": {"port": 4222}, "streams": {"minutes_size": 2 * GIB, "archive_size": GIB}}
    (tmp_path / "local-fleet.json").write_text(json.dumps(old))
    directory.save(directory.record())
    coordinator = files.load(tmp_path / "coordinators/coordinator-1/settings.json").read(CoordinatorConfig)
    assert coordinator.streams == StreamLimits()
    assert directory.record().roster.port == 4222


@pytest.mark.parametrize("name", ["gpu1.lab", "../up", "null", "007", 'a"b\\', "界" * 128])
def test_the_daemons_read_back_what_was_declared_and_only_the_owner_can(tmp_path, name):
    gpus = (DeclaredGpus(model="A100", memory=80 * GIB + 1, count=2),)
    declared = DeclaredMachine(name=name, cpus=3, memory=GIB, gpus=gpus, labels={"a": "no"}, pool="p")
    directory = Directory(tmp_path)
    record = directory.new_record()
    record.grow(None, [declared])
    directory.save(record)

    assert directory.record() == record
    assert directory.folder("agent", name).parent == tmp_path / "machines"
    agent = files.load(directory.folder("agent", name) / "settings.json").read(AgentConfig)
    assert (agent.name, agent.pool, agent.labels, agent.simulate.gpus) == (name, "p", {"a": "no"}, gpus)
    coordinator = files.load(tmp_path / "coordinators/coordinator-2/settings.json").read(CoordinatorConfig)
    assert coordinator.nats_dir == str(directory.nats)
    assert [path for path in tmp_path.rglob("*") if os.stat(path).st_mode & 0o077] == []
