"""The example's bare `torchrun`, with real PyTorch on two agents. `./run test-torch` installs it."""

import re

import pytest

from tests.support.checkout import CHECKOUT
from tests.support.fleet import machine
from tests.support.pytorch import torch_env


@pytest.mark.parametrize(
    "gpus, flags, machines",
    [
        ((1, 1), ["--nodes", 2, "--gpus", 1], ["gpu1", "gpu2"]),
        ((2, 1), ["--span", "--gpus", 3], ["gpu1", "gpu1", "gpu2"]),
    ],
    ids=["nodes", "uneven span"],
)
def test_a_bare_torchrun_sums_across_two_machines(make_fleet, gpus, flags, machines):
    fleet = make_fleet([machine("gpu1", gpus[0]), machine("gpu2", gpus[1])], coordinators=1).up()
    options = {"cwd": CHECKOUT / "examples" / "torchrun", "env": torch_env()}
    output = fleet.cli("run", *flags, "--", "torchrun", "train.py", **options).stdout
    lines = re.findall(r"rank (\d+) of (\d+) on (\w+): the sum is (\d+)", output)
    size = len(machines)
    assert sorted((int(rank), int(of), int(total)) for rank, of, _, total in lines) == [
        (rank, size, size * (size + 1) // 2) for rank in range(size)
    ]
    assert sorted(name for _, _, name, _ in lines) == machines
