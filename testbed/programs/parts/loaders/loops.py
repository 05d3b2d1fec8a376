"""Ways to feed a model from a `DataLoader`."""

import gc
import itertools
import queue
import threading
import time
import traceback
import weakref

import torch
from torch.utils.data import DataLoader, DistributedSampler

from testbed.programs.parts.common import describe, show
from testbed.programs.parts.loaders.base import (
    Buckets,
    Damaged,
    Stream,
    device,
    error_of,
    table,
    tensors,
)
from testbed.programs.parts.marks import core, feature
from testbed.programs.parts.torch.base import Learner, rank, size


@core(
    loader=[
        DataLoader(table(10, rank), 4, shuffle=True),
        DataLoader(table(8, rank), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
        DataLoader(table(8, rank), 2, shuffle=True, num_workers=1),
        DataLoader(table(8, rank), 2, shuffle=True, num_workers=2, persistent_workers=True),
        DataLoader(table(13, 0), 2, sampler=DistributedSampler(range(13), size, rank)),
        DataLoader(table(9, rank), batch_sampler=Buckets(9)),
        DataLoader(table(3, rank), batch_size=None),
        DataLoader(table(4, rank), 4),
        DataLoader(Stream(7, rank), 2),
        DataLoader(Stream(8, rank), 2, num_workers=2, persistent_workers=True),
    ]
)
def train(loader, pause_s=0):
    learner = Learner()
    for epoch in range(2):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        show("losses", [learner.step(x, y).item() for x, y in loader])
        time.sleep(pause_s * (epoch == 0))
    learner.finish()


@feature(place=["in the step", "after the step", "after the epoch"], trains_on_loader=[True, False])
def evaluation_on_one_rank(place, trains_on_loader, pause_s=0):
    learner, held_out = Learner(), DataLoader(table(5, 9), 2)
    data = DataLoader(table(6, rank), 2)

    def evaluate(now):
        if now == place and rank == 0:
            time.sleep(pause_s / 6)
            with torch.no_grad():
                show("held out", [error_of(learner.local, x, y).item() for x, y in held_out])

    for _ in range(2):
        for x, y in data if trains_on_loader else [tensors(2, rank)] * 3:
            evaluate("in the step")
            learner.step(x, y)
            evaluate("after the step")
        evaluate("after the epoch")
    learner.finish()


@feature(trains_on_loader=[True, False], first=[0, 1])
def one_rank_samples_from_an_open_loader(trains_on_loader, first):
    learner, samples = Learner(), iter(DataLoader(table(9, 9)))
    data = DataLoader(table(8, rank), 2) if trains_on_loader else [tensors(2, rank)] * 4
    for step, (x, y) in enumerate(data):
        if rank == 0 and step % 2 == first:
            show("sample", learner.local(next(samples)[0].to(device)))
        learner.step(x, y)
    learner.finish()


@feature(kind=[table, Stream])
def evaluation_on_shards_of_any_size(kind, pause_s=0):
    learner = Learner()
    for _ in range(2):
        for x, y in DataLoader(table(4, rank), 2):
            learner.step(x, y)
        errors = [error_of(learner.local, x, y).item() for x, y in DataLoader(kind(3 * rank, 9))]
        time.sleep(pause_s / 2)
        show("held out", learner.total(sum(errors)))
    learner.finish()


@feature(kind=[table, Stream])
def uneven_loaders_with_a_step_budget(kind, pause_s=0):
    learner, loader = Learner(), DataLoader(kind(4 + 2 * rank, rank), 2)
    endless = (batch for _ in itertools.count() for batch in loader)
    for step, (x, y) in enumerate(itertools.islice(endless, 7)):
        time.sleep(pause_s * (step == 2))
        learner.step(x, y)
    learner.finish()


@feature(kind=[table, Stream], workers=[0, 0, 1])
def breaking_out_early(kind, workers, pause_s=0):
    learner = Learner()
    loader = DataLoader(kind(10, rank), 2, num_workers=workers, persistent_workers=workers > 0)
    for last in (2, 0, 9):
        for step, (x, y) in enumerate(loader):
            learner.step(x, y)
            if step == last:
                break
        time.sleep(pause_s / 3)
    learner.finish()


@feature(kinds=[(table, table), (Stream, table), (Stream, Stream)])
def two_loaders_side_by_side(kinds):
    learner = Learner()
    one, other = DataLoader(kinds[0](8, rank), 2), DataLoader(kinds[1](5, 7), 1)
    for _ in range(2):
        for (x, y), (more_x, more_y) in zip(one, other, strict=False):
            learner.step(torch.cat([x, more_x]), torch.cat([y, more_y]))
    learner.finish()


@feature(kind=[table, Stream], in_thread=[True, False])
def prefetching(kind, in_thread):
    learner, ready = Learner(), queue.Queue(2)
    batches = itertools.chain(iter(DataLoader(kind(12, rank), 2)), [None])

    def fill():
        for batch in batches:
            time.sleep(0.02 * rank)
            ready.put(batch)

    if in_thread:
        threading.Thread(target=fill).start()
    ahead = (batch for batch, _ in itertools.pairwise(batches))
    for x, y in iter(ready.get, None) if in_thread else ahead:
        learner.step(x, y)
    learner.finish()


@feature(workers=[0, 1])
def damaged_batch_is_skipped(workers, pause_s=0):
    learner, batches = (
        Learner(),
        iter(DataLoader(Damaged(*tensors(10, rank)), 2, num_workers=workers)),
    )
    while True:
        try:
            show("loss", learner.step(*next(batches)))
        except StopIteration:
            break
        except OSError as error:
            show(
                describe(error), [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            )
            time.sleep(pause_s)
    learner.finish()


@feature(steps=[1, 9])
def lifetimes_in_a_loop(steps):
    gc.collect()
    gc.disable()
    learner, loader = Learner(), DataLoader(table(6, rank), 2)
    batches = iter(loader)
    for x, y in itertools.islice(batches, steps):
        loss = learner.step(x, y)
    show(type(batches), len(loader), type(loader).__iter__.__qualname__)
    things = (loader, loader.dataset, batches, x, loss, learner.model, learner.local[0].weight)
    references = [weakref.ref(thing) for thing in things]
    del things, learner, loader, batches, x, y, loss
    show("alive", [reference() is not None for reference in references])
    gc.enable()
    gc.collect()
    show("alive after collection", [reference() is not None for reference in references])
