"""A command's annotations decide the values that its function gets."""

import inspect
import shlex
from pathlib import Path

import pytest

from gpufleet.cli import catalog
from gpufleet.cli.parser import parse
from gpufleet.schemas.errors import BadUsage


def values_of(line):
    return parse(*catalog.find(shlex.split(line)))


@pytest.mark.parametrize("command", catalog.COMMANDS, ids=lambda command: command.name)
def test_the_example_of_each_command_gives_every_parameter_a_value(command):
    example = command.example.partition("&&")[0].partition("<")[0]
    assert values_of(f"{command.name} {example}").keys() == set(
        inspect.signature(command.function()).parameters
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run", {"command": None, "gpus": None, "file": None, "span": False}),
        ("run -it --gpus 1 --gpus=a100 --mem 1G x", {"tty": True, "gpus": ["1", "a100"], "memory": "1G"}),
        ("run -f job.yaml python --gpus 2", {"file": Path("job.yaml"), "command": ["python", "--gpus", "2"]}),
        (
            "service create chat --wait -- x --wait",
            {"name": "chat", "wait": True, "command": ["x", "--wait"]},
        ),
        ("logs 12 -n 0", {"tail": 0, "follow": False}),
        ("priority 12 -5", {"number": "-5"}),
        ("report --by model-id", {"by": "model-id", "sort": "booked", "worst": 5}),
    ],
)
def test_values_have_the_declared_types_and_defaults(line, expected):
    assert values_of(line).items() >= expected.items()


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("logs 12 --tail x", "'x' is not a valid integer;"),
        ("up --coordinators 17", "17 is not in the range"),
        ("report --by colour", "is not one of 'user'"),
        ("user add ana", "Missing option '--output'"),
        ("wait", "Missing argument 'JOB'"),
        ("jobs extra", "extra argument"),
    ],
)
def test_a_mistake_is_named_and_points_to_the_help(line, problem):
    with pytest.raises(BadUsage, match=f"{problem}.* see `gpufleet .* --help`"):
        values_of(line)
