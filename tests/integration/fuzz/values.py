"""Input for any record, made from its type: mostly right, at the edges, or wrong in one place."""

import functools
import json

from hypothesis import strategies as st
from msgspec import inspect

OBJECT = "sha256-" + "0" * 64
ODD_TEXT = [
    *[
        "",
        " ",
        "\0",
        "\n",
        "a\tb",
        "é" * 128,
        "x" * 128,
        "x" * 129,
        "\ud800",
        "😀",
        "²",
        "٣",
        "\N{KELVIN SIGN}",
    ],
    *[
        "*",
        ">",
        "a.b",
        "a/b",
        "..",
        "|",
        ":",
        "-",
        "{",
        "{port}",
        "{index}",
        "%s",
        "\\",
        "(",
        "null",
        "nan",
        "inf",
    ],
    *["0", "-1", "007", "1e9", "9" * 30, "9" * 128, "9" * 5000, "1-", "1-²", "1-" + "9" * 100, "gpu1:²"],
    *["0.001ms", "9" * 20 + "w", "9" * 20 + "P", "0001-01-01T00:00", "9999-12-31T23:59-23:00"],
]
ODD_NUMBERS = [0, -1, 1, 2**31, 2**62 - 1, 2**63, 2**64, 10**400, 0.5, -0.0, 5e-324, 1e-9, 1e18, 1.7e308]
JOBS = [*range(1, 11), "chat", "idle", "paused", "train", "gone", 99]
MODELS = ["a100", "t4", "any", "big", "a100|t4", "big|big", "big|big|big"]
# What the fleet of `test_verbs` has, so that requests get past the lookup of their names.
KNOWN = {
    "job": JOBS,
    "after_ok": JOBS,
    "after_any": JOBS,
    "machine": ["gpu1", "gpu2", "silent"],
    "on": ["gpu1", "gpu2", "silent"],
    "gpu": ["gpu1:0", "gpu2:9"],
    "instance": ["1-0", "2-0", "4-1", "7-0", "7-9"],
    "instances": ["7-0", "7-1", "7-2", "8-0"],
    "user": ["alice", "bob"],
    "name": ["big", "chat", "fresh", OBJECT],
    "model": [*MODELS, "a100|" * 20 + "t4"],
    "model_id": ["llama"],
    "gpus": [1, 2, 8, "a100:0", *MODELS, *(f"{model}:2" for model in MODELS)],
    "pool": ["default", "edge"],
    "cursor": ["1", "7", "gpu1:1", "archive:1", "a1"],
    "request_id": ["used", "new"],
    "ready": ["tcp", "http:/health"],
    "port": ["auto", 20000],
    "workdir": ["/data"],
    "upload": [OBJECT],
    "dataset": [OBJECT],
    "draft": ["0" * 16],
    "image": ["busybox:1"],
    "vram": ["6G", "80G"],
    "memory": ["1G"],
    "since": ["1h", "40d", "2027-01-15T08:00Z"],
    "data": ["", "aGkK", "AAME"],
    "ports": ["20000-20010"],
}

_odd_text = st.sampled_from(ODD_TEXT) | st.text(max_size=8)
anything = st.recursive(
    st.sampled_from([None, True, False, *ODD_NUMBERS]) | _odd_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_odd_text, inner, max_size=3),
    max_leaves=4,
)


def mostly(usual, odd, one_in=5):
    return st.sampled_from([usual] * (one_in - 1) + [odd]).flatmap(lambda chosen: chosen)


@functools.cache
def documents(kind, whole=True, **loose):
    """A few keys of a record; if `whole`, also all that it requires. `loose` types its untyped maps."""
    return _record(inspect.type_info(kind), loose, whole)


def _record(kind, loose, whole=True):
    values = {
        field.encode_name: documents(loose[field.name])
        if field.name in loose
        else mostly(_value(field.type, field.name), anything, 12)
        for field in kind.fields
    }
    required = [field.encode_name for field in kind.fields if field.required and whole]
    keys = st.lists(st.sampled_from(list(values)), max_size=3) if values else st.just([])

    @st.composite
    def document(draw):
        return {key: draw(values[key]) for key in dict.fromkeys(required + draw(keys))}

    return document()


def _value(kind, name):
    match kind:
        case inspect.Metadata() if name not in KNOWN or not isinstance(kind.type, inspect.VarTupleType):
            return _value(kind.type, name)
        case inspect.UnionType():
            return _value(kind.types[0], name)
        case inspect.StructType() if name not in KNOWN:
            return _record(kind, {})
        case inspect.DictType():
            keys = mostly(st.sampled_from(["A", "lr", "rack"]), _odd_text)
            return st.dictionaries(keys, _value(kind.value_type, ""), max_size=2)
        case inspect.VarTupleType():
            return st.lists(_value(kind.item_type, name), min_size=1, max_size=3)
        case _ if name in KNOWN:
            return mostly(st.sampled_from(KNOWN[name]), _odd_text)
    return _scalar(kind)


def _scalar(kind):
    match kind:
        case inspect.IntType() | inspect.FloatType():
            bounds = [bound for bound in (kind.ge, kind.gt, kind.le, kind.lt) if bound is not None]
            return mostly(st.integers(1, 4), st.sampled_from([*bounds, *bounds, *ODD_NUMBERS]), 3)
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.BoolType():
            return st.booleans()
    return mostly(st.sampled_from(["a", "b"]), _odd_text, 3)


def encoded(document):
    return json.dumps(document).encode()


PIECES = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"'#&*!|>%@`:,-?[]{}\\\x1a\x80\xff"),
    *[
        b"\xef\xbb\xbf",
        b"\xff\xfe",
        b"\xc2\x85",
        b"\xe2\x80\xa8",
        b"---\n",
        b"<<: ",
        b"*a",
        b"&a ",
        b"!!set ",
    ],
    *[b'"\\ud800"', b'"\\U7fffffff"', b'"\\0"', b"~", b"null", b"[]", b"{}", b"9" * 5000, b"[" * 20],
]


@st.composite
def spoilt(draw, originals):
    """Bytes with a few places cut out, or written over."""
    data = draw(originals)
    for _ in range(draw(st.integers(1, 3))):
        at, cut = draw(st.integers(0, len(data))), draw(st.sampled_from([0, 0, 1, 5, len(data)]))
        data = data[:at] + draw(st.sampled_from(PIECES) | st.binary(max_size=2)) + data[at + cut :]
    return data
