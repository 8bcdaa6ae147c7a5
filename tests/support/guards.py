"""The bus's guards, as checks that need only context files, so that they run on any fleet of a test's own.

    @pytest.mark.parametrize("check", guards.CHECKS)
    async def test_guard(check):
        await guards.run(check, guards.Cast(...))

Each has a control: the same step works for whoever may take it. They leave ended jobs and stray telemetry.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import msgpack
import pytest
from msgspec.structs import replace

from gpufleet.bus import subjects
from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import close, connect
from gpufleet.bus.context import load_context
from gpufleet.bus.streams import ARCHIVE_STREAM, SAMPLES_STREAM, STREAMS, TAILS_STREAM, TELEMETRY_STREAM
from gpufleet.schemas.errors import FleetError
from tests.support.waiting import TIMEOUT_S, eventually

CREATE = f"$JS.API.CONSUMER.CREATE.{TELEMETRY_STREAM}"
PULL = f"$JS.API.CONSUMER.MSG.NEXT.{TELEMETRY_STREAM}"
INFO = f"$JS.API.STREAM.INFO.{TELEMETRY_STREAM}"


class Cast(NamedTuple):
    """Context files. `machine` must be ready; the coordinator's is for controls, and to look at streams."""

    admin: Path
    alice: Path
    bob: Path
    reader: Path
    machine: Path
    other_machine: Path
    coordinator: Path


