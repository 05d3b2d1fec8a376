"""Trains with Horovod and Keras until it is killed. Rank 0 logs when each step ends."""

import os
import time

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

# A core each, as on separate machines.
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cores[int(os.environ["OMPI_COMM_WORLD_RANK"]) % len(cores)]])
hvd.init()
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
x = np.random.default_rng(0).random((400, 128), dtype="float32")
data = tf.data.Dataset.from_tensors((x, x.sum(axis=1))).repeat()
layer = tf.keras.layers.Dense(128, "tanh")
hidden = inputs = tf.keras.Input(128)
for _ in range(15):
    hidden = layer(hidden)
model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(hidden))
model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1e-5)), "mse")
with open("steps" if hvd.rank() == 0 else os.devnull, "a", buffering=1) as log:
    timer = tf.keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: log.write(f"{time.monotonic()}\n")
    )
    model.fit(data, steps_per_epoch=1_000_000, verbose=0, callbacks=[timer])
