"""A real training run is cut off by its time limit, goes on elsewhere, and its model is fetched."""

import re
import subprocess

from tests.support.fleet import machine
from tests.support.pytorch import torch_env

TRAIN = """
import os, signal, sys, time
import torch

STEPS = 200
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer, first, stopping = torch.optim.Adam(model.parameters()), 0, []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
if os.path.exists("out/checkpoint.pt"):
    first, weights, moments = torch.load("out/checkpoint.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
os.makedirs("out", exist_ok=True)
print(f"from step {first} on {os.environ.get('GPUFLEET_MACHINE')}")
for step in range(first, STEPS):
    # However fast this machine is, the first attempt is halfway when its time is up.
    while step == STEPS // 2 and os.environ.get("GPUFLEET_ATTEMPT") == "1" and not stopping:
        time.sleep(0.05)
    if stopping:
        torch.save((step, model.state_dict(), optimizer.state_dict()), "out/checkpoint.pt")
        print(f"saved at step {step}")
        sys.exit(1)
    batch = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True).sin()).backward()
    optimizer.step()
torch.save(model.state_dict(), "out/model.pt")
"""


def test_training_resumes_on_another_machine_and_gives_the_same_model(make_fleet, tmp_path):
    fleet = make_fleet([machine("gpu1"), machine("gpu2")], coordinators=1).up()
    code, env = tmp_path / "code", torch_env() | {"OMP_NUM_THREADS": "1"}
    code.mkdir()
    (code / "train.py").write_text(TRAIN)
    flags = ("--name", "train", "--upload", ".", "--gpus", 1, "--time", "25s", "--retries", 1)
    ran = fleet.cli("run", *flags, "--", "sh", "-c", "python train.py | tee -a log", cwd=code, env=env)
    starts = re.fullmatch(r"from step 0 on (\w+)\nsaved at step 100\nfrom step 100 on (\w+)\n", ran.stdout)
    assert starts and starts[1] != starts[2], ran.stdout
    assert "time limit" in ran.stderr and "3 files" in ran.stderr

    fleet.cli("fetch", "train", "--into", tmp_path / "fetched")
    assert (tmp_path / "fetched/log").read_text() == ran.stdout
    subprocess.run(["python", "train.py"], cwd=code, env=env, check=True)
    assert (tmp_path / "fetched/out/model.pt").read_bytes() == (code / "out/model.pt").read_bytes()
