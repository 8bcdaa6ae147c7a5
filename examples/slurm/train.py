"""Fits a small network with DistributedDataParallel. Each rank has its own data, and all share a model."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS = 100


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(rank := dist.get_rank())
    inputs = torch.randn(256, 4, device=device)
    targets = inputs.sum(dim=1, keepdim=True).abs()
    network = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    weights = sum(each.sum().item() for each in model.parameters())
    # One write, so that the lines of a machine's processes do not mix.
    sys.stdout.write(
        f"rank {rank} of {dist.get_world_size()} on node {os.environ['SLURM_NODEID']}: "
        f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, weights {weights:.6f}\n"
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
