"""Gradient descent with checkpoints. It injects this attempt's fault from `faults.json`."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import rankguard

STEP_S, SAVE_EVERY = 0.03, 10

comm, attempt = MPI.COMM_WORLD, int(os.environ["RANKGUARD_ATTEMPT"])
steps, schedule = int(sys.argv[1]), json.loads(Path("faults.json").read_text())
fault = schedule[attempt - 1] if attempt <= len(schedule) else {"ranks": []}


def inject(step: int, saving: bool) -> None:
    if (
        comm.rank not in fault["ranks"]
        or step != fault["step"]
        or saving != (fault["kind"] == "kill_in_save")
    ):
        return
    if fault["kind"] in ("cut_link", "kill_agent"):
        Path(f"inject-{attempt}").touch()  # the harness does these
    elif fault["kind"] == "raise":
        raise RuntimeError("injected")
    elif fault["kind"] != "hang":
        os.kill(os.getpid(), signal.SIGSTOP if fault["kind"] == "stop" else signal.SIGKILL)
    time.sleep(3600)


saved = rankguard.latest_checkpoint()
first = int((saved / "step").read_text()) if saved else 0
weights = np.load(saved / f"{comm.rank}.npy") if saved else np.zeros(16)
for step in rankguard.batches(range(first, steps)):
    inject(step, saving=False)
    time.sleep(STEP_S)
    x = np.random.default_rng([step, comm.rank]).normal(size=(32, 16))
    weights -= 0.001 * comm.allreduce(x.T @ (x @ weights - np.sin(x.sum(axis=1))))
    if (step + 1) % SAVE_EVERY == 0:
        with rankguard.checkpoint(step + 1) as folder:
            (folder / "step").write_text(str(step + 1))
            inject(step, saving=True)
            np.save(folder / f"{comm.rank}.npy", weights)
if comm.rank == 0:
    print("result", json.dumps(hashlib.sha256(weights.tobytes()).hexdigest()))
