"""DeepSpeed's ZeRO and its pipelines, with torch's optimizers, so that nothing is compiled."""

import time

import deepspeed
import torch
from deepspeed.pipe import LayerSpec, PipelineModule
from torch import nn
from torch.utils.data import DataLoader

from testbed.programs.parts.common import keep, show
from testbed.programs.parts.loaders.base import error_of, network, table
from testbed.programs.parts.marks import core, feature
from testbed.programs.parts.torch.base import rank


def new_engine(model, stage, micro_batches=1):
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": micro_batches}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000}
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def keep_engine(engine):
    show("steps", engine.global_steps)
    keep(*(getattr(each, "ds_tensor", each).detach() for each in engine.module.parameters()))


def run_engines(engines, batches, pause_s=0):
    for index, (x, y) in enumerate(DataLoader(table(2 * batches, rank), 2)):
        time.sleep(pause_s * (index == 1))
        for engine in engines:
            engine.backward(error_of(engine, x, y))
            engine.step()
    for engine in engines:
        keep_engine(engine)


@core(stage=[0, 1, 2, 3], micro_batches=[1, 2, 3])
def zero(stage, micro_batches, pause_s=0):
    run_engines([new_engine(network(), stage, micro_batches)], 10 * micro_batches, pause_s)


@feature(stage=[1, 2, 3])
def zero_that_resumes(stage, pause_s=0):
    first, second = new_engine(network(), stage), new_engine(network(), stage)
    run_engines([first], 3)
    first.save_checkpoint("saves")
    time.sleep(pause_s)
    second.load_checkpoint("saves")
    run_engines([second], 3)


@feature(stage=[1, 3])
def actor_and_critic(stage, pause_s=0):
    run_engines([new_engine(network(), stage), new_engine(network(), 2)], 10, pause_s)


@feature(stage=[0, 1])
def engine_of_stages(stage, pause_s=0):
    layers = [LayerSpec(nn.Linear, 4, width) for width in (4, 4, 4, 1)]
    engine = new_engine(PipelineModule(layers, 2, loss_fn=nn.MSELoss()), stage, 3)
    batches = iter(DataLoader(table(66, engine.grid.get_data_parallel_id()), 2))
    for step in range(10):
        time.sleep(pause_s * (step == 1))
        engine.train_batch(batches)
    show("evaluated", engine.eval_batch(batches))
    keep_engine(engine)
    deepspeed.utils.groups.mpu = None  # Otherwise the next engine would inherit these stages.
