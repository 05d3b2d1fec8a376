"""Trains with Horovod and Keras until it is killed. Rank 0 logs when each step ends."""

import os
import time
from collections.abc import Callable

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf


def fit(steps: int, after_step: Callable[[], object]) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.keras.utils.set_random_seed(0)
    x = np.random.default_rng(hvd.rank()).random((400, 128), dtype="float32")
    data = tf.data.Dataset.from_tensors((x, x.sum(axis=1))).repeat()
    layer = tf.keras.layers.Dense(128, "tanh")
    hidden = inputs = tf.keras.Input(128)
    for _ in range(15):
        hidden = layer(hidden)
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(hidden))
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1e-5)), "mse")
    timer = tf.keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: after_step())
    model.fit(data, steps_per_epoch=steps, verbose=0, callbacks=[timer])


# A core each, as on separate machines.
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cores[int(os.environ["OMPI_COMM_WORLD_RANK"]) % len(cores)]])
hvd.init()
if __name__ == "__main__":
    with open("steps" if hvd.rank() == 0 else os.devnull, "a", buffering=1) as log:
        fit(1_000_000, lambda: log.write(f"{time.monotonic()}\n"))
