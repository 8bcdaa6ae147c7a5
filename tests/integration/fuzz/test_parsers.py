"""What people type is read as the value that it spells, or refused with a reason."""

import itertools
import json
from datetime import UTC, datetime, timedelta, timezone
from fractions import Fraction

import msgspec
import pytest
import yaml
from hypothesis import strategies as st

from gpufleet import daemon
from gpufleet.bus.context import Context, load_context
from gpufleet.cli import flags
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.inputs import files
from gpufleet.schemas.inputs.config import AgentConfig, CoordinatorConfig, FleetFile, UsersFile
from gpufleet.schemas.inputs.reader import read
from gpufleet.schemas.inputs.request import GpuAsk, JobRequest, grid_values
from gpufleet.schemas.messages.history import parse_moment
from gpufleet.schemas.units import format_duration, format_size, parse_duration, parse_size
from tests.integration.fuzz.effort import for_all
from tests.integration.fuzz.values import KNOWN, ODD_TEXT, documents, encoded, spoilt
from tests.support.checkout import CHECKOUT
from tests.support.requests import asked

EXAMPLES = CHECKOUT / "examples"
SPACE = st.sampled_from(["", " "])
CASE = st.sampled_from([str.lower, str.upper, str.title])
DECIMAL = st.builds(
    "{}{}".format, st.integers(0, 10**6), st.sampled_from(["", ".", ".0", ".5", ".125", ".1"])
)
FRAGMENTS = [*"0159.:-|, TZ+e", "60", "G", "iB", "h", "m", "ms", "a100", "2026-", "\N{KELVIN SIGN}", "²", "٣"]
TYPED = st.sampled_from(ODD_TEXT) | st.lists(st.sampled_from(FRAGMENTS), max_size=7).map("".join)
WORDS = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=6
) | st.sampled_from(
    [
        "no",
        "3.10",
        "007",
        "1e-3",
        "12:00:00",
        "null",
        "~",
        "<<",
        "#",
        "a: b",
        "\x85",
        "\x7f",
        "\u2028",
        "\ufeff",
    ]
)


@for_all(
    50,
    number=DECIMAL,
    power=st.integers(1, 5),
    end=st.sampled_from(["", "b", "i", "ib"]),
    gap=SPACE,
    case=CASE,
)
def test_a_size_is_its_number_times_its_unit(number, power, end, gap, case):
    assert parse_size(f"{gap}{number}{gap}{case(' kmgtp'[power] + end)}") == int(
        Fraction(number) * 1024**power
    )


UNITS = {
    "ms": Fraction(1, 1000),
    "s": 1,
    "min": 60,
    "m": 60,
    "hours": 3600,
    "h": 3600,
    "d": 86400,
    "w": 604800,
}


@for_all(
    50,
    spans=st.lists(st.tuples(DECIMAL, st.sampled_from(list(UNITS))), min_size=1, max_size=4),
    gap=SPACE,
    case=CASE,
)
def test_a_duration_is_the_sum_of_its_spans(spans, gap, case):
    text = case(gap.join(f"{number}{gap}{unit}" for number, unit in spans))
    assert parse_duration(text) == float(sum(Fraction(number) * UNITS[unit] for number, unit in spans))


@for_all(50, seconds=st.integers(0, 10**9), size=st.integers(0, 2**62))
def test_what_is_printed_can_be_typed_back(seconds, size):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=1 / 24)
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
    days, rest = divmod(seconds, 86400)
    assert parse_duration(f"{days}-{timedelta(seconds=rest)}") == seconds


@for_all(30, unix_s=st.integers(10**9, 10**10), minutes=st.integers(-720, 840))
def test_a_time_is_the_same_in_every_zone(unix_s, minutes):
    moment = datetime.fromtimestamp(unix_s, UTC).astimezone(timezone(timedelta(minutes=minutes)))
    assert parse_moment(moment.isoformat()) == unix_s


@for_all(120, text=TYPED)
def test_any_text_is_an_amount_or_is_refused_in_our_words(text):
    for parse in (parse_size, parse_duration, parse_moment):
        try:
            assert parse(text) >= 0
        except ValueError as error:
            assert any(hint in str(error) for hint in ("write", "such as", "as in")), error


