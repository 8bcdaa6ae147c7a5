"""Tokens reach their tasks, and are found nowhere else."""

import json
import uuid
import zipfile

import psutil
import pytest

from gpufleet.bus.connection import close, connect
from gpufleet.bus.context import load_context
from gpufleet.bus.streams import ARCHIVE_STREAM
from tests.support.fleet import Fleet
from tests.support.traces import all_messages, files_with
from tests.support.waiting import finish, until

QUICK = {"GPUFLEET_COORDINATOR_ARCHIVE_AFTER": "0s", "GPUFLEET_COORDINATOR_ARCHIVE_SETTLE": "0s"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    env = QUICK | {"GPUFLEET_COORDINATOR_LOG_LEVEL": "debug", "GPUFLEET_AGENT_LOG_LEVEL": "debug"}
    with Fleet(tmp_path_factory.mktemp("fleet"), env=env) as fleet:
        yield fleet


def as_coordinator(fleet, question):
    async def ask():
        client = await connect(load_context(fleet.dir / "coordinators/context.json"), "test")
        try:
            return await question(client.jetstream())
        finally:
            await close(client)

    return finish(ask())


def wait_until_archived(fleet, job):
    async def is_filed(jetstream):
        subjects = (await jetstream.stream_info(ARCHIVE_STREAM, ">")).state.subjects or {}
        return any(".job." in subject and subject.endswith(f".{job}") for subject in subjects)

    until(lambda: as_coordinator(fleet, is_filed), what=f"job {job} to be archived")


def test_tokens_reach_the_task_and_its_retry_and_lie_nowhere_afterwards(fleet, tmp_path):
    inherited, passed, typed, secret = tokens = [uuid.uuid4().hex for _ in range(4)]
    heard = []

    async def listen(connection):
        async def note(message):
            heard.append(message.data.decode(errors="replace"))

        for subject in ("placement.*", "report.*", "event.>", "telemetry.*"):
            await connection.client.subscribe(f"gpufleet.{subject}", cb=note)
        await connection.client.flush()

    def said(*args, **options):
        done = fleet.cli(*args, **options)
        heard.append(done.stdout + done.stderr)
        return done.stdout

    fleet.ask("admin", listen)
    (tmp_path / "token").write_text(f"\ufeff{secret}\r\n")  # as saved on Windows
    with (tmp_path / "token").open() as stdin:
        said("secret", "set", "hf", stdin=stdin)
    flags = ["--env", "PASSED", "--env", f"TYPED={typed}", "--secret", "HF=hf"]
    command = ["sh", "-c", f'echo "$INHERITED $PASSED $TYPED $HF." >> {tmp_path}/got; exit 3']
    shell = {"INHERITED": inherited, "PASSED": passed}
    job = json.loads(said("--json", "submit", *flags, "--", *command, env=shell))["id"]
    wait_until_archived(fleet, job)
    heard.append(json.dumps(fleet.call("retry", {"job": job, "request_id": "again"})))
    heard.append(json.dumps(fleet.wait(job)))
    assert (tmp_path / "got").read_text() == f"{' '.join(tokens)}.\n" * 2

    for words in (["job", job], ["--json", "job", job], ["secret", "list"], ["backup", tmp_path / "saved"]):
        said(*words)
    heard += [json.dumps(fleet.call(verb, {"job": job})) for verb in ("why", "instances", "usage")]
    heard += [json.dumps(fleet.items("jobs", {"all": True})), json.dumps(fleet.call_agent("gpu1", "status"))]
    heard.append(as_coordinator(fleet, all_messages).decode(errors="replace"))
    assert any('"assignments"' in text for text in heard) and "exit 3" in heard[-1]
    assert [text for text in heard if any(token in text for token in tokens)] == []
    with zipfile.ZipFile(tmp_path / "saved") as backup:
        backup.extractall(tmp_path / "unpacked")
    assert files_with(tmp_path / "unpacked", *tokens, (fleet.dir / "fleet.key").read_text().split()[1]) == []
    # The directory has etcd's and JetStream's files, all logs, and the agent's state.
    assert all(path.startswith("machines/gpu1/state/") for path in files_with(fleet.dir, *tokens))
    until(lambda: not files_with(fleet.dir, *tokens), what="the machine to erase the tokens")


def test_a_retry_passes_on_a_new_value_and_hides_it(fleet):
    command = ["sh", "-c", '[ "$TOKEN" = new ] && exec sleep 600']
    job = fleet.json("submit", "--", *command, env={"TOKEN": "old"})["id"]
    assert fleet.wait(job)["state"] == "failed"
    fleet.cli("retry", job, "--env", "TOKEN", env={"TOKEN": "new"})
    fleet.task_pid(job)
    assert fleet.job(job)["request"]["env"]["TOKEN"] == "(hidden)"
    fleet.call("stop", {"job": job})
    assert fleet.wait(job)["state"] == "stopped"


def test_a_key_file_that_is_new_is_said_to_be_unused(fleet, tmp_path):
    assert "no fleet uses that file yet" in fleet.cli("key", "rotate", tmp_path / "fleet.key").stdout


def test_the_key_is_rotated_and_whoever_lacks_it_says_so(fleet, tmp_path):
    path, saved = fleet.dir / "fleet.key", tmp_path / "saved"
    fleet.call("secret-set", {"name": "KEPT", "value": "kept"})
    job = fleet.submit(
        "sh", "-c", f'echo "$A $KEPT" >> {tmp_path}/got; exit 1', env={"A": "a"}, secret="KEPT"
    )
    wait_until_archived(fleet, job)
    old_line, old = path.read_text(), fleet.json("backup", saved)["key"]
    new = fleet.json("key", "rotate", path)["key"]
    until(lambda: fleet.call("status")["key"] == new, what="the new key to be in use")
    new_line = path.read_text().removesuffix(old_line)

    path.write_text(old_line)
    until(lambda: f"fleet key {new}" in (fleet.call("status")["problem"] or ""), what="nobody to lead")
    path.write_text(new_line)
    fleet.leader()
    fleet.call("retry", {"job": job, "request_id": "rotated"})
    fleet.wait(job)
    assert (tmp_path / "got").read_text() == "a kept\n" * 2

    epoch, refused = fleet.call("status")["epoch"], fleet.cli("restore", saved, "--force", check=False)
    assert (refused.returncode, f"needs the fleet key {old}" in refused.stderr) == (1, True)
    assert fleet.call("status")["epoch"] == epoch


@pytest.mark.slow
def test_a_service_restarts_offline_with_its_secret(make_fleet, tmp_path):
    fleet, got = make_fleet().up(), tmp_path / "got"
    fleet.call("secret-set", {"name": "TOKEN", "value": "first"})
    command = ["sh", "-c", f"echo $TOKEN >> {got}; exec sleep 600"]
    job = fleet.call("service-create", {"name": "chat", "command": command, "secret": ["TOKEN"]})["id"]
    pid = fleet.task_pid(job)
    until(lambda: got.exists() and got.read_text())
    fleet.call("secret-set", {"name": "TOKEN", "value": "second"})
    fleet.kill("nats")
    psutil.Process(pid).kill()
    until(lambda: got.read_text() == "first\n" * 2)
    fleet.up()
    fleet.cli("service", "restart", "chat")
    until(lambda: got.read_text().endswith("second\n"))
