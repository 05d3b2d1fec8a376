"""Prints the mean time of a Horovod Keras step, in milliseconds."""

import time

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

STEPS = 250

hvd.init()
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
x = np.random.default_rng(0).random((12000, 64), dtype="float32")
data = tf.data.Dataset.from_tensors((x, x.sum(axis=1))).repeat()
model = tf.keras.Sequential([tf.keras.layers.Dense(width) for width in (64, 64, 1)])
model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1e-5)), "mse")
model.fit(data, steps_per_epoch=20, verbose=0)
start = time.perf_counter()
model.fit(data, steps_per_epoch=STEPS, verbose=0)
if hvd.rank() == 0:
    print("result", (time.perf_counter() - start) / STEPS * 1000)
