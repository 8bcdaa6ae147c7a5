"""torchrun on one machine, and the line that a refusal gives for accelerate, with the real programs."""

import re
import shlex

import pytest

from tests.support.checkout import CHECKOUT
from tests.support.fleet import Fleet, machine
from tests.support.pytorch import torch_env

EXAMPLE = CHECKOUT / "examples" / "torchrun"
ACCELERATED = """
from accelerate import Accelerator
print("rank {0.process_index} of {0.num_processes}".format(Accelerator()))
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), [machine("gpu1"), machine("gpu2")], coordinators=1) as fleet:
        yield fleet


def ranks(output):
    return sorted(re.findall(r"rank (\d+ of \d+)", output))


def test_jobs_on_one_machine_each_get_a_worker_for_each_gpu_unless_a_flag_says_otherwise(fleet):
    options = {"cwd": EXAMPLE, "env": torch_env()}
    commands = [
        ["torchrun", "train.py"],
        ["sh", "-c", "torchrun train.py"],
        ["torchrun", "--nproc-per-node=1", "train.py"],
    ]
    jobs = [
        int(fleet.cli("submit", "--on", "gpu1", "--gpus", "a100:2", "--", *each, **options).stdout)
        for each in commands
    ]
    found = [ranks(fleet.cli("logs", job, "--follow").stdout) for job in jobs]
    assert found == [["0 of 2", "1 of 2"], ["0 of 2", "1 of 2"], ["0 of 1"]]


@pytest.mark.parametrize("gpus", [0, 1])
def test_the_line_that_is_given_for_accelerate_makes_one_run(fleet, tmp_path, gpus):
    # Simulated GPUs have no CUDA, without which Accelerate must be told to use the CPU.
    (tmp_path / "train.py").write_text(ACCELERATED.replace("Accelerator()", f"Accelerator(cpu={gpus > 0})"))
    gang, options = ["run", "--nodes", 2, "--gpus", gpus, "--"], {"cwd": tmp_path, "env": torch_env()}
    refusal = fleet.cli(*gang, "accelerate", "launch", "train.py", check=False, **options)
    line = shlex.split(refusal.stderr.split("`")[1])
    assert ranks(fleet.cli(*gang, *line, **options).stdout) == ["0 of 2", "1 of 2"]
