"""Trains a classifier of handwritten digits with DistributedDataParallel. It needs scikit-learn's data.

torchrun --standalone --nproc-per-node 2 python/examples/digits.py
allhands run -n 2 -- python python/examples/digits.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import allhands.torch  # noqa: F401 (from PyTorch 2.14 on, torch finds the backend without this)

HELD_OUT, BATCH, STEPS = 300, 128, 150

dist.init_process_group("allhands")
rank, size = dist.get_rank(), dist.get_world_size()
torch.set_num_threads(1)
torch.manual_seed(0)

pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
order = torch.randperm(len(images))
test, train = order[:HELD_OUT], order[HELD_OUT:]

model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(STEPS):
    # All ranks draw the same batch, and each takes its share.
    share = train[torch.randint(len(train), (BATCH,))][rank::size]
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images[share]), labels[share])
    torch.autograd.backward(loss)
    optimizer.step()

with torch.no_grad():
    share = test[rank::size]
    right = (model.module(images[share]).argmax(1) == labels[share]).sum()
dist.all_reduce(right)
if rank == 0:
    print(f"{size} ranks: {right.item()} of {HELD_OUT} unseen digits are right")
dist.destroy_process_group()
