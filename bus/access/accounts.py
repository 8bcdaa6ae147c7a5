"""The NATS accounts, which keep readers away from the fleet.

Permissions say where a client may publish, but not where its replies and deliveries go. Only accounts
limit those. So the fleet exports live telemetry, one way, and imports nothing that a reader can reach:

    GPUFLEET ── telemetry ──▶ GPUFLEET_REPLAY, a copy of the stream, with no users
        │                         ▲ consumers       │ deliveries
        └────── telemetry ──▶ an account for each reader, which stores nothing

nats-server 2.10 starts a new account's service imports only at the reload after the one that made it.
Whoever adds a reader must therefore reload it twice.
"""

from collections.abc import Iterable
from typing import Any

from gpufleet.bus import subjects
from gpufleet.bus.access.identities import READERS_CALLS, BusIdentity
from gpufleet.bus.streams import TELEMETRY_STREAM

FLEET = "GPUFLEET"
REPLAY = "GPUFLEET_REPLAY"
LOGIN_TIMEOUT_S = 10

_TELEMETRY = f"{subjects.TELEMETRY}.*"
_LIVE = {"stream": {"account": FLEET, "subject": _TELEMETRY}}
_UPKEEP_CALLS = [f"$JS.API.STREAM.{verb}.{TELEMETRY_STREAM}" for verb in ("CREATE", "UPDATE", "INFO")]


def server_settings(admitted: Iterable[tuple[BusIdentity, str]]) -> dict[str, Any]:
    """The part of nats-server's settings that admits these identities, with these passwords."""
    members, readers = [], {}
    for identity, password in admitted:
        user = {"user": identity.login, "password": password, "permissions": identity.allowed}
        if identity.apart:
            readers[f"GPUFLEET_READER_{identity.inbox.rpartition('.')[2]}"] = _reader(user, identity.inbox)
        else:
            members.append(user)
    fleet = {
        "jetstream": "enabled",
        "users": members,
        "exports": [{"stream": _TELEMETRY}],
        "imports": [_from_replay(call) for call in _UPKEEP_CALLS],
    }
    replay = {
        "jetstream": "enabled",
        "imports": [_LIVE],
        "exports": [
            {"stream": f"{subjects.USER_INBOX}.>"},
            *({"service": call, "response": "stream"} for call in sorted({*READERS_CALLS, *_UPKEEP_CALLS})),
        ],
    }
    return {
        "authorization": {"timeout": LOGIN_TIMEOUT_S},
        "accounts": {FLEET: fleet, REPLAY: replay, **readers},
    }


def _reader(user: dict[str, Any], inbox: str) -> dict[str, Any]:
    deliveries = {"stream": {"account": REPLAY, "subject": f"{inbox}.>"}}
    return {
        "users": [user],
        # Renamed, or the server would also answer each call, with "JetStream is not enabled".
        "mappings": {"$JS.API.>": f"{subjects.REPLAY_API}.>"},
        "imports": [_LIVE, deliveries, *map(_from_replay, READERS_CALLS)],
    }


def _from_replay(call: str) -> dict[str, Any]:
    return {"service": {"account": REPLAY, "subject": call}, "to": subjects.at_replay(call)}
