"""What each identity may do on the bus, in the shape of nats-server's `permissions` block."""

from gpufleet.bus import subjects as s
from gpufleet.bus.streams import STREAMS, TELEMETRY_STREAM
from gpufleet.schemas.inputs.config import Role

Permissions = dict[str, dict[str, list[str]]]

_REPLAY_TELEMETRY = [
    f"$JS.API.STREAM.INFO.{TELEMETRY_STREAM}",
    f"$JS.API.CONSUMER.CREATE.{TELEMETRY_STREAM}",
    f"$JS.API.CONSUMER.CREATE.{TELEMETRY_STREAM}.>",
    f"$JS.API.CONSUMER.INFO.{TELEMETRY_STREAM}.*",
    f"$JS.FC.{TELEMETRY_STREAM}.>",  # without flow control, an ordered replay stalls part way
]
# In the fleet's account only admins may pull. JetStream answers an empty pull at any reply subject, and if
# that subject is `$JS.API.STREAM.DELETE.<stream>`, it obeys its own answer and deletes the stream.
_PULL_TELEMETRY = f"$JS.API.CONSUMER.MSG.NEXT.{TELEMETRY_STREAM}.*"
READERS_CALLS = [*_REPLAY_TELEMETRY, _PULL_TELEMETRY, f"$JS.ACK.{TELEMETRY_STREAM}.>"]


def for_user(name: str, role: Role) -> Permissions:
    subscribe = [f"{s.user_inbox(name)}.>", f"{s.TELEMETRY}.*"]
    if role == "reader":  # the server checks a subject after its account has mapped it
        return _allow([s.at_replay(call) for call in READERS_CALLS], subscribe)
    publish = [*_REPLAY_TELEMETRY, s.api(name, ">"), f"{s.AGENT}.*.{s.token(name)}.>", "$SRV.>"]
    publish += [f"{s.UPLOAD}.{'*' if role == 'admin' else s.token(name)}.*.C.*"]  # see `bus.files.objects`
    subscribe += [f"{s.EVENT}.>", s.CAPACITY]
    if role == "admin":
        publish.append(_PULL_TELEMETRY)
        subscribe += [f"{s.PLACEMENT}.*", f"{s.REPORT}.*"]
    return _allow(publish, subscribe)


def for_watcher(name: str) -> Permissions:
    """A user who may only list the fleet and hear its telemetry, as the exporter does."""
    listings = [s.api(name, verb) for verb in ("status", "machines", "jobs", "warnings")]
    return _allow(listings, [f"{s.user_inbox(name)}.>", f"{s.TELEMETRY}.*"])


def for_machine(name: str) -> Permissions:
    token = s.token(name)
    permissions = _allow(
        publish=[
            s.report(name),
            s.telemetry(name),
            f"{s.USAGE}.{token}.>",
            f"{s.TAIL}.{token}.>",
            f"{s.USER_INBOX}.>",
            f"{s.HANDOVER}.*.{token}.>",
            f"{s.MACHINE_INBOX}.>",  # to answer a handover; the rest of a reply's subject cannot be guessed
        ],
        subscribe=[
            s.placement(name),
            f"{s.HANDOVER}.{token}.>",
            f"{s.AGENT}.{token}.>",
            f"{s.EVENT}.leader.>",
            f"{s.machine_inbox(name)}.>",
        ],
    )
    # A wildcard cannot match part of a stream's name, so allow all streams and deny all but the buckets.
    permissions["publish"]["allow"].append("$JS.API.STREAM.MSG.GET.*")
    permissions["publish"]["deny"] = [f"$JS.API.STREAM.MSG.GET.{stream}" for stream in STREAMS]
    return permissions


def for_coordinator() -> Permissions:
    return _allow(
        publish=[
            f"{s.PLACEMENT}.*",
            f"{s.EVENT}.>",
            s.CAPACITY,
            f"{s.ARCHIVE}.>",
            f"{s.USAGE}.>",  # this and the next let a restore publish newer history again
            f"{s.TAIL}.>",
            f"{s.UPLOAD}.>",
            f"{s.USER_INBOX}.>",
            "$JS.>",
            f"{s.REPLAY_API}.>",
        ],
        subscribe=[f"{s.API}.>", f"{s.REPORT}.*", "$SRV.>", f"{s.COORDINATOR_INBOX}.>"],
    )


def _allow(publish: list[str], subscribe: list[str]) -> Permissions:
    return {"publish": {"allow": publish}, "subscribe": {"allow": subscribe}}
