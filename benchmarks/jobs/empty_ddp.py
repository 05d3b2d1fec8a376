"""Joins the world, wraps a model in DDP, and leaves."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
dist.destroy_process_group()
