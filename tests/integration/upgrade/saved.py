"""Reading a set of fixtures that `capture` wrote."""

import base64
import json
from pathlib import Path

import msgspec

from gpufleet.coordinator.etcd.client import Etcd

FIRST = Path(__file__).with_name("format-1")


def pairs(path):
    """The keys or subjects in a file, with their bytes."""
    lines = map(json.loads, path.read_text().splitlines())
    return [(e["name"], e["text"].encode() if "text" in e else base64.b64decode(e["base64"])) for e in lines]


async def fill_etcd(server, folder):
    etcd = Etcd([server.endpoint])
    for key, value in pairs(folder / "etcd.jsonl"):
        await etcd.create(key.encode(), value, 0)
    return etcd


def dropped(stored, opened, path=""):
    """The places in a stored document whose value the record that was made of it lacks."""
    if isinstance(opened, msgspec.Raw):
        opened = msgspec.json.decode(opened)
    if isinstance(stored, str) and isinstance(opened, bytes):
        stored = base64.b64decode(stored)
    if isinstance(stored, list) and isinstance(opened, msgspec.Struct):
        opened = msgspec.structs.astuple(opened)
    if isinstance(stored, dict):
        if isinstance(opened, msgspec.Struct):
            opened = msgspec.structs.asdict(opened) | {"type": opened.__struct_config__.tag}
        inner = (dropped(value, opened.get(key, ...), f"{path}/{key}") for key, value in stored.items())
        return [place for places in inner for place in places] if isinstance(opened, dict) else [path]
    if isinstance(stored, list) and isinstance(opened, list | tuple) and len(stored) == len(opened):
        return dropped(dict(enumerate(stored)), dict(enumerate(opened)), path)
    return [] if stored == opened else [path]
