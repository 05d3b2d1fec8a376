"""A loop over `mpi` or `horovod` in which rank 1 does what argv[2] says at step 20."""

import itertools
import os
import re
import signal
import sys
import time
from pathlib import Path

library, fault = sys.argv[1:]
if library == "mpi":
    from mpi4py import MPI

    rank, usual, other = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce, MPI.COMM_WORLD.allgather
else:
    import horovod.tensorflow.keras as hvd
    import numpy as np
    import tensorflow as tf

    hvd.init()
    rank, usual, other = hvd.rank(), hvd.allreduce, hvd.allgather

if fault == "uneven":
    x = np.ones((40 if rank == 1 else 44, 4))
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD()), "mse")
    callbacks = [hvd.callbacks.MetricAverageCallback()]
    if rank == 1:  # The fault is that it runs dry. It never ends a second epoch.
        dry = tf.keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: Path("fault.time").touch())
        callbacks.insert(0, dry)
    model.fit(x, x[:, 0], batch_size=4, epochs=2, verbose=0, callbacks=callbacks)  # uneven
    sys.exit()

for step in itertools.count():
    time.sleep(0.02)
    if step == 20 and (rank == 1 or fault == "all_block"):
        Path("fault.time").touch()
        if fault == "raise":
            raise ValueError("bad record")  # raise
        if fault == "exit":
            sys.exit()  # exit
        if fault == "mismatch":
            other([1.0])  # mismatch
        if fault in ("sleep", "all_block"):
            time.sleep(3600)  # sleep all_block
        if fault == "gil":
            re.match(r"(a+)+b", "a" * 80)  # gil
        if fault in ("stop", "kill"):
            os.kill(os.getpid(), signal.SIGSTOP if fault == "stop" else signal.SIGKILL)  # stop
    usual(1.0)
