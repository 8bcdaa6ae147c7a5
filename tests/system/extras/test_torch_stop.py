"""A stop of real PyTorch, with data loaders and under its launchers. `./run test-torch` installs it."""

import pytest

from gpufleet.local.servers import free_port
from tests.support.leader import Leader
from tests.support.pytorch import torch_env
from tests.support.waiting import eventually

TRAINER = """
import os, signal, sys, time
import torch, torch.distributed as dist

def train(_=None):
    terms = []
    signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
    if ranked := "RANK" in os.environ:
        dist.init_process_group("gloo")
    loader = torch.utils.data.DataLoader(range(10**6), num_workers=2, multiprocessing_context=sys.argv[1])
    for step, _ in enumerate(loader):
        if step == 2:
            open(f"ready{os.environ.get('RANK', '')}", "w").close()
        time.sleep(0.1)
        if terms:
            if ranked:
                dist.barrier(dist.new_group())  # needs the launcher's store
                if dist.get_rank():
                    os._exit(143)
            time.sleep(float(sys.argv[2]))
            torch.save(step, "checkpoint")
            print(f"saved after {len(terms)} SIGTERM")
            return

if __name__ == "__main__":
    torch.multiprocessing.spawn(train) if "spawned" in sys.argv else train()
"""


@pytest.mark.parametrize(
    "script, ranks",
    [
        ("python train.py fork 1 | tee log", 1),
        ("python train.py spawn 1", 1),
        ("python train.py forkserver 1", 1),
        ("python train.py fork 1 spawned", 1),
        ("torchrun --standalone --nproc-per-node 2 train.py fork 33 | tee log", 2),
        ("accelerate launch --num_processes 1 train.py fork 1", 1),
        ("accelerate launch --multi_gpu --num_processes 2 --main_process_port {port} train.py fork 33", 2),
    ],
)
async def test_a_trainer_saves_with_the_whole_grace_and_one_sigterm(nats_server, tmp_path, script, ranks):
    (tmp_path / "train.py").write_text(TRAINER)
    async with Leader(nats_server, tmp_path) as leader:
        key = await leader.shell(
            script.format(port=free_port()), workdir=str(tmp_path), env=torch_env(), stop_grace_s=600
        )
        await eventually(lambda: len(list(tmp_path.glob("ready*"))) == ranks, 120)
        await leader.stop(key)
        await eventually(lambda: leader.report.attempts[key].ending, 90)
        assert await leader.output(key) == "saved after 1 SIGTERM\n", await leader.output(
            key, stream="stderr"
        )
        assert (tmp_path / "checkpoint").exists()
