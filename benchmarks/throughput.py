"""Horovod Keras throughput beside bare mpirun.

A shared machine's speed drifts by tens of percent from one job to the next. So the jobs are started
together and take short turns, each frozen with its agents and supervisor while another runs.
"""

from __future__ import annotations

import math
import os
import signal
import statistics
import time
from contextlib import ExitStack, suppress
from typing import Any

from benchmarks.common import alternating, lab_with, launchers
from testbed.hosts import wait_for
from testbed.lab import Lab

_HOSTS = ["n1:1", "n2:1"]
_COMMANDS = {
    "mpirun": launchers(_HOSTS)["mpirun"],
    "watching": launchers(_HOSTS)["rankguard"],
    "barrier": launchers(_HOSTS, "--set", "sync.barrier_every=1")["rankguard"],
}
_ROUNDS, _T_95 = 8, 2.365  # Student's t for 7 degrees of freedom
_TURNS, _TURN_S = 100, 0.25
_WARM_UP_STEPS = 10


class _Job:
    def __init__(self, lab: Lab, argv: list[str]) -> None:
        self._lab, self._log = lab, lab.work / "steps"
        self._log.touch()
        self._running = lab.spawn([*argv, "python", "keras_steps.py"])
        self._pids: list[int] = []

    def _step_ends(self) -> list[float]:
        return list(map(float, self._log.read_text().split()))

    def _signal(self, number: int) -> None:
        for pid in self._pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def freeze_once_warm(self) -> None:
        wait_for(lambda: len(self._step_ends()) > _WARM_UP_STEPS, "training")
        # nsenter stops itself when its child stops. Both are idle anyway.
        idle = (self._running.pid, self._running.process.pid)
        self._pids = [pid for pid in self._lab.leftovers() if pid not in idle]
        self._signal(signal.SIGSTOP)

    def take_turn(self) -> tuple[int, float]:
        """The steps that began and ended within the turn, and their seconds."""
        start = time.monotonic()
        self._signal(signal.SIGCONT)
        time.sleep(_TURN_S)
        self._signal(signal.SIGSTOP)
        ends = [end for end in self._step_ends() if end > start]
        return (len(ends) - 1, ends[-1] - ends[0]) if ends else (0, _TURN_S)


def _step_ms() -> dict[str, float]:
    with ExitStack() as stack:
        jobs = {k: _Job(stack.enter_context(lab_with(2)), argv) for k, argv in _COMMANDS.items()}
        for job in jobs.values():
            job.freeze_once_warm()
        turns = alternating(_TURNS, {name: job.take_turn for name, job in jobs.items()})
    return {
        name: 1000 * sum(seconds for _, seconds in taken) / sum(steps for steps, _ in taken)
        for name, taken in turns.items()
    }


def keras() -> dict[str, Any]:
    """As a share of bare mpirun's, with a 95% interval over rounds of fresh processes."""
    rounds = [_step_ms() for _ in range(_ROUNDS)]
    results: dict[str, Any] = {
        "step_ms": {name: [round(each[name], 2) for each in rounds] for name in _COMMANDS}
    }
    for name in ("watching", "barrier"):
        shares = [100 * each["mpirun"] / each[name] for each in rounds]
        margin = _T_95 * statistics.stdev(shares) / math.sqrt(len(shares))
        results[name] = {
            "percent": round(statistics.mean(shares), 1),
            "plus_minus": round(margin, 1),
        }
    return results
