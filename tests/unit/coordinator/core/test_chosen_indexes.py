"""Arrays whose indexes the user chose."""

import random

import msgspec
import pytest

from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.array import indexes_in
from gpufleet.schemas.inputs.reader import Text, read
from gpufleet.schemas.inputs.request import JobRequest


def ids_of(rig, job, **request):
    return [each["id"].partition("-")[2] for each in rig.call("instances", job=job, **request)["items"]]


@pytest.mark.parametrize(
    ("typed", "array", "elements", "parallel"),
    [
        (Text("5"), 5, 5, None),
        (Text("5.0"), 5, 5, None),
        ("5%2", 5, 5, 2),
        ([5], "5-5", 1, None),
        ("0-0", "0-0", 1, None),
        ("7-9, 1,5", "1,5,7-9", 5, None),
        ("1-10:2%4", "1-9:2", 5, 4),
        ("1-9:2,2-8:2", "1-9", 9, None),
        (list(range(0, 600, 3)), "0-597:3", 200, None),
        ("1-500000,999500000-999999999", "1-500000,999500000-999999999", 1_000_000, None),
    ],
)
def test_the_forms_of_an_array(typed, array, elements, parallel):
    request = read(JobRequest, {"array": typed})
    assert (request.array, request.elements, request.max_parallel) == (array, elements, parallel)
    assert read(JobRequest, msgspec.to_builtins(request)) == request


def test_any_list_keeps_exactly_its_indexes():
    chance = random.Random(1)
    for _ in range(500):
        chosen, first = chance.sample(range(30), chance.randint(1, 20)), chance.randrange(32)
        indexes = indexes_in(read(JobRequest, {"array": chosen}).array)
        assert list(indexes.starting_at(first)) == sorted(each for each in chosen if each >= first)


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("1,5,3-7", "5 is given twice"),
        ("0-400000,7", "0-400000 and 7 overlap"),
        ("9-7", "backwards"),
        ("1-9:0", "step of 0"),
        ("1," + "9" * 5000, "too large"),
        ("0-1000000", "1000001 indexes"),
        ("1,,2", "not an index"),
        ([-1], "not an index"),
        ([], "no index"),
        ("1-4%0", "after %"),
        (0, "is a count"),
        (True, "expected"),
    ],
)
def test_a_bad_array_is_refused(typed, problem):
    with pytest.raises(FleetError, match=f"array: .*{problem}"):
        read(JobRequest, {"array": typed})


def test_elements_run_in_order_under_their_own_numbers(rig):
    rig.add()
    job = rig.submit(array="1,5,7-9%1")
    assert (ids_of(rig, job), ids_of(rig, job, cursor="6")) == (list("15789"), list("789"))
    assert "the indexes 1, 5, 7-9" in rig.refusal("stop", job=f"{job}-0").message
    rig.call("stop", job=f"{job}-7")
    rig.exit(f"{job}-1")
    rig.elect()
    rig.beat()
    rig.exit(f"{job}-5", 3)
    assert ids_of(rig, job, placed=True) == list("158")
    for index in (8, 9):
        rig.exit(f"{job}-{index}")
    assert rig.job(job)["counts"] == {"succeeded": 3, "failed": 1, "stopped": 1}
    rig.call("retry", job=f"{job}-5")
    rig.exit(f"{job}-5")
    assert rig.call("wait", job=f"{job}-5")["instance"]["state"] == "succeeded"


def test_a_grid_takes_only_a_count(rig):
    assert "give a count" in rig.refusal("submit", command=["x"], array="1,5", grid={"lr": "1,2"}).message
