"""Requests, as `reading.read` takes them from the wire and from flags."""

import pytest

from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.reader import Text, read, read_json
from gpufleet.schemas.inputs.request import GpuAsk, JobRequest
from gpufleet.schemas.messages.api import ListJobs, ShowJob
from gpufleet.schemas.units import GIB


@pytest.mark.parametrize(
    ("key", "given", "value"),
    [
        ("gpus", 2, (GpuAsk("any", 2),)),
        ("gpus", "0", ()),
        ("gpus", "a100", (GpuAsk("a100", 1),)),
        ("gpus", "4090:2", (GpuAsk("4090", 2),)),
        ("gpus", {"model": "l4"}, (GpuAsk("l4", 1),)),
        ("gpus", ["3090|4090:1", {"count": 5}], (GpuAsk("3090|4090", 1), GpuAsk("any", 5))),
        ("memory", "16G", 16 * GIB),
        ("memory", 1024, 1024),
        ("stop_grace", "1m", 60),
        ("stop_grace", None, 10),
        ("cpus", Text("0.5"), 0.5),
        ("no_queue", Text("Yes"), True),
        ("name", Text("null"), "null"),
        ("env", {"A": Text("007")}, {"A": "007"}),
    ],
)
def test_short_forms_are_read(key, given, value):
    assert getattr(read(JobRequest, {key: given}), key) == value


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"gpu": 1}, "gpu: unknown key; did you mean 'gpus'"),
        ({"stop-grace": 1}, "did you mean 'stop_grace'"),
        ({"gpus": [{"modl": "a"}]}, r"gpus\[0\].modl: unknown key; did you mean 'model'"),
        ({"gpus": "4090"}, "4090:1"),
        ({"gpus": "0.5"}, "whole count"),
        ({"gpus": "a100:"}, "whole count"),
        ({"gpus": "a100:0"}, "count"),
        ({"gpus": "-1"}, "count"),
        ({"gpus": ":2"}, "not MODEL:COUNT"),
        ({"gpus": "a100|"}, "not a GPU model"),
        ({"gpus": True}, "gpus"),
        ({"memory": Text("16")}, "memory: 16 needs a unit"),
        ({"memory": "0G"}, "memory"),
        ({"cpus": Text("two")}, "cpus: 'two' is not a number"),
        ({"cpus": Text("nan")}, "cpus"),
        ({"cpus": Text("inf")}, "cpus"),
        ({"no_queue": Text("maybe")}, "not true or false"),
        ({"command": "ls -l"}, "must be a list"),
        ({"command": ["sleep", 5]}, r"command\[1\]: expected text"),
        ({"command": ["a\0"]}, "NUL"),
        ({"name": "12"}, "all digits"),
        ({"name": " "}, "not a name"),
        ({"name": "a\x1b[2J"}, "not a name"),
        ({"env": {"A=B": "1"}}, "cannot be the name of a variable"),
        ({"workdir": "here"}, "absolute"),
        ([], "expected object"),
    ],
)
def test_a_bad_request_is_refused_with_its_key(body, message):
    with pytest.raises(FleetError, match=message) as refusal:
        read(JobRequest, body)
    assert refusal.value.code == "invalid_request"


@pytest.mark.parametrize(
    "body", [b"{", b"{'a': 1}", b'{"user": "\xff"}', b'{"user": "\\ud800"}', b"[" * 100_000], ids=range(5)
)
def test_bad_json_is_refused(body):
    with pytest.raises(FleetError, match="not valid JSON"):
        read_json(ListJobs, body)


def test_an_empty_body_is_an_empty_request():
    assert read_json(ListJobs, b" \n") == ListJobs()
    with pytest.raises(FleetError, match="'job' is missing"):
        read_json(ShowJob, b"")


def test_a_job_id_may_be_a_number():
    assert read_json(ShowJob, b'{"job": 12}').job == "12"
