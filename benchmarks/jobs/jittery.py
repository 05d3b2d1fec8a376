"""A healthy job whose ranks pause and compute at random, seeded by argv[1]."""

import random
import sys
import time

from mpi4py import MPI

import rankguard

comm = MPI.COMM_WORLD
shared, own = random.Random(sys.argv[1]), random.Random(f"{sys.argv[1]}/{comm.rank}")
half = comm.Split(comm.rank % 2)


def jitter() -> None:
    # Sometimes longer than the time after which a provable fault would be called.
    end = time.monotonic() + (own.uniform(1, 2) if own.random() < 0.03 else own.uniform(0, 0.02))
    busy = own.random() < 0.5
    while time.monotonic() < end:
        time.sleep(0 if busy else 0.005)


for _ in rankguard.batches(iter(range(8))):
    jitter()
    shared.choice([comm.allreduce, comm.bcast, comm.gather, comm.reduce, half.allgather])(1)
    jitter()
    comm.Ibarrier().Wait()
jitter()
