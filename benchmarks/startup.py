"""How long it takes to start."""

from __future__ import annotations

import re
import time
from functools import partial
from typing import Any

from benchmarks.common import alternating, events, lab_with, launchers, medians, wall_s

EMPTY_JOB = ["python", "-c", "from mpi4py import MPI"]
# Open MPI 5 sleeps 1 s as it unloads this transport. Set in the rank, or horovodrun overrides it.
_WITHOUT_OFI = ["env", "OMPI_MCA_btl=^ofi"]


def command_line() -> dict[str, Any]:
    commands = {
        "python": ["python", "-c", "pass"],
        "help": ["rankguard", "--help"],
        "plan": ["rankguard", "plan", "-H", "n[1-4]:2", "python", "train.py"],
    }
    with lab_with(0) as lab:
        return medians(alternating(21, {k: partial(wall_s, lab, v) for k, v in commands.items()}))


def launch() -> dict[str, Any]:
    results = {}
    for title, workers, hosts in [
        ("3 hosts", 3, ["n1:1", "n2:1", "n3:1"]),
        ("local", 0, ["localhost:2"]),
    ]:
        with lab_with(workers) as lab:
            for suffix, job in [("", EMPTY_JOB), (", without OFI", [*_WITHOUT_OFI, *EMPTY_JOB])]:
                trials = {k: partial(wall_s, lab, [*v, *job]) for k, v in launchers(hosts).items()}
                results[title + suffix] = medians(alternating(6, trials))
    return results


def restart() -> dict[str, Any]:
    """Until the last rank has joined the world: from the command, and from a verdict."""
    code = (
        "import os, time; from mpi4py import MPI; attempt = os.environ['RANKGUARD_ATTEMPT']\n"
        "print('running', attempt, time.time()); MPI.COMM_WORLD.Barrier(); assert attempt == '2'"
    )
    results: dict[str, list[float]] = {"fresh": [], "restart": []}
    with lab_with(3) as lab:
        for _ in range(5):
            start = time.time()
            outcome = lab.run(["python", "-c", code], restart={"max": 1})
            first, second = (
                max(map(float, re.findall(rf"running {n} (\S+)", outcome.out))) for n in "12"
            )
            verdict = next(event for event in events(outcome.run_dir) if event["type"] == "verdict")
            results["fresh"].append(first - start)
            results["restart"].append(second - verdict["time"])
    return medians(results)


def check() -> dict[str, Any]:
    command = ["rankguard", "check", "-H", "n1,n2,n3"]
    with lab_with(3) as lab:
        trials = {
            "without TensorFlow's import": partial(
                wall_s, lab, [*command, "--skip", "software.horovod"]
            ),
            "all": partial(wall_s, lab, command),
        }
        return medians(alternating(2, trials))
