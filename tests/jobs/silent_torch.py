"""A PyTorch loop for `ddp` or `horovod`, with the mistakes that are named after that."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

library, *mistakes = sys.argv[1:]
if library == "ddp":
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
else:
    import horovod.torch as hvd

    hvd.init()
    rank, size = hvd.rank(), hvd.size()

torch.manual_seed(rank)
layers = [torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)]
local = torch.nn.Sequential(*layers, torch.nn.Dropout(0.1 * ("dropout" in mistakes)))
optimizer = torch.optim.SGD(local.parameters(), 0.05, momentum=0.9)
first_epoch = 0
if os.path.exists("saved.pt"):
    state = torch.load("saved.pt")
    local.load_state_dict(state["model"])
    first_epoch = state["epoch"] + 1
first_epoch += rank * ("own_epoch" in mistakes)

model = local
if library == "ddp":
    replica = torch.nn.parallel.DistributedDataParallel(local)
    model = local if "not_averaged" in mistakes else replica
else:
    if "no_broadcast" not in mistakes:
        hvd.broadcast_parameters(local.state_dict(), root_rank=0)
    if "not_averaged" not in mistakes:
        optimizer = hvd.DistributedOptimizer(optimizer, local.named_parameters())
# This comes last, since DistributedOptimizer drops the state of the optimizer that it is given.
if os.path.exists("saved.pt") and "forgets_momentum" not in mistakes:
    optimizer.load_state_dict(state["optimizer"])

x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
data = TensorDataset(x, x.sum(1, True))
sampler = None if "same_data" in mistakes else DistributedSampler(data, size, rank)
for epoch in range(first_epoch, 4):
    if sampler:
        sampler.set_epoch(epoch)
    for step, (inputs, targets) in enumerate(DataLoader(data, 4, sampler=sampler)):
        is_first_attempt = os.environ["RANKGUARD_ATTEMPT"] == "1"
        if (epoch, step, rank) == (2, 9, 1) and "crash" in mistakes and is_first_attempt:
            raise OSError("stale file handle")
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        time.sleep(0.1 * ("saves" in mistakes))
    if (epoch, rank) == (1, size - 1) and "drift" in mistakes:
        local[2].weight.data[0, 5] += 1e-4
    if rank == 0 and "saves" in mistakes:
        state = {"model": local.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, "saving.pt")
        os.replace("saving.pt", "saved.pt")  # The job may be killed at any moment.