@for_all(
    50,
    asks=st.lists(
        st.tuples(st.sampled_from(["4090", "RTX 3090 Ti", "l4|t4", "any"]), st.integers(1, 10**5)), max_size=3
    ),
    gap=SPACE,
)
def test_a_gpu_request_is_the_same_in_each_form(asks, gap):
    short = [f"{gap}{model}{gap}:{gap}{count}" for model, count in asks]
    long = [{"model": model, "count": count} for model, count in asks]
    assert {
        read(JobRequest, {"gpus": short}).gpus,
        read(JobRequest, {"gpus": long}).gpus,
        asked(None, {"gpus": short}, None).request.gpus,
        files.parse("\n".join(["gpus:", *(f"- {m}:{n}" for m, n in asks)]).encode(), "f")
        .read(JobRequest)
        .gpus,
    } == {tuple(GpuAsk(*ask) for ask in asks)}


@for_all(
    50,
    grid=st.dictionaries(
        st.sampled_from(["lr", "seed", "b.c"]),
        st.lists(st.sampled_from(["0.10", "no", "é", "1e-3"]), min_size=1, max_size=3),
        min_size=1,
    ),
    array=st.integers(1, 3),
)
def test_an_array_of_a_grid_has_every_combination_in_order(grid, array):
    typed = {"grid": [f"{key}={', '.join(values)}" for key, values in grid.items()], "array": str(array)}
    request = asked(None, typed, None).request
    combinations = [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]
    assert [grid_values(request.grid, index) for index in range(request.elements)] == combinations * array


def typed_for(flag):
    # A command line holds no NUL, and one that is not UTF-8 is refused before its flags are read.
    text = st.sampled_from([*map(str, KNOWN.get(flag.key, [2])), "a=b"]) | TYPED
    text = text.filter(lambda word: "\0" not in word and "\ud800" not in word)
    words = st.lists(text | text.map("a={}".format), min_size=1, max_size=2) if flag.repeatable else text
    return st.tuples(st.just(flag.key), words if flag.metavar else st.just(True))


def check_it_survives_the_wire(record):
    assert read(type(record), json.loads(msgspec.json.encode(record))) == record


@for_all(120, typed=st.lists(st.one_of(map(typed_for, flags.FLAGS)), min_size=1, max_size=2))
def test_any_flags_make_a_request_or_are_refused(typed):
    try:
        request = asked(["true"], dict(typed), None).request
    except BadUsage as error:
        assert error.message
    else:
        check_it_survives_the_wire(request)


WRITERS = [
    json.dumps,
    lambda document: json.dumps(document, indent="\t", ensure_ascii=False),
    yaml.safe_dump,
    lambda document: yaml.safe_dump(document, allow_unicode=True, default_style='"'),
]


@for_all(
    100,
    words=st.lists(WORDS, min_size=1, max_size=3),
    write=st.sampled_from(WRITERS),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_text_in_a_file_stays_that_text(words, write, line_end, encoding):
    document = {"command": words, "selector": {word: word for word in words}}
    request = files.parse(write(document).replace("\n", line_end).encode(encoding), "f").read(JobRequest)
    assert (list(request.command), request.selector) == (words, document["selector"])


def contents(kind, *examples):
    made = documents(kind).flatmap(
        lambda each: st.sampled_from([encoded(each), yaml.safe_dump(each).encode()])
    )
    merged = documents(kind).map(lambda each: b"<<: " + encoded(each))
    return (
        made
        | merged
        | spoilt(made | st.sampled_from([b"", *((EXAMPLES / name).read_bytes() for name in examples)]))
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "typed.yaml"


@for_all(100, content=contents(files.JobFile, "job.yaml", "vllm.yaml"))
def test_any_job_file_makes_a_request_or_is_refused_by_name(path, content):
    path.write_bytes(content)
    try:
        request = asked(None, {}, path).request
    except (FleetError, BadUsage) as error:
        assert str(path) in error.message
    else:
        check_it_survives_the_wire(request)


@pytest.mark.parametrize("kind", [AgentConfig, CoordinatorConfig, FleetFile, UsersFile, Context])
@for_all(40, data=st.data())
def test_any_other_file_is_read_or_is_refused_by_name(path, kind, data):
    path.write_bytes(data.draw(contents(kind, "fleet.yaml")))
    try:
        record = load_context(path) if kind is Context else files.load(path).read(kind)
    except FleetError as error:
        assert str(path) in error.message
    else:
        check_it_survives_the_wire(record)


@pytest.mark.parametrize("kind", [AgentConfig, CoordinatorConfig])
@for_all(40, data=st.data())
def test_any_variable_is_a_setting_or_is_refused_by_name(kind, data):
    variable = daemon.variable_for("daemon", data.draw(st.sampled_from(kind.__struct_fields__)))
    text = data.draw(TYPED | contents(kind).map(lambda raw: raw.decode(errors="surrogateescape")))
    try:
        settings = daemon.read_settings(kind, "daemon", None, {variable: text})
    except FleetError as error:
        assert variable in error.message
    else:
        check_it_survives_the_wire(settings)
