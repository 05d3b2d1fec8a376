"""FSDP, DTensor and torch.compile, whose collectives do not all pass through Python."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import clear_compilation_metrics, counters, get_compilation_metrics
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader

from testbed.programs.parts.common import keep, show
from testbed.programs.parts.loaders.base import (
    device,
    error_of,
    keep_model,
    network,
    table,
    tensors,
)
from testbed.programs.parts.marks import feature
from testbed.programs.parts.torch.base import Learner, rank, size


def descend(model, seed, pause_s):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, (x, y) in enumerate(DataLoader(table(6, seed), 2)):
        time.sleep(pause_s * (step == 1))
        error_of(model, x, y).backward()
        optimizer.step()
        optimizer.zero_grad()


@feature(strategy=[ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP])
def fsdp1(strategy, pause_s=0):
    options = {"device_id": device, "sharding_strategy": strategy}
    inner = FullyShardedDataParallel(nn.Linear(6, 6), **options)
    model = FullyShardedDataParallel(network(inner), **options)
    descend(model, rank, pause_s)
    keep(*(shard.detach() for shard in model.parameters()))


@feature(reshards=[True, False])
def fsdp2(reshards, pause_s=0):
    model, mesh = network(), init_device_mesh(device.type, (size,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh, reshard_after_forward=reshards)
    descend(model, rank, pause_s)
    keep(*(shard.detach().full_tensor() for shard in model.parameters()))


@feature()
def tensor_parallel(pause_s=0):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(), init_device_mesh(device.type, (size,)), plan)
    descend(model, 0, pause_s)
    keep(*(shard.detach().full_tensor() for shard in model.parameters()))


def show_compilation(counts_frames=True):
    breaks, graphs = sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]
    traced = [m for m in get_compilation_metrics() if m.co_name]  # A backward pass has no frame.
    # Bare, it also visits contextlib's frames around DDP's forward pass, and finds nothing there.
    frames = [m.co_name for m in traced if "contextlib" not in m.co_filename]
    show("graph breaks", breaks, "frames", frames * counts_frames, "graphs", graphs)
    counters.clear()
    clear_compilation_metrics()
    torch.compiler.reset()


class Gate(nn.Module):
    """Inside DDP, torch's own layers alone would give the compiler no graph."""

    def forward(self, x):
        return x * torch.sigmoid(x)


@feature(what=["model", "step", "loop"], backend=["eager", "aot_eager"])
def compiled_training(what, backend, pause_s=0):
    learner = Learner(network(Gate()))

    def loop():
        for x, y in DataLoader(table(6, rank), 2):
            learner.step(x, y)

    if what == "model":
        learner.model = torch.compile(learner.model, backend=backend)
    elif what == "step":
        learner.step = torch.compile(learner.step, backend=backend)
    time.sleep(pause_s)
    (torch.compile(loop, backend=backend) if what == "loop" else loop)()
    # An optimizer that has a hook traces an empty frame of its own, which it otherwise skips.
    show_compilation(counts_frames=what == "model")
    learner.finish()


@feature(backend=["eager", "aot_eager"])
def collectives_in_one_graph(backend, pause_s=0):
    @torch.compile(backend=backend, fullgraph=True)
    def mix(x):
        total = x * 2
        dist.all_reduce(total)
        return functional.all_reduce(total + x, "max", dist.group.WORLD) + 1

    for seed in range(2):
        show("mixed", mix(tensors(1, seed + rank)[0].to(device)))
        time.sleep(pause_s / 2)
    show_compilation()


@feature()
def calls_that_break_the_graph():
    @torch.compile(backend="eager")
    def mix(x):
        total = x + 1
        work = dist.all_reduce(total, async_op=True)
        work.wait()
        dist.barrier()
        dist.broadcast(total, 0)
        return total * 2

    show("mixed", mix(tensors(1, rank)[0].to(device)))
    show_compilation()


@feature()
def compiled_backward():
    model = network()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        error_of(model, *tensors(2, rank)).backward()
    dist.all_reduce(model[0].bias.grad)
    show("gradient", model[0].bias.grad)
    show_compilation()
    keep_model(model)
