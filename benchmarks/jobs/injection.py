"""Makes the faults in `faults.json` happen, each in the first attempt that reaches its step."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

SAVE_EVERY = 10
STEPS = int(sys.argv[1])

_RANK, _ATTEMPT = int(os.environ["RANKGUARD_RANK"]), os.environ["RANKGUARD_ATTEMPT"]
_FAULTS = {fault["step"]: fault for fault in json.loads(Path("faults.json").read_text())}
_STEP_S = 0.01 if _FAULTS else 0


def _is_due(step: int, saving: bool) -> bool:
    fault = _FAULTS.get(step)
    if fault is None or _RANK not in fault["ranks"] or saving != (fault["kind"] == "kill_in_save"):
        return False
    mark = Path(f"marks/{step}")
    try:
        mark.symlink_to(_ATTEMPT)  # This is atomic, and two ranks may share a fault.
    except FileExistsError:
        return os.readlink(mark) == _ATTEMPT
    return True


def before_step(step: int, wrong_calls: Mapping[str, Callable[[int], object]]) -> None:
    """`wrong_calls` has the library's own faults. Each takes the other rank that has the fault."""
    time.sleep(_STEP_S)
    if not _is_due(step, saving=False):
        return
    kind, ranks = _FAULTS[step]["kind"], _FAULTS[step]["ranks"]
    if kind.startswith("lose_") or kind == "count_descriptors":
        while not Path(f"marks/{step}.done").exists():  # The harness does these.
            time.sleep(0.01)
        return
    if kind in wrong_calls:
        wrong_calls[kind](sum(ranks) - _RANK)
    elif kind == "raise":
        raise RuntimeError("injected")
    elif kind == "exit":
        sys.exit()
    elif kind in ("kill", "stop"):
        os.kill(os.getpid(), signal.SIGSTOP if kind == "stop" else signal.SIGKILL)
    time.sleep(3600)


def in_save(step: int) -> None:
    if _is_due(step, saving=True):
        os.kill(os.getpid(), signal.SIGKILL)


def print_result(weights: bytes) -> None:
    if _RANK == 0:
        print("result", json.dumps(hashlib.sha256(weights).hexdigest()))
