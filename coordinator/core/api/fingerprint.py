"""Tells a repeat of a request from another request with the same `request_id`."""

import hashlib
from typing import Any

import msgspec

# A repeat may come from another shell, so these fields and the inherited variables are left out.
_OF_THE_SHELL = ("inherited", "umask", "ulimits")


def fingerprint(request: msgspec.Struct) -> str:
    keys = _essence(msgspec.to_builtins(request))
    if "changes" in keys:
        keys["changes"] = _essence(keys["changes"])
    return hashlib.sha256(msgspec.json.encode(keys, order="deterministic")).hexdigest()[:32]


def _essence(keys: dict[str, Any]) -> dict[str, Any]:
    """`changes` have not been checked yet, so their values may be of any type."""
    kept = {key: value for key, value in keys.items() if key not in _OF_THE_SHELL}
    if isinstance(env := keys.get("env", {}), dict) and isinstance(
        names := keys.get("inherited", ()), list | tuple
    ):
        inherited = set(map(str, names))
        kept["env"] = {name: value for name, value in env.items() if name not in inherited}
    if isinstance(keys.get("grid"), dict):
        kept["grid"] = list(keys["grid"].items())  # the order of its keys numbers the elements
    return kept
