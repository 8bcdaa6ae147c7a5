"""What version 0.1.0 stored still opens, and means the same. Neither the set nor these values may change."""

import json
import shutil
from collections import Counter

import msgpack
import msgspec
import pytest

from gpufleet.bus import streams
from gpufleet.bus.connection import close, connect
from gpufleet.bus.files import objects
from gpufleet.coordinator.backup.procedures import restore
from gpufleet.coordinator.core.model.effects import ReadTail
from gpufleet.coordinator.core.model.fleet import Now
from gpufleet.coordinator.etcd.client import Etcd
from gpufleet.coordinator.etcd.keyspace import Keyspace, decode_record, encode_record, from_stored
from gpufleet.coordinator.etcd.lease import Lease
from gpufleet.coordinator.etcd.mirror import Mirror
from gpufleet.coordinator.etcd.store import EtcdStore
from gpufleet.coordinator.jetstream.archive import Archive
from gpufleet.coordinator.jetstream.tails import read_tail
from gpufleet.coordinator.sealing import Keyring
from gpufleet.coordinator.usage.stored import StoredUsage
from gpufleet.edge_agent.core.state import load
from gpufleet.edge_agent.history.open_chunks import OpenChunks
from gpufleet.edge_agent.keeper.protocol import Exec, Task
from gpufleet.edge_agent.keeper_link import sightings_on_disk
from gpufleet.edge_agent.storage.journal import read_table
from gpufleet.schemas.inputs.config import CoordinatorConfig, StreamLimits
from gpufleet.schemas.inputs.request import GpuAsk
from gpufleet.schemas.messages.history import MINUTES, SAMPLES, Chunk
from gpufleet.schemas.messages.link import AttemptStatus, Stamp
from gpufleet.schemas.messages.tails import StoredTail
from gpufleet.schemas.messages.telemetry import Sample
from gpufleet.schemas.messages.uploads import bucket_of
from gpufleet.schemas.records import ArchivedJob, Identity, Instance, Record
from gpufleet.schemas.units import GIB, MIB
from tests.integration.upgrade.saved import FIRST, dropped, fill_etcd, pairs
from tests.support.keys import KEYRING, key_file
from tests.support.leader import Leader
from tests.support.relay import relaying
from tests.support.rig import Agent, Rig
from tests.support.servers import EtcdServer
from tests.support.waiting import finish

KEYS = Keyspace("/gpufleet/")
FLEET = "62936e7bc83a"
IDENTITY = Identity(fleet=FLEET, archive_key="098909c69c8d65e2b1502da6", generation=1, next_job=75)
SAVED_AT = 1798192257.0
UPLOAD = "sha256-9d6e18536b0db68a64198b96a3c74e04df0f166a6809dc92050bf8f1941985ad"
JOBS = {
    2: ("alice", "flaky", "failed"),
    3: ("admin", "sent", "succeeded"),
    4: ("alice", "train", "running"),
    5: ("alice", "late", "running"),
    6: ("alice", "gang", "running"),
    7: ("alice", "grid", "running"),
    8: ("alice", "queued", "pending"),
    9: ("alice", "after", "pending"),
    10: ("bob", "chat", "running"),
}
SEALED_JOBS = dict.fromkeys(range(11, 75), ("carol", "burst", "pending"))
SMALL_STREAMS = StreamLimits(
    **dict.fromkeys(["telemetry_size", "samples_size", "minutes_size", "archive_size", "tails_size"], MIB),
    ledger_size=MIB,
)


async def mirrored(etcd):
    mirror = Mirror(KEYS, KEYRING)
    async for page in etcd.pages(KEYS.root):
        mirror.apply(*page)
    assert mirror.obstacle() is None
    return mirror.state


def jobs_in(state):
    return {job.id: (job.user, job.name, job.state) for job in state.jobs.values()}


# etcd


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    """As a new leader finds it."""

    async def take_over(server):
        etcd = await fill_etcd(server, FIRST)
        lease = await Lease.grant(etcd, 60)
        await EtcdStore(etcd, KEYS, lease, await etcd.create(KEYS.leader, b"new", lease.id), KEYRING).open()
        found = await mirrored(etcd)
        await etcd.close()
        return found

    with EtcdServer(tmp_path_factory.mktemp("etcd")) as server:
        return finish(take_over(server))


