import inspect
import random
import shlex
import subprocess
import sys
from typing import Annotated

import pytest
import typer

from gpufleet.cli import full_line, plain_line
from gpufleet.cli.catalog import COMMANDS

WORDS = ["12", "0", "007", "1_0", "\uff11", "", " a b ", "x=y", "~/f", "/", "-", "--", "-5", "--no", "-h"]
each_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)


def plainly(command, args):
    return plain_line.read(command.function(), args, command.takes_command)


@each_command
def test_the_example_of_each_command_is_read_without_typer_and_as_typer_reads_it(command):
    args = shlex.split(command.example.partition("&&")[0].partition("<")[0].replace(" -5", " 5"))
    assert plainly(command, args) == full_line.read(command, args)


@each_command
def test_whatever_is_read_without_typer_is_read_as_typer_reads_it(command):
    chance = random.Random(command.name)
    declared = inspect.signature(command.function()).parameters.values()
    options = [plain_line._parameter(each) for each in declared]
    flags = [flag for option in options for flag in option.flags()] or ["--no"]

    def piece():
        flag, word = chance.choice(flags), chance.choice(WORDS)
        return chance.choice([[word], [word], [flag], [flag, word], [f"{flag}={word}"]])

    lines = ([word for _ in range(chance.randrange(6)) for word in piece()] for _ in range(600))
    read = ((args, values) for args in lines if (values := plainly(command, args)) is not None)
    compared = [
        (values, full_line.read(command, args)) for _, (args, values) in zip(range(6), read, strict=False)
    ]
    assert compared
    for ours, theirs in compared:
        assert ours == theirs


def test_an_option_that_does_more_than_hold_a_value_is_left_to_typer():
    def command(name: Annotated[str, typer.Option("--name", envvar="NAME")] = ""):
        pass

    assert plain_line.read(command, [], False) is None


def test_a_listing_loads_neither_pydantic_nor_the_schemas(tmp_path):
    line = [sys.executable, "-X", "importtime", "-m", "gpufleet", "jobs", "--context", tmp_path / "none.json"]
    stderr = subprocess.run(line, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "cannot read the context" in stderr and "nats" in imported
    assert not imported & {
        "pydantic",
        "yaml",
        "rich",
        "gpufleet.schemas.inputs.request",
        "gpufleet.schemas.messages.views",
    }
