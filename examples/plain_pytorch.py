"""Run distributed L-BFGS without Lightning.

Run: torchrun --standalone --nproc-per-node=3 examples/plain_pytorch.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_diabetes

from lightning_qn import LBFGS

dist.init_process_group("gloo")
local_rows = slice(dist.get_rank(), None, dist.get_world_size())
inputs, targets = (torch.from_numpy(array[local_rows]) for array in load_diabetes(return_X_y=True))
model = torch.nn.Linear(10, 1, dtype=torch.float64)
optimizer = LBFGS(model.parameters())


def closure():
    optimizer.zero_grad()
    loss = (model(inputs).squeeze(1) - targets).square().mean()
    loss.backward()
    return loss


while not optimizer.status.finished:
    optimizer.step(closure, weight=len(inputs))  # the ranks' row counts differ
if dist.get_rank() == 0:
    print(f"Mean squared error: {optimizer.status.loss:.6f}")
dist.destroy_process_group()