def test_every_value_of_every_record_arrives_and_the_sealed_commit_is_finished(state):
    saved = dict(pairs(FIRST / "etcd.jsonl"))
    saved |= {key.decode(): value for key, value in msgpack.unpackb(saved["/gpufleet/staged/00000000"])}
    stored = {key.partition("/records/")[2]: json.loads(v) for key, v in saved.items() if "/records/" in key}
    assert dropped(stored, state.records) == []
    assert Counter(key.partition("/")[0] for key in state.records) == {
        "identity": 1,
        "job": 73,
        "template": 74,
        "instance": 10,
        "machine": 2,
        "removal": 1,
        "pool": 1,
        "alias": 1,
        "account": 1,
        "receipt": 2,
    }
    assert (state.identity, jobs_in(state)) == (IDENTITY, JOBS | SEALED_JOBS)


def test_the_records_say_what_they_said(state):
    assert {
        each.attempt_key: (each.phase, each.machine, each.gpu_indexes, each.exit_code, each.version)
        for each in state.records.values()
        if isinstance(each, Instance)
    } == {
        "2-0.2": ("failed", "gpu2", (), 3, 1),
        "3-0.1": ("succeeded", "gpu2", (), 0, 1),
        "4-0.1": ("running", "gpu1", (0,), None, 1),
        "5-0.1": ("running", "gpu1", (), None, 1),
        "6-0.1": ("running", "gpu1", (1,), None, 1),
        "6-1.1": ("running", "gpu2", (0,), None, 1),
        "7-0.1": ("running", "gpu2", (1,), None, 1),
        "10-0.1": ("stopped", "gpu1", (), 143, 1),
        "10-1.1": ("running", "gpu1", (), None, 1),
        "10-2.1": ("running", "gpu1", (), None, 2),
    }
    train, gang, grid = (state.request(state.jobs[job]) for job in (4, 6, 7))
    assert (train.gpus, train.memory, train.time) == ((GpuAsk("a100|h100", 1),), 2 * GIB, 43200)
    assert train.env == {"A": "é"}
    assert (gang.nodes, state.jobs[6].rendezvous.peers) == (2, {"gpu1": (1,), "gpu2": (0,)})
    assert (grid.grid, grid.max_parallel, grid.vram) == ({"lr": ("0.10", "1e-3")}, 1, 6 * GIB)
    (update,) = state.jobs[10].service.updates
    assert (update.state, update.from_version, update.to_version, update.done) == ("running", 1, 2, 1)
    gpu2 = state.machines["gpu2"]
    assert (gpu2.draining, gpu2.inventory.labels) == (True, {"rack": "b"})
    assert list(gpu2.quarantined) == [gpu2.inventory.gpus[3].uuid]
    assert [(limit.model, limit.count) for limit in state.accounts["alice"].quota] == [("a100", 6)]
    assert (state.pool_settings("default").policy, state.aliases["big"].model) == ("fewest-jobs", "a100|h100")


@pytest.mark.parametrize(
    ("record", "meaning"),
    [
        ({"type": "identity", "fleet": "f", "archive_key": "k"}, {"generation": 1, "next_job": 1}),
        (
            {"type": "job", "id": 1, "name": "n", "user": "u", "submitted_at": 0, "service": {}},
            {"version": 1, "size": 1, "priority": 0, "held": False, "adopted": False, "state": "pending"}
            | {"service": {"next_version": 2, "paused": False}},
        ),
        (
            {"type": "instance", "job": 1, "index": 0},
            {"version": 1, "attempt": 1, "phase": "pending", "retries_used": 0, "restarts": 0, "update": 0}
            | {"ready": False, "simulated": False, "booking": {"vram": 0, "pieces": 0, "memory": 0}},
        ),
        (
            {"type": "template", "job": 1, "request": {}},
            {
                "version": 1,
                "request": {"cpu_mode": "reserve", "priority": 0, "retries": 0, "stop_grace": 10}
                | {"ready_timeout": 900, "span": False, "standing": False, "terminal": False}
                | {"no_queue": False, "on_silence": None, "time": None, "strategy": None},
            },
        ),
    ],
    ids=["identity", "job", "instance", "template"],
)
def test_what_a_record_leaves_out_keeps_its_meaning(record, meaning):
    assert dropped(meaning, decode_record(json.dumps(record))) == []


