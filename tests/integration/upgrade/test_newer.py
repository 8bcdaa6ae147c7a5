"""A later release's data is refused and left as it is. For etcd and backups, see their own tests."""

import asyncio
import json
import shutil
import subprocess

import msgpack
import msgspec
import pytest

from gpufleet.bus import streams, subjects
from gpufleet.bus.connection import close, connect
from gpufleet.coordinator.core.model.effects import ReadTail
from gpufleet.coordinator.jetstream.archive import Archive
from gpufleet.coordinator.jetstream.tails import read_tail
from gpufleet.coordinator.usage.stored import StoredUsage
from gpufleet.edge_agent.storage import state_dir
from gpufleet.local.directory import Directory
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.config import StreamLimits
from gpufleet.schemas.messages.history import SAMPLES
from gpufleet.schemas.records import Identity
from tests.integration.upgrade.saved import FIRST
from tests.support.fleet import GPUFLEET
from tests.support.relay import relaying

REFUSAL = "is in format 2, and this version knows only 1; upgrade"


async def test_a_newer_message_is_refused_and_not_taken_for_a_gap(nats_server):
    client, machine = await asyncio.gather(
        connect(nats_server.coordinator(), "test"), connect(nats_server.machine("m"), "test")
    )
    await streams.ensure_streams(client, StreamLimits())
    async with relaying(client):
        for subject in (
            subjects.usage("m", SAMPLES.name, ("machine",), 0),
            subjects.telemetry("m"),
            subjects.tail("m", "f", "1-0", 1, "stdout"),
        ):
            await machine.request(subject, msgpack.packb({"v": 2, "rows": []}), 10)
    await client.jetstream().publish(f"{subjects.ARCHIVE}.k.job.alice.new.1", b'{"format": 3}')

    with pytest.raises(FleetError, match=f"the history of m {REFUSAL}"):
        await StoredUsage(client).chunks(SAMPLES, "m", ("machine",), {}, 0, 1)
    with pytest.raises(FleetError, match=f"the telemetry of m {REFUSAL}"):
        await StoredUsage(client).replay("m", 10**6, 10**15, print)
    with pytest.raises(FleetError, match=f"that output {REFUSAL}"):
        await read_tail(client, ReadTail("", "m", "f", "1-0", 1, "stdout"))
    with pytest.raises(msgspec.DecodeError, match=r"an archived job is in format 3, .* only 2; upgrade"):
        await Archive(client.jetstream(), Identity(fleet="f", archive_key="k")).recall("alice", "1")
    await asyncio.gather(close(client), close(machine))


@pytest.mark.parametrize("daemon", ["agent", "keeper"])
def test_a_newer_state_directory_is_refused_and_left_alone(nats_server, tmp_path, daemon):
    def content():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = shutil.copytree(FIRST / "agent", tmp_path / "state")
    (folder / "format").write_text("2\n")
    before = content()
    settings = {"state_dir": str(folder), "context": str(nats_server.machine_file("m")), "name": "m"}
    (config := tmp_path / "agent.json").write_text(json.dumps(settings))
    flags = ["--config", config] if daemon == "agent" else ["--state-dir", folder]
    ended = subprocess.run([GPUFLEET, daemon, *flags], capture_output=True, text=True, timeout=60)
    assert ended.returncode != 0
    assert f"{folder} {REFUSAL}" in ended.stderr
    assert content() == before


@pytest.mark.parametrize("content", [None, b"", b"\0\0"])
def test_a_state_directory_that_names_no_format_is_in_the_first(tmp_path, content):
    if content is not None:
        (tmp_path / "format").write_bytes(content)
    assert (state_dir.prepare(str(tmp_path)) / "format").read_text() == "1\n"


def test_a_local_fleet_opens_without_a_format_and_not_with_a_newer_one(tmp_path):
    record = {"roster": {"port": 4222}, "streams": {}, "coordinators": 3, "machines": {"box": None}}
    (path := tmp_path / "local-fleet.json").write_text(json.dumps(record))
    opened = Directory(tmp_path).record()
    assert (opened.roster.port, opened.coordinators, opened.machines) == (4222, 3, {"box": None})
    path.write_text('{"format": 3}')
    with pytest.raises(FleetError, match="is in format 3, and this version knows only 2; upgrade"):
        Directory(tmp_path).record()
