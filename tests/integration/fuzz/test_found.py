"""Each fault that the properties have found, as a plain case."""

import json
import math

import msgspec
import pytest

from gpufleet.bus.context import load_context
from gpufleet.client.submission.job_file import load_job_file
from gpufleet.coordinator.etcd.client import Etcd
from gpufleet.coordinator.etcd.keyspace import Keyspace
from gpufleet.coordinator.etcd.lease import Lease
from gpufleet.coordinator.etcd.store import EtcdStore
from gpufleet.edge_agent.history.open_chunks import OpenChunks
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs import files
from gpufleet.schemas.inputs.config import UsersFile
from gpufleet.schemas.inputs.request import GpuAsk, JobRequest
from gpufleet.schemas.messages.history import Chunk
from gpufleet.schemas.messages.telemetry import GpuReading, Sample
from gpufleet.schemas.records import Template
from tests.support.keys import KEYRING
from tests.support.rig import Rig


@pytest.mark.parametrize("verb", ["submit", "service-create"])
def test_aliases_that_spell_out_to_more_than_a_record_holds_are_refused(verb):
    rig = Rig()
    rig.add()
    rig.call("alias-set", "admin", name="big", model="a100|" + "x" * 120)
    refusal = rig.refusal(verb, name="job", command=["true"], gpus="big|h100")
    assert (refusal.code, "130 characters" in refusal.message) == ("too_large", True)
    job = rig.call(verb, name="job", command=["true"], gpus="big|t4")["id"]
    rig.elect()
    assert len(rig.job(job)["request"]["gpus"][0]["model"]) == 128


async def test_a_record_that_no_leader_could_read_is_never_written(etcd_server):
    etcd, keys = Etcd([etcd_server.endpoint]), Keyspace("/test/")
    lease = await Lease.grant(etcd, 60)
    store = EtcdStore(etcd, keys, lease, await etcd.create(keys.leader, b"me", lease.id), KEYRING)
    await store.open()
    template = Template(job=1, request=JobRequest(gpus=(GpuAsk("x" * 129),)))
    with pytest.raises(msgspec.ValidationError):
        await store.commit({template.key: template})
    assert await etcd.get(keys.records + template.key.encode()) is None
    await etcd.close()


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("text", ["😀", "<<", "a\x85b", "a \u2028 b", "\x7f", "\ufffe"], ids=ascii)
def test_a_key_and_a_value_of_a_json_file_stay_as_they_are(text, escaped):
    raw = json.dumps({"env": {text: text}}, ensure_ascii=escaped).encode()
    assert files.parse(raw, "job.json").read(JobRequest).env == {text: text}


@pytest.mark.parametrize("escape", [b"\\U7fffffff", b"\\Uffffffff"])
def test_an_escape_beyond_unicode_is_refused(escape):
    with pytest.raises(FleetError, match=r"job\.yaml: .*single quotes"):
        files.parse(b'name: "%s"' % escape, "job.yaml")


def test_a_nul_in_a_job_files_path_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "job.yaml").write_text('name: a\nworkdir: "~a\\0"')
    with pytest.raises(FleetError, match=r"line 2: .*NUL"):
        load_job_file(path)


@pytest.mark.parametrize("content", ["[" * 100_000, '{"url": "u", "ca": "~a\\u0000"}'], ids=["deep", "NUL"])
def test_a_context_that_cannot_be_one_is_refused(tmp_path, content):
    (path := tmp_path / "context.json").write_text(content)
    with pytest.raises(FleetError, match="is not a nats context"):
        load_context(path)


def sample(time, **more):
    gpus = [GpuReading(index=0, uuid="GPU-0", model="m")]
    return Sample(machine="m", time=time, seq=1, boot_id="b", gpus=gpus, **more)


def spooled_times(journal):
    journal.add(sample(9), flush=True)
    times = {}
    while batch := journal.spool.oldest():
        journal.spool.remove(batch[0])
        for chunk in (msgspec.msgpack.decode(body, type=Chunk) for _, body in batch[1]):
            times.setdefault(chunk.series[0], []).extend(chunk.table().times_ms)
    return times


def test_a_flipped_bit_in_the_snapshot_of_history_costs_one_series(tmp_path):
    OpenChunks(tmp_path, "m", True).add(sample(1))
    (path := tmp_path / "journal").write_bytes(path.read_bytes().replace(b"times_ms", b"timer_ms", 1))
    assert spooled_times(OpenChunks(tmp_path, "m", True)) == {"machine": [9000], "gpu": [1000, 9000]}


@pytest.mark.parametrize("flipped", [math.inf, math.nan, 1e300])
@pytest.mark.parametrize("name", ["journal", "held"])
def test_a_reading_that_a_flipped_bit_made_absurd_costs_one_sample(tmp_path, name, flipped):
    journal = OpenChunks(tmp_path, "m", True)
    for each in (sample(1), sample(2, cpu_utilization=1.5), sample(3)):
        journal.add(each) if name == "journal" else journal.hold(each, 0)
    before, after = map(msgspec.msgpack.encode, (1.5, flipped))
    (path := tmp_path / name).write_bytes(path.read_bytes().replace(before, after))
    journal = OpenChunks(tmp_path, "m", True)
    journal.release({})
    assert spooled_times(journal)["machine"] == [1000, 3000, 9000]


def test_a_key_that_a_job_file_gets_by_merging_has_a_line(tmp_path):
    (path := tmp_path / "job.yaml").write_text("name: a\n<<: {mem: 1K}")
    assert load_job_file(path).data == {"name": "a", "memory": "1K"}
    path.write_text("name: a\n<<: {upload: absent}")
    with pytest.raises(FleetError, match="line 2: upload"):
        load_job_file(path)


def test_a_user_without_a_role_is_named():
    with pytest.raises(FleetError, match=r"line 3: users\.bo: has no value; give one of admin"):
        files.parse(b"users:\n  ana: admin\n  bo:\n", "users.yaml").read(UsersFile)