def test_a_leader_carries_on_from_them(state):
    rig = Rig()
    rig.now, rig.stored = Now(SAVED_AT, 0.0), {key: encode_record(r) for key, r in state.records.items()}
    rig.elect()
    for name, machine in state.machines.items():
        agent = Agent(rig, name, (), 0, 0, machine.incarnation)
        agent.inventory, agent.fleet, agent.stamp = machine.inventory, FLEET, Stamp(1, 0, 0)
        agent.starts_as = AttemptStatus(started_at=SAVED_AT, ready=True)
        for key, each in state.booked_on(name).items():
            running = AttemptStatus(gpus=each.booking.gpus, started_at=each.started_at, ready=each.ready)
            agent.attempts[key] = running
        rig.agents.append(agent)
    rig.beat()
    assert rig.states(4, 5, 6, 7, 8, 9, 11) == ["running"] * 4 + ["pending"] * 2 + ["running"]
    assert rig.call("submit", command=["again"], request_id="r/1")["id"] == "2"

    for job in range(11, 75):
        rig.call("stop", "carol", job=job)
    rig.call("machine-resume", "admin", machine="gpu2")
    for instance in ("4-0", "6", "7-0"):
        rig.exit(instance)
    assert rig.states(4, 6, 7, 8, 9) == ["succeeded", "succeeded", "running", "running", "running"]
    assert rig.agents[1].assignments["7-1.1"].values == {"lr": "1e-3"}
    rig.advance(320, step=4)
    chat = rig.job("chat")
    assert [each["state"] for each in chat["service"]["updates"]] == ["succeeded"]
    assert [(each["version"], each["ready"]) for each in chat["instances"]] == [(2, True)] * 2
    assert rig.submit() == "75"


# JetStream


@pytest.mark.parametrize(
    ("stream", "kind", "count"),
    [
        (streams.TELEMETRY_STREAM, Sample, 4),
        (streams.SAMPLES_STREAM, Chunk, 45),
        (streams.MINUTES_STREAM, Chunk, 4),
        (streams.TAILS_STREAM, StoredTail, 13),
    ],
)
def test_every_value_of_every_message_arrives(stream, kind, count):
    bodies = [body for _, body in pairs(FIRST / f"{stream}.jsonl")]
    opened = [msgspec.msgpack.decode(body, type=kind) for body in bodies]
    assert (dropped(list(map(msgpack.unpackb, bodies)), opened), len(bodies)) == ([], count)


async def check_archive_and_tails(client):
    found = await Archive(client.jetstream(), IDENTITY).recall("alice", "old")
    page, head = (json.loads(body) for _, body in pairs(FIRST / f"{streams.CLEAR_ARCHIVE_STREAM}.jsonl"))
    assert isinstance(found, ArchivedJob)
    assert dropped(head | {"instances": head["instances"] + page}, found) == []
    assert (found.job.id, found.template.request.array, found.counts) == (1, 3, {"succeeded": 3})
    assert [(each.id, each.exit_code) for each in found.instances] == [("1-0", 0), ("1-1", 0), ("1-2", 0)]
    tail = await read_tail(client, ReadTail("", "gpu2", FLEET, "2-0", 2, "stderr"))
    assert (tail.data, tail.offset, tail.ended) == (b"oops\n", 0, True)


async def test_the_messages_are_found_under_their_subjects(nats_server):
    client = await connect(nats_server.coordinator(), "test")
    await streams.ensure_streams(client, SMALL_STREAMS)
    await client.jetstream().add_stream(name=streams.CLEAR_ARCHIVE_STREAM, subjects=["gpufleet.archive.>"])
    machines = {name: await connect(nats_server.machine(name), name) for name in ("gpu1", "gpu2", "gone")}
    async with relaying(client):
        for subject, body in (pair for path in FIRST.glob("GPUFLEET_*.jsonl") for pair in pairs(path)):
            answer = await machines.get(subject.split(".")[2], client).request(subject, body, 10)
            ack = json.loads(answer.data)
            assert "error" not in ack and ack["seq"] > 0

    await check_archive_and_tails(client)
    stored, around = StoredUsage(client), (int(SAVED_AT - 60) * 1000, int(SAVED_AT + 60) * 1000)
    wanted = {"memory": "memory_used"}
    (samples,) = await stored.chunks(SAMPLES, "gpu1", ("instance", FLEET, "4-0"), wanted, *around)
    assert samples.times_ms == [1798192250000 + ms for ms in (3107, 3814, 4815, 5817, 6817)]
    assert samples.columns == {"memory": [1310720] * 5}
    (minutes,) = await stored.chunks(MINUTES, "gpu2", ("instance", FLEET, "1-0"), wanted, *around)
    assert (minutes.times_ms, minutes.columns) == ([1798192200000], {"memory": [3072000]})
    live = []
    await stored.replay("gpu2", 10**6, around[1], live.append)
    assert [(each.seq, [i.id for i in each.instances]) for each in live] == [(11, ["6-1", "7-0"])]
    for each in (client, *machines.values()):
        await close(each)