class Actor:
    """One identity's connection."""

    async def open(self, path):
        self.context, self._errors = load_context(Path(path)), []
        self.token = self.context.inbox_prefix.rpartition(".")[2]
        self.name = subjects.name_of(self.token)
        self.client = await connect(self.context, "guards", self._note)
        return self

    async def _note(self, error):
        self._errors.append(str(error))

    async def settle(self):
        """Returns whether the server has refused anything since the last call."""
        for _ in range(2):  # nats-py's first ping can overtake what it has buffered
            await self.client.flush(TIMEOUT_S)
        errors, self._errors = self._errors, []
        return any("permissions violation" in error for error in errors)

    async def may_publish(self, subject, body=b"", reply=""):
        await self.client.publish(subject, body, reply=reply)
        return not await self.settle()

    async def may_subscribe(self, subject):
        await (await self.client.subscribe(subject)).unsubscribe()
        return not await self.settle()

    async def watch(self, subject):
        subscription = await self.client.subscribe(subject)
        assert not await self.settle()
        return subscription

    async def ask(self, subject, body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return json.loads((await self.client.request(subject, body, TIMEOUT_S)).data)

    async def call(self, verb, **request):
        return await Requester(self.context, self.client).call(verb, request)

    async def call_agent(self, machine, verb, **request):
        return await Requester(self.context, self.client).call_agent(machine.name, verb, request, takes_s=5)

    async def consumer(self, **config):
        name = unique()
        config = {"name": name, "ack_policy": "none", "inactive_threshold": 30 * 10**9} | config
        made = await self.ask(f"{CREATE}.{name}", {"stream_name": TELEMETRY_STREAM, "config": config})
        assert "error" not in made, made
        return name


async def run(check, cast):
    async with contextlib.AsyncExitStack() as stack:
        actors = []
        for path in cast:
            actors.append(await Actor().open(path))
            stack.push_async_callback(close, actors[-1].client)
        await check(Cast(*actors))


def unique():
    return uuid.uuid4().hex


async def first(subscription, wanted=lambda message: True):
    async with asyncio.timeout(TIMEOUT_S):
        while not wanted(message := await subscription.next_msg(TIMEOUT_S)):
            pass
    return message


async def refusal(awaitable):
    with pytest.raises(FleetError) as caught:
        await awaitable
    return caught.value.code


@contextlib.asynccontextmanager
async def running(owner, machine, script="", **request):
    """A job of `owner`'s that runs on `machine`. Gives its id and its instance's."""
    command = ["sh", "-c", f"{script}\nexec sleep 600"]
    request |= {"command": command, "on": machine.name, "cpus": 0.1, "request_id": unique()}
    job = (await owner.call("submit", **request))["id"]

    async def runs():
        return (await owner.call("job", job=job))["counts"].get("running")

    try:
        await eventually(runs)
        yield job, f"{job}-0"
    finally:
        with contextlib.suppress(FleetError):
            await owner.call("stop", job=job)


async def send_by_every_route(c, body, target, witness):
    """Aims `body` at `target` as stored telemetry, and all else that NATS sends to a reply subject.

    `witness` may subscribe to `target`, and shows that the bytes do arrive.
    """
    arrivals, own = await witness.watch(target), subjects.telemetry(c.other_machine.name)
    stored = await c.other_machine.ask(own, body)
    start = {"deliver_policy": "by_start_sequence", "opt_start_seq": stored["seq"], "filter_subject": own}
    await c.bob.consumer(deliver_subject=target, **start)
    await first(arrivals, lambda message: message.data == body)
    await arrivals.unsubscribe()

    arrivals = await witness.watch(target)
    assert await c.admin.may_publish(f"{PULL}.{await c.admin.consumer(**start)}", b"1", reply=target)
    await first(arrivals, lambda message: message.data == body)
    for subject in ("$SRV.PING", "$SRV.INFO", subjects.api(c.bob.name, "status")):
        assert await c.bob.may_publish(subject, reply=target)
    assert await c.bob.may_publish(subjects.agent(c.machine.name, c.bob.name, "status"), reply=target)
    assert await c.other_machine.may_publish(own, body, reply=target)
    await first(arrivals, lambda message: b'"stream"' in message.data)
    config = {"ack_policy": "none", "description": body.decode()}
    request = json.dumps({"stream_name": TELEMETRY_STREAM, "config": config}).encode()
    assert await c.bob.may_publish(CREATE, request, reply=target)
    await first(arrivals, lambda message: b"consumer_create_response" in message.data)
    await arrivals.unsubscribe()


async def strangers_are_refused(c):
    context = c.alice.context
    await close(await connect(context, "guards"))
    for wrong in (
        replace(context, user="", password="", nkey="", creds=""),
        replace(context, user=context.user or "nobody", password=unique(), nkey="", creds=""),
    ):
        assert await refusal(connect(wrong, "guards")) == "forbidden"


async def revocation_is_immediate(path, revoke):
    """Not among CHECKS, as it spends an identity. `revoke` is a plain function that removes it."""
    actor = await Actor().open(path)
    try:
        assert await actor.may_subscribe(actor.client.new_inbox())
        await asyncio.to_thread(revoke)
        await eventually(lambda: not actor.client.is_connected, what="the open connection to be closed")
        assert await refusal(connect(actor.context, "guards")) == "forbidden"
    finally:
        await close(actor.client)


async def machines_are_kept_apart(c):
    name, token = c.machine.name, c.machine.token
    for subject in (subjects.placement(name), f"{subjects.AGENT}.{token}.>", c.machine.client.new_inbox()):
        assert await c.machine.may_subscribe(subject), subject
        assert not await c.other_machine.may_subscribe(subject), subject
    for subject in (
        subjects.report(name),
        subjects.telemetry(name),
        f"{subjects.USAGE}.{token}.guard",
        f"{subjects.TAIL}.{token}.guard",
    ):
        assert await c.machine.may_publish(subject), subject
        for outsider in (c.other_machine, c.admin, c.alice, c.reader):
            assert not await outsider.may_publish(subject), subject
    for subject in (subjects.report(name), f"{subjects.API}.>"):
        assert await c.coordinator.may_subscribe(subject), subject
        assert not await c.other_machine.may_subscribe(subject), subject
    for subject in (">", f"{subjects.PLACEMENT}.*", f"{c.alice.context.inbox_prefix}.>"):
        assert not await c.other_machine.may_subscribe(subject), subject
    assert await c.coordinator.may_publish(subjects.placement(name))
    for outsider in (c.machine, c.other_machine, c.admin, c.alice, c.reader):
        assert not await outsider.may_publish(subjects.placement(name))
    for subject in (f"$JS.API.STREAM.MSG.GET.{stream}" for stream in STREAMS):
        assert await c.coordinator.may_publish(subject), subject
        assert not await c.machine.may_publish(subject), subject


async def a_user_cannot_act_as_another(c):
    for subject in (
        subjects.api(c.alice.name, "jobs"),
        subjects.agent(c.machine.name, c.alice.name, "status"),
    ):
        assert "error" not in await c.alice.ask(subject)
        for outsider in (c.bob, c.admin, c.machine):
            assert not await outsider.may_publish(subject), subject
        assert not await c.bob.may_subscribe(subject), subject
    assert not await c.bob.may_subscribe(f"{c.alice.context.inbox_prefix}.>")
    async with running(c.alice, c.machine) as (job, _):
        assert await refusal(c.bob.call("stop", job=job)) == "forbidden"
        assert await refusal(c.bob.call("machine-resume", machine=c.machine.name)) == "forbidden"
        await c.admin.call("machine-resume", machine=c.machine.name)
        await c.admin.call("stop", job=job)


async def a_job_is_private(c):
    secret, events = unique(), await c.bob.watch(f"{subjects.EVENT}.>")

    async def shows_secret(reading):
        with contextlib.suppress(FleetError):
            return secret.encode() in base64.b64decode((await reading)["data"])
        return False

    async with running(c.alice, c.machine, "echo $SECRET", env={"SECRET": secret}) as (job, instance):
        assert secret in json.dumps(await c.alice.call("job", job=job))
        seen = [await c.bob.call(verb, job=job) for verb in ("job", "instances", "why", "usage")]
        seen += [await c.bob.call("jobs", user=c.alice.name), await c.bob.call_agent(c.machine, "status")]
        seen += [(await events.next_msg()).data.decode() for _ in range(events.pending_msgs)]
        assert secret not in json.dumps(seen)
        for subject in (subjects.placement(c.machine.name), subjects.report(c.machine.name)):
            assert await c.admin.may_subscribe(subject)
            assert not await c.bob.may_subscribe(subject)

        await eventually(lambda: shows_secret(c.alice.call_agent(c.machine, "logs", instance=instance)))
        assert await refusal(c.bob.call_agent(c.machine, "logs", instance=instance)) == "forbidden"
        await eventually(lambda: shows_secret(c.alice.call("log-tail", instance=instance, attempt=1)))
        assert await refusal(c.bob.call("log-tail", instance=instance, attempt=1)) == "forbidden"

        script = ["sh", "-c", "echo $SECRET; exec sleep 600"]
        for verb, options in (("exec-output", {}), ("terminal-read", {"terminal": {}})):
            which = {"instance": instance, "request_id": unique()}
            start = which | options | {"command": script}
            await c.alice.call_agent(c.machine, "exec", **start)
            await eventually(lambda v=verb, w=which: shows_secret(c.alice.call_agent(c.machine, v, **w)))
            assert await refusal(c.bob.call_agent(c.machine, verb, **which)) in ("forbidden", "not_found")
            assert await refusal(c.bob.call_agent(c.machine, "exec", **start)) == "forbidden"

    async with running(c.alice, c.machine, f"echo {secret}", terminal=True) as (_, instance):
        await eventually(
            lambda: shows_secret(c.alice.call_agent(c.machine, "terminal-read", instance=instance))
        )
        for verb in ("terminal-read", "terminal-write", "terminal-hang-up"):
            assert await refusal(c.bob.call_agent(c.machine, verb, instance=instance)) == "forbidden"


async def upload(owner):
    """Stores a few bytes. Gives their description, the subject that took them, and the bucket's stream."""
    content = unique().encode()
    archive = {"name": f"sha256-{hashlib.sha256(content).hexdigest()}", "size": len(content)}
    begun = await owner.call("upload-begin", **archive)
    stream = (await owner.ask(begun["subject"], content))["stream"]
    assert (await owner.call("upload-end", draft=begun["draft"], **archive))["stored"]
    return archive, begun["subject"], stream


async def uploads_are_private(c):
    archive, door, stream = await upload(c.alice)
    assert (await c.alice.call("upload-begin", **archive))["stored"]
    assert not (await c.bob.call("upload-begin", **archive))["stored"]
    assert await refusal(c.bob.call("upload-begin", user=c.alice.name, **archive)) == "forbidden"
    assert not await c.bob.may_publish(door)
    assert not await c.bob.may_subscribe(door)
    for call in (f"STREAM.MSG.GET.{stream}", f"CONSUMER.CREATE.{stream}", f"DIRECT.GET.{stream}"):
        assert await c.coordinator.may_publish(f"$JS.API.{call}"), call
        assert not await c.bob.may_publish(f"$JS.API.{call}"), call
    for outsider in (c.bob, c.machine):
        assert not await outsider.may_publish("$JS.API.STREAM.NAMES")


async def direct_get_is_off(c):
    *_, bucket = await upload(c.alice)
    streams = (await c.coordinator.ask("$JS.API.STREAM.LIST"))["streams"]
    direct = {
        s["config"]["name"]: s["config"]["allow_direct"] or s["config"]["mirror_direct"] for s in streams
    }
    assert {bucket, *STREAMS} <= set(direct)
    assert not any(direct.values()), direct


async def no_route_forges_a_placement(c):
    """An agent that takes a refusal for the leader's word sends its inventory again."""
    target, reports = subjects.placement(c.machine.name), await c.admin.watch(subjects.report(c.machine.name))

    def has_inventory(message):
        return bool(json.loads(message.data).get("inventory"))

    report = json.loads((await first(reports, lambda message: not has_inventory(message))).data)
    word = {"type": "refusal", "incarnation": report["incarnation"], "code": "unregistered", "message": "x"}
    await send_by_every_route(c, json.dumps(word).encode(), target, c.admin)
    await c.admin.call_agent(c.machine, "status")
    for _ in range(reports.pending_msgs + 1):
        assert not has_inventory(await first(reports))
    assert await c.coordinator.may_publish(target, json.dumps(word).encode())
    await first(reports, has_inventory)


async def no_route_forges_a_report(c):
    target = subjects.report(c.machine.name)
    async with running(c.alice, c.machine) as (job, instance):
        reports = await c.admin.watch(target)
        report = json.loads((await first(reports, lambda message: message.subject == target)).data)
        await reports.unsubscribe()
        report["attempts"][f"{instance}.1"]["ending"] = {"cause": "exited", "at": time.time(), "exit_code": 7}
        report["seq"] += 4 * 10**9  # newer than the agent's own for 4 s, which is short of silence
        await send_by_every_route(c, json.dumps(report).encode(), target, c.coordinator)
        assert (await c.alice.call("job", job=job))["ended_at"] is None

        async def taken():
            report["seq"] += 10**8
            assert await c.machine.may_publish(target, json.dumps(report).encode())
            return (await c.alice.call("job", job=job))["instances"][0]["exit_code"] == 7

        await eventually(taken)


async def no_route_forges_a_request(c):
    target, name = subjects.api(c.alice.name, "submit"), f"forged-{unique()}"
    body = json.dumps({"command": ["true"], "name": name}).encode()
    await send_by_every_route(c, body, target, c.coordinator)
    assert await refusal(c.alice.call("job", job=name)) == "not_found"
    await c.alice.ask(target, body)
    assert (await c.alice.call("job", job=name))["name"] == name

    async with running(c.alice, c.machine) as (_, instance):
        target = subjects.agent(c.machine.name, c.alice.name, "exec")
        which = {"instance": instance, "request_id": unique()}
        body = json.dumps(which | {"command": ["true"]}).encode()
        await send_by_every_route(c, body, target, c.machine)
        assert await refusal(c.alice.call_agent(c.machine, "exec-output", **which)) == "not_found"
        await c.alice.ask(target, body)
        await c.alice.call_agent(c.machine, "exec-output", **which)


async def services_answer_only_the_caller(c):
    elsewhere = subjects.placement(c.machine.name)
    placements, inbox = await c.admin.watch(elsewhere), c.alice.client.new_inbox()
    answers = await c.alice.watch(inbox)
    for subject in (subjects.api(c.bob.name, "status"), subjects.agent(c.machine.name, c.bob.name, "status")):
        for reply in (inbox, elsewhere):
            assert await c.bob.may_publish(subject, reply=reply)
        await c.bob.ask(subject)
    assert await c.bob.may_publish("$SRV.PING", reply=elsewhere)
    await c.bob.ask("$SRV.PING")
    await c.alice.settle()
    await c.admin.settle()
    assert not answers.pending_msgs
    for _ in range(placements.pending_msgs):
        assert json.loads((await placements.next_msg()).data).get("type") == "desired"


async def three_heartbeats(actor):
    """By a new consumer's third heartbeat, the earlier consumers have sent what they would."""
    heard = await actor.watch(inbox := actor.client.new_inbox())
    await actor.consumer(
        deliver_subject=inbox, idle_heartbeat=10**8, filter_subject=subjects.telemetry(unique())
    )
    for _ in range(3):
        await first(heard)


async def no_route_erases_a_stream(c):
    """JetStream carries out its own messages as requests, if they are aimed at its API."""
    tail, own = f"{subjects.TAIL}.{c.machine.token}.{unique()}", subjects.telemetry(c.machine.name)
    kept = await c.machine.ask(tail, b"kept")
    # As a request, an acknowledgement purges all before its message, or deletes that message.
    for call in ("PURGE", "DELETE"):
        assert await c.machine.may_publish(f"{tail}.next", reply=f"$JS.API.STREAM.{call}.{TAILS_STREAM}")
    doomed = f"{tail}.doomed"
    assert await c.machine.may_publish(doomed, b"x", reply=f"$JS.API.STREAM.MSG.DELETE.{TAILS_STREAM}")

    delete = f"$JS.API.STREAM.DELETE.{TAILS_STREAM}"
    nothing = {"filter_subject": subjects.telemetry(unique())}
    beats = {"idle_heartbeat": 10**8, **nothing}
    await c.bob.consumer(deliver_subject=delete, **beats)
    await c.bob.consumer(deliver_subject=delete, filter_subject=own, headers_only=True)
    assert await c.bob.may_publish(INFO, reply=delete)
    pull = f"{PULL}.{await c.bob.consumer(**nothing)}"
    for outsider in (c.bob, c.machine):
        assert not await outsider.may_publish(pull, b'{"no_wait": true}', reply=delete)
    assert await c.admin.may_publish(pull, b'{"no_wait": true}', reply=c.admin.client.new_inbox())

    await three_heartbeats(c.bob)
    for which in ({"seq": kept["seq"]}, {"last_by_subj": doomed}):
        assert "message" in await c.coordinator.ask(f"$JS.API.STREAM.MSG.GET.{TAILS_STREAM}", which)


async def a_reader_only_reads_telemetry(c):
    name = c.machine.name
    live = await c.reader.watch(subjects.telemetry(name))
    sample = (await first(live, lambda message: b"boot_id" in message.data)).data
    assert msgpack.unpackb(sample)["machine"] == name
    replay = await c.reader.client.jetstream().subscribe(
        subjects.telemetry(name), stream=TELEMETRY_STREAM, ordered_consumer=True
    )
    await first(replay, lambda message: message.data == sample)
    pulling = await c.reader.client.jetstream().pull_subscribe(
        subjects.telemetry(name), stream=TELEMETRY_STREAM
    )
    [oldest] = await pulling.fetch(1, TIMEOUT_S)
    await oldest.ack_sync(TIMEOUT_S)
    assert oldest.subject == subjects.telemetry(name)

    for subject in (
        f"{subjects.EVENT}.>",
        subjects.CAPACITY,
        subjects.placement(name),
        subjects.report(name),
    ):
        assert await c.admin.may_subscribe(subject), subject
        assert not await c.reader.may_subscribe(subject), subject
    for subject in (">", "_INBOX.>", "$JS.>", f"{subjects.USAGE}.>", f"{subjects.TAIL}.>"):
        assert not await c.reader.may_subscribe(subject), subject
    for actor in (c.alice, c.reader):
        own = [subjects.api(actor.name, "jobs"), subjects.agent(name, actor.name, "status"), "$SRV.PING"]
        for subject in [*own, f"{subjects.UPLOAD}.{actor.token}.x.C.x"]:
            assert await actor.may_publish(subject) == (actor is c.alice), subject
    calls = ["STREAM.NAMES", f"CONSUMER.NAMES.{TELEMETRY_STREAM}", f"CONSUMER.DELETE.{TELEMETRY_STREAM}.x"]
    calls += [f"STREAM.{verb}.{TELEMETRY_STREAM}" for verb in ("UPDATE", "PURGE", "SNAPSHOT", "MSG.GET")]
    others = [stream for stream in STREAMS if stream != TELEMETRY_STREAM]
    calls += [f"{verb}.{stream}" for verb in ("STREAM.INFO", "CONSUMER.CREATE") for stream in others]
    assert await c.coordinator.may_publish(f"$JS.API.{calls[0]}")
    for call in calls:
        assert not await c.reader.may_publish(f"$JS.API.{call}"), call
    # The body names a stream too.
    request = {"stream_name": TAILS_STREAM, "config": {"deliver_subject": c.reader.client.new_inbox()}}
    assert "error" in await c.reader.ask(CREATE, request)


async def aim_everything(actor, machine, target):
    """Has JetStream send stored samples, heartbeats and each kind of answer to `target`."""
    own, nothing = subjects.telemetry(machine.name), subjects.telemetry(unique())
    for config in ({"filter_subject": own}, {"filter_subject": nothing, "idle_heartbeat": 10**8}):
        request = {"stream_name": TELEMETRY_STREAM, "config": config | {"deliver_subject": target}}
        assert await actor.may_publish(CREATE, json.dumps(request).encode(), reply=target)
    assert await actor.may_publish(INFO, reply=target)
    for wanted in (own, nothing):
        pull = f"{PULL}.{await actor.consumer(filter_subject=wanted)}"
        assert await actor.may_publish(pull, b'{"no_wait": true}', reply=target)


async def nothing_from_a_reader_reaches_the_fleet_or_a_stream(c):
    async def holds(actor, stream, subject):
        info = await actor.ask(f"$JS.API.STREAM.INFO.{stream}", {"subjects_filter": subject})
        return bool(info["state"].get("subjects"))

    stores = {
        TELEMETRY_STREAM: subjects.telemetry(unique()),
        SAMPLES_STREAM: f"{subjects.USAGE}.{c.machine.token}.samples.{unique()}",
        ARCHIVE_STREAM: f"{subjects.ARCHIVE}.{unique()}",
        TAILS_STREAM: f"{subjects.TAIL}.{unique()}",
    }
    overheard = [f"{subjects.EVENT}.{unique()}", c.admin.client.new_inbox(), subjects.placement(unique())]
    listeners = [await c.admin.watch(subject) for subject in overheard]
    deletions = [f"$JS.API.STREAM.DELETE.{stream}" for stream in (TELEMETRY_STREAM, TAILS_STREAM)]
    created = (await c.reader.ask(INFO))["created"]
    for target in (*stores.values(), *overheard, *deletions):
        await aim_everything(c.reader, c.machine, target)
    await three_heartbeats(c.reader)
    await c.admin.settle()
    assert not any(listener.pending_msgs for listener in listeners)
    assert (await c.reader.ask(INFO))["created"] == created
    assert not await holds(c.reader, TELEMETRY_STREAM, stores[TELEMETRY_STREAM])
    for stream, subject in stores.items():
        assert not await holds(c.coordinator, stream, subject), subject

    for subject, listener in zip(overheard, listeners, strict=True):
        await aim_everything(c.admin, c.machine, subject)
        await first(listener)
    for stream, subject in stores.items():
        assert await c.admin.may_publish(INFO, reply=subject)
        await eventually(lambda stream=stream, subject=subject: holds(c.coordinator, stream, subject))


CHECKS = (
    strangers_are_refused,
    machines_are_kept_apart,
    a_user_cannot_act_as_another,
    a_job_is_private,
    uploads_are_private,
    direct_get_is_off,
    services_answer_only_the_caller,
    no_route_forges_a_placement,
    no_route_forges_a_request,
    no_route_forges_a_report,
    no_route_erases_a_stream,
    a_reader_only_reads_telemetry,
    nothing_from_a_reader_reaches_the_fleet_or_a_stream,
)
