"""The example's `srun torchrun`, with real PyTorch on two agents. `./run test-torch` installs it."""

import re
import shutil

from gpufleet.local.servers import free_port
from tests.support.fleet import machine
from tests.support.pytorch import torch_env
from tests.support.slurm import EXAMPLES


def test_a_slurm_script_trains_one_model_on_two_machines(make_fleet, tmp_path):
    fleet = make_fleet([machine("gpu1", 2), machine("gpu2", 2)], coordinators=1).up()
    folder = shutil.copytree(EXAMPLES, tmp_path / "example")
    fleet.cli("run", "two-machines.sbatch", cwd=folder, env=torch_env() | {"PORT_FOR_TORCH": free_port()})
    output = (folder / "slurm-1.out").read_text()
    ranks = sorted(re.findall(r"rank (\d) of 4 on node (\d): loss (\S+) -> (\S+), weights (\S+)", output))
    assert [rank for rank, *_ in ranks] == list("0123"), output
    assert sorted(node for _, node, *_ in ranks) == list("0011")
    assert all(float(last) < float(first) / 10 for _, _, first, last, _ in ranks), output
    assert len({weights for *_, weights in ranks}) == 1