async def test_the_backup_restores(nats_server, etcd_server):
    config = CoordinatorConfig(
        context=str(nats_server.coordinator_file()),
        etcd=(etcd_server.endpoint,),
        key_file=key_file(etcd_server.folder),
    )
    client, etcd = await connect(nats_server.coordinator(), "test"), Etcd(config.etcd)
    await streams.ensure_streams(client, SMALL_STREAMS)
    done = await restore(config, FIRST / "fleet.backup", force=False)
    assert sorted(outcome[1:3] for outcome in done.streams) == [("restored", n) for n in (2, 2, 4, 13, 45)]
    state = await mirrored(etcd)
    assert (state.identity.fleet, jobs_in(state)) == (FLEET, JOBS)
    assert state.identity.generation > 1
    await check_archive_and_tails(client)
    bucket = bucket_of(IDENTITY.archive_key, "admin")
    upload = await objects.find(client, bucket, UPLOAD)
    assert b"uploaded\n" in (await objects.next_chunk(client, bucket, upload.nuid, 0, 10))[1]
    await close(client)
    await etcd.close()


# The state directory


def test_every_value_of_every_journal_arrives():
    tables = {name: read_table(FIRST / f"agent/{name}.journal") for name in ("agent", "keeper", "exec")}
    assert [(len(table), damaged) for table, damaged in tables.values()] == [(11, 0), (5, 0), (1, 0)]
    state = load(table := tables["agent"][0])
    opened = {f"attempt/{key}": each for key, each in state.attempts.items()}
    opened |= {f"spec/{key}": each for key, each in state.specs.items()} | {"membership": state.membership}
    assert dropped({key: json.loads(value) for key, value in table.items()}, opened) == []
    for name, kind in [("keeper", Task), ("exec", Exec)]:
        for record in map(json.loads, tables[name][0].values()):
            assert dropped(record, vars(kind(**record))) == []

    assert (state.membership.fleet, state.membership.stamp) == (FLEET, (1, 3, 20))
    pids = {"4-0.1": 22677, "5-0.1": 22678, "6-0.1": 22682, "10-1.1": 22687, "10-2.1": 22801}
    assert {key: each.pid for key, each in state.attempts.items() if each.live} == pids
    assert {key: each.pid for key, each in sightings_on_disk(FIRST / "agent").items()} == pids
    assert state.specs[state.attempts["10-2.1"].assignment.spec].env == {"MODE": "fast"}


async def test_an_agent_and_its_keeper_come_up_on_it_as_after_a_reboot(nats_server, tmp_path):
    leader = Leader(nats_server, tmp_path, task_logs_age=1e9)  # however old the checkout is
    shutil.copytree(FIRST / "agent", leader.state_dir)
    async with leader:
        attempts = leader.report.attempts
        endings = {key: (s.ending.cause, s.ending.exit_code) for key, s in attempts.items() if s.ending}
        assert endings == {"4-0.1": ("lost", None), "5-0.1": ("exited", 7), "6-0.1": ("lost", None)}
        assert (leader.report.fleet, attempts.keys() - endings.keys()) == (FLEET, {"10-1.1", "10-2.1"})
        assert await leader.output("4-0.1") == "started\n"
        assert leader.keeper_pid()


def test_history_that_was_never_sent_is_still_there(tmp_path):
    journal = OpenChunks(shutil.copytree(FIRST / "agent/history", tmp_path / "history"), "gpu1", True)
    # A sample without them ends the instances' series, so all that the journal held is sealed.
    journal.add(Sample(machine="gpu1", time=SAVED_AT + 10, seq=1, boot_id="new"))
    chunks = {}
    while batch := journal.spool.oldest():
        journal.spool.remove(batch[0])
        chunks |= {(s, body): msgspec.msgpack.decode(body, type=Chunk) for s, body in batch[1]}
    mine = [(s.split(".")[3], c) for (s, _), c in chunks.items() if c.series == ("instance", FLEET, "4-0")]
    times_ms = {at for tier, chunk in mine if tier == "samples" for at in chunk.table().times_ms}
    assert times_ms >= {1798192250000 + ms for ms in (7819, 8822, 9822, 10822)}
    (minutes,) = (chunk.table() for tier, chunk in mine if tier == "minutes")
    assert (minutes.times_ms, minutes.columns["memory_used"]) == (
        [1798192200000, 1798192260000],
        [1310720] * 2,
    )


def test_the_newest_set_has_every_kind_of_record_and_every_stream():
    newest = max(FIRST.parent.glob("format-*"), key=lambda path: int(path.name.partition("-")[2]))
    keyring = Keyring.load(path) if (path := newest / "fleet.key").exists() else KEYRING
    stored = [value for key, value in pairs(newest / "etcd.jsonl") if "/records/" in key]
    kinds = {type(from_stored(value, keyring)) for value in stored}
    assert kinds == set(Record.__args__)
    assert {path.stem for path in newest.glob("GPUFLEET_*")} == set(streams.STREAMS)
