"""Who may connect to the bus: each one's login and inbox, and what it may publish and read."""

import secrets
from typing import NamedTuple

from gpufleet.bus import subjects as s
from gpufleet.bus.context import Context
from gpufleet.bus.streams import CLEAR_ARCHIVE_STREAM, STREAMS, TELEMETRY_STREAM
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


def new_password() -> str:
    return secrets.token_hex(24)


class BusIdentity(NamedTuple):
    # `coordinator[.<token>]`, `machine.<token>` or `user.<token>`. So a user and a machine may share a name,
    # and no name needs quoting in nats-server's file.
    login: str
    inbox: str
    allowed: Permissions  # in the shape of nats-server's `permissions` block
    apart: bool = False  # whether it gets an account of its own; see accounts.py

    def context(self, url: str, password: str, ca: str = "") -> Context:
        return Context(url=url, user=self.login, password=password, inbox_prefix=self.inbox, ca=ca)


def user(name: str, role: Role) -> BusIdentity:
    login, inbox = f"user.{s.token(name)}", s.user_inbox(name)
    subscribe = [f"{inbox}.>", f"{s.TELEMETRY}.*"]
    if role == "reader":  # the server checks a subject after its account has mapped it
        return BusIdentity(login, inbox, _allow(list(map(s.at_replay, READERS_CALLS)), subscribe), apart=True)
    publish = [*_REPLAY_TELEMETRY, s.api(name, ">"), f"{s.AGENT}.*.{s.token(name)}.>", "$SRV.>"]
    publish += [f"{s.UPLOAD}.{'*' if role == 'admin' else s.token(name)}.*.C.*"]  # see `bus.files.objects`
    subscribe += [f"{s.EVENT}.>", s.CAPACITY]
    if role == "admin":
        publish.append(_PULL_TELEMETRY)
        subscribe += [f"{s.PLACEMENT}.*", f"{s.REPORT}.*"]
    return BusIdentity(login, inbox, _allow(publish, subscribe))


def watcher(name: str) -> BusIdentity:
    """A user who may only list the fleet and hear its telemetry, as the exporter does."""
    listings = [s.api(name, verb) for verb in ("status", "machines", "jobs", "warnings")]
    allowed = _allow(listings, [f"{s.user_inbox(name)}.>", f"{s.TELEMETRY}.*"])
    return user(name, "user")._replace(allowed=allowed)


def machine(name: str) -> BusIdentity:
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
            s.spec(name),
            f"{s.HANDOVER}.{token}.>",
            f"{s.AGENT}.{token}.>",
            f"{s.EVENT}.leader.>",
            f"{s.machine_inbox(name)}.>",
        ],
    )
    # A wildcard cannot match part of a stream's name, so allow all streams and deny all but the buckets.
    permissions["publish"]["allow"].append("$JS.API.STREAM.MSG.GET.*")
    permissions["publish"]["deny"] = [
        f"$JS.API.STREAM.MSG.GET.{stream}" for stream in (*STREAMS, CLEAR_ARCHIVE_STREAM)
    ]
    return BusIdentity(f"machine.{token}", s.machine_inbox(name), permissions)


def coordinator(name: str | None = None) -> BusIdentity:
    login = "coordinator" if name is None else f"coordinator.{s.token(name)}"
    permissions = _allow(
        publish=[
            f"{s.PLACEMENT}.*",
            f"{s.SPEC}.*",
            f"{s.EVENT}.>",
            s.CAPACITY,
            f"{s.ARCHIVE}.>",
            f"{s.LEDGER}.>",
            f"{s.CLEAR_ARCHIVE}.>",
            f"{s.USAGE}.>",  # this and the next let a restore publish newer history again
            f"{s.TAIL}.>",
            f"{s.UPLOAD}.>",
            f"{s.USER_INBOX}.>",
            "$JS.>",
            f"{s.REPLAY_API}.>",
        ],
        subscribe=[f"{s.API}.>", f"{s.REPORT}.*", "$SRV.>", f"{s.COORDINATOR_INBOX}.>"],
    )
    return BusIdentity(login, s.COORDINATOR_INBOX, permissions)


def _allow(publish: list[str], subscribe: list[str]) -> Permissions:
    return {"publish": {"allow": publish}, "subscribe": {"allow": subscribe}}
