"""Rank 0 prints argv[1] megabytes, and then goes on printing. Rank 1 raises when told to."""

import itertools
import sys
import time
from pathlib import Path

from mpi4py import MPI

blocks = int(sys.argv[1]) * 10
if MPI.COMM_WORLD.rank == 1:
    while not Path("fail").exists():
        time.sleep(0.01)
    raise RuntimeError("told to fail")
for block in itertools.count():
    if block == blocks:
        Path("printed").touch()
    if not blocks:
        print("nothing more")
        time.sleep(3600)
    numbers = range(1000 * block, 1000 * (block + 1))
    sys.stdout.write("".join(f"{number:010d}{'.' * 89}\n" for number in numbers))
