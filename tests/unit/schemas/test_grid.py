"""A grid's values, from a flag, a file and the wire."""

import msgspec
import pytest

from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs import files
from gpufleet.schemas.inputs.reader import read
from gpufleet.schemas.inputs.request import JobRequest


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("[64,64],[128,128]", ["[64,64]", "[128,128]"]),
        ('(1, [2,3]), {"a": "],", "b": 2}', ["(1, [2,3])", '{"a": "],", "b": 2}']),
        ("\"a, b\", 'c,d',it's,5\"", ["a, b", "c,d", "it's", '5"']),
        ("0..9", list("0123456789")),
        ("-1..1, 7, 08..10", ["-1", "0", "1", "7", "08", "09", "10"]),
        ("'0..9',../a,v1..v2", ["0..9", "../a", "v1..v2"]),
        ([[64, 64], 0.5, "a,b"], ["[64,64]", "0.5", "a,b"]),
    ],
)
def test_values_are_read_as_meant_and_survive_being_read_again(written, values):
    request = read(JobRequest, {"grid": {"k": written}})
    assert list(request.grid["k"]) == values
    assert read(JobRequest, msgspec.to_builtins(request)) == request


def test_a_job_file_takes_ranges_and_lists_of_numbers():
    text = b"grid:\n  a: 0..2\n  b: [0..1, 5]\n  layers: [[64, 64], [128, 1e-3]]\n"
    assert files.parse(text, "job.yaml").read(JobRequest).grid == {
        "a": ("0", "1", "2"),
        "b": ("0", "1", "5"),
        "layers": ("[64,64]", "[128,1e-3]"),
    }


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"k": None}, "grid.k: it has no values"),
        ({"k": "[64,64"}, "grid.k: a ] is missing"),
        ({"k": "64,64]"}, "a ] has no partner"),
        ({"k": '"a,b'}, 'a " has no partner'),
        ({"k": "9..0"}, r"write 0\.\.9"),
        ({"k": "0.1..0.5"}, "not a range of whole numbers"),
        ({"k": "0..10..2"}, "not a range of whole numbers"),
        ({"k": "0..999999999999999"}, "more than 10000 values"),
        ({"k": "0..9999," * 20_000}, "more than 10000 values"),
        ({f"k{number}": "0..9999" for number in range(20_000)}, "multiply to more than"),
    ],
)
def test_what_is_unclear_or_huge_is_refused(grid, message):
    with pytest.raises(FleetError, match=message):
        read(JobRequest, {"grid": grid})
