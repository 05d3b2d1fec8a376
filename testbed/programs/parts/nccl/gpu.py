"""What only a GPU has: a host that runs ahead, long kernels, streams and graphs."""

import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from testbed.programs.parts.common import show
from testbed.programs.parts.loaders.base import device, table
from testbed.programs.parts.marks import feature
from testbed.programs.parts.torch.base import Learner, rank, size


def long_kernel(seconds):
    torch.cuda._sleep(int(seconds * 1.9e9))


@feature(steps=[3, 40])
def host_runs_ahead(steps, pause_s=0):
    """One rank's GPU is behind, while its host issues call after call."""
    total = torch.ones(2, device=device)
    long_kernel(pause_s + 0.05 * rank)
    for _ in range(steps):
        dist.all_reduce(total, dist.ReduceOp.MAX)
        total += rank
    show("ahead", total)


@feature()
def long_kernel_in_a_step(pause_s=0):
    learner = Learner()
    for step, (x, y) in enumerate(DataLoader(table(8, rank), 2)):
        long_kernel(pause_s * (step == 2))
        learner.step(x, y)
    learner.finish()


@feature(way=["stream", "event", "device"])
def side_stream(way, pause_s=0):
    value, side = torch.full([3], float(rank), device=device), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        long_kernel(pause_s)
        dist.all_reduce(value)
    {"stream": side, "event": side.record_event(), "device": torch.cuda}[way].synchronize()
    show("side", value)


@feature(replays=[1, 30])
def captured_graph(replays, pause_s=0):
    value, graph = torch.full([2], float(rank), device=device), torch.cuda.CUDAGraph()
    dist.all_reduce(value)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        dist.all_reduce(value, dist.ReduceOp.MAX)
        value += rank
    for replay in range(replays):
        time.sleep(pause_s * (replay == 0))
        graph.replay()
    show("replayed", value)


@feature(batched=[True, False])
def ring_of_gpus(batched, pause_s=0):
    """NCCL runs a rank's messages in order, so unbatched ones must not all begin with a send."""
    got, mine = torch.zeros(2, device=device), torch.full([2], float(rank), device=device)
    calls = [(dist.isend, mine, (rank + 1) % size), (dist.irecv, got, (rank - 1) % size)]
    dist.barrier()
    time.sleep(pause_s)
    if batched:
        for work in dist.batch_isend_irecv([dist.P2POp(*call) for call in calls]):
            work.wait()
    for start, tensor, peer in [] if batched else calls[:: -1 if rank else 1]:
        start(tensor, peer).wait()
    show("ring", got)


@feature()
def one_gpu_collects(pause_s=0):
    """Rank 0 passes more messages than the others, and collectives follow."""
    value = torch.tensor([float(rank)], device=device)
    time.sleep(pause_s / 2)
    for peer in [] if rank else range(1, size):
        dist.recv(value, peer)
    if rank:
        dist.send(value, 0)
    time.sleep(pause_s)
    dist.all_reduce(value)
    show("collected", value)


@feature()
def shares_of_any_size(pause_s=0):
    """Here the ranks' calls rightly differ in their sizes."""
    mine = torch.full([(rank + 1) * size], float(rank), device=device)
    got = torch.zeros(size * (size + 1) // 2, device=device)
    parts = [torch.zeros(peer + 1, device=device) for peer in range(size)]
    dist.all_to_all_single(got, mine, list(range(1, size + 1)), [rank + 1] * size)
    time.sleep(pause_s)
    dist.all_gather(parts, mine[: rank + 1])
    show("shares", got, *parts)


@feature()
def gloo_beside_nccl(pause_s=0):
    """The ranks take the groups in different orders, which is safe since NCCL does not block."""
    group, on_host, on_gpu = dist.new_group(backend="gloo"), torch.ones(1), torch.ones(1).to(device)
    calls = [(on_gpu, None), (on_host, group)]
    dist.all_reduce(on_gpu)  # Its first call does block, to connect. A barrier might go to Gloo.
    time.sleep(pause_s)
    for tensor, its_group in calls[:: -1 if rank else 1]:
        dist.all_reduce(tensor, group=its_group)
    show("both", on_host, on_gpu)
