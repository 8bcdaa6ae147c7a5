"""Writes the JSON Schema of every public message and file to `schemas/json/`. Run `./run schemas`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from gpufleet.schemas.inputs import config, files
from gpufleet.schemas.messages import agent_api, api, telemetry, views

FOLDER = Path(__file__).with_name("json")
DIALECT = "https://json-schema.org/draft/2020-12/schema"


def documents() -> dict[str, str]:
    """The text of each file, by its name."""
    written: dict[str, Any] = {
        "file.agent": config.AgentConfig,
        "file.coordinator": config.CoordinatorConfig,
        "file.fleet": config.FleetFile,
        "file.job": files.JobFile,
        "file.users": config.UsersFile,
    }
    given: dict[str, Any] = {
        "error": views.ErrorView,
        "event": views.Event,
        "capacity": views.Capacity,
        "telemetry": telemetry.Sample,
    }
    for service, verbs in [("api", api.VERBS), ("agent", agent_api.VERBS)]:
        for name, verb in verbs.items():
            written[f"{service}.{name}.request"] = verb.request
            given[f"{service}.{name}.reply"] = verb.reply
    schemas = {name: _input_schema(kind) for name, kind in written.items()}
    schemas |= {name: msgspec.json.schema(kind) for name, kind in given.items()}
    return {
        f"{name}.json": json.dumps({"$schema": DIALECT} | schema, indent=2) + "\n"
        for name, schema in schemas.items()
    }


def _input_schema(kind: Any) -> dict[str, Any]:
    """What `reading.read` takes: no unknown key, and the short forms of values."""
    schema = msgspec.json.schema(kind)
    records = {r.cls: r for r in _parts(inspect.type_info(kind)) if isinstance(r, inspect.StructType)}
    for record in records.values():
        definition = schema["$defs"][record.cls.__name__]
        definition["additionalProperties"] = False
        for field in record.fields:
            properties = definition["properties"]
            properties[field.encode_name] = _with_short_forms(properties[field.encode_name], field.type)
    return schema


def _parts(kind: inspect.Type) -> Iterator[inspect.Type]:
    yield kind
    match kind:
        case inspect.Metadata():
            yield from _parts(kind.type)
        case inspect.UnionType():
            yield from _parts(kind.types[0])
        case inspect.VarTupleType() | inspect.ListType():
            yield from _parts(kind.item_type)
        case inspect.DictType():
            yield from _parts(kind.value_type)
        case inspect.StructType():
            for field in kind.fields:
                yield from _parts(field.type)


def _with_short_forms(schema: dict[str, Any], kind: inspect.Type) -> dict[str, Any]:
    """msgspec describes a field only as it is once parsed. `fields.parsed` says what else it may be."""
    if isinstance(kind, inspect.UnionType):
        given, *others = schema["anyOf"]
        return schema | {"anyOf": [_with_short_forms(given, kind.types[0]), *others]}
    if isinstance(kind, inspect.DictType) and "additionalProperties" in schema:
        values = _with_short_forms(schema["additionalProperties"], kind.value_type)
        return schema | {"additionalProperties": values}
    marked = kind if isinstance(kind, inspect.Metadata) else inspect.Metadata(kind)
    forms = (marked.extra_json_schema or {}).get("type", [])
    if forms and "$ref" in schema:
        record = {"$ref": schema["$ref"]}
        return {"anyOf": [record, {"type": [form for form in forms if form != "object"]}]}
    if schema.get("type") != "array":
        return schema | {"type": forms} if forms else schema
    if marked.extra and not forms:
        return schema
    scalars = [form for form in forms if form not in ("array", "object")]
    item = schema["items"]
    if isinstance(marked.type, inspect.VarTupleType) and not forms:
        item = _with_short_forms(item, marked.type.item_type)
    if scalars:
        item = {"anyOf": [item, {"type": scalars}]}
    return {"anyOf": [schema | {"items": item}, item]}


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    current = documents()
    for path in FOLDER.glob("*.json"):
        if path.name not in current:
            path.unlink()
    for name, text in current.items():
        (FOLDER / name).write_text(text)


if __name__ == "__main__":
    main()
