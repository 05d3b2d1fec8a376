"""Loops that use rankguard's API. argv[1] picks one."""

import sys
import time

from mpi4py import MPI

import rankguard

variant, comm = sys.argv[1], MPI.COMM_WORLD
rank = comm.rank
length = 4 if rank == 1 else 6

if variant in ("sized", "stream"):
    for _epoch in range(2):
        taken = []
        data = range(length) if variant == "sized" else iter(range(length))
        for batch in rankguard.batches(data):  # at: uneven
            print("took", batch)
            taken.append(batch)
        print(f"rank {rank} took {taken}")
if variant == "skips_collective":
    for step in rankguard.batches(range(9)):
        if not (rank == 1 and step == 5):
            comm.allreduce(1)
if variant == "breaks":
    for _epoch in range(2):
        for step in rankguard.batches(range(9)):
            if rank == 1 and step == 5:
                break
if variant == "numbers":
    for step in range(9):
        rankguard.step(number=step + (rank == 2 and step > 3))
if variant == "nan":
    for step in range(9):
        loss = float("nan") if (rank, step) == (2, 5) else 1.0
        comm.allreduce(loss)
        rankguard.step(loss=loss)  # at: nan
if variant == "phase":
    for step in rankguard.batches(range(6)):
        if step == 3 and rank == 0:
            with rankguard.phase("validate"):
                for _ in rankguard.batches(range(2), local=True):
                    time.sleep(2)  # at: phase
            time.sleep(0.5)
if variant == "slow_start":
    for step in rankguard.batches(range(3)):
        time.sleep(7 if (rank, step) == (1, 0) else 0)
        rankguard.step(loss=object())  # it would raise if it were read
if variant == "subgroups":
    half = comm.Split(rank // 2)
    print("steps", sum(1 for _ in rankguard.batches(range(3 + rank // 2), comm=half)))
if variant == "waits":
    start = time.process_time()
    for step in rankguard.batches(range(2)):
        time.sleep(3 if (rank, step) == (1, 0) else 0)
    print("cpu", time.process_time() - start)
