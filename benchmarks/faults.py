"""The fault table: each fault under each tool, on two hosts, with rank 1 on n2 at fault."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.common import lab_with, launchers
from testbed.hosts import wait_for

FAULTS = (
    "raise",
    "kill",
    "exit",
    "mismatch",
    "uneven",
    "sleep",
    "gil",
    "stop",
    "all_block",
    "cut_link",
    "kill_launcher",
)
LIMIT_S = 10
WATCHED_S = 40
_HOSTS = ["n1:1", "n2:1"]
_LIMITS = [f"--set=timeouts.{key}={LIMIT_S}s" for key in ("collective", "step", "host")]
_STALL_LIMITS = [
    "--stall-check-warning-time-seconds=5",
    f"--stall-check-shutdown-time-seconds={LIMIT_S}",
]
TOOLS = {
    "rankguard": launchers(_HOSTS, *_LIMITS)["rankguard"],
    "horovodrun": launchers(_HOSTS)["horovodrun"],
    "horovodrun with stall limits": [*launchers(_HOSTS)["horovodrun"], *_STALL_LIMITS],
    "mpirun": launchers(_HOSTS)["mpirun"],
}
# A tool gets credit if it mentions the culprit anywhere, even in the rank's own traceback.
_RANK = r"[Rr]ank:? 1\b|[Rr]anks 0-1\b|\n.*\b1: \[\w|\[1,1\]<stderr>:.*Error|Process name: \[.*1\]"


_starting = threading.Lock()


def _line_of(fault: str) -> int | None:
    lines = (Path(__file__).parent / "jobs/faulty.py").read_text().splitlines()
    return next(
        (n for n, text in enumerate(lines, 1) if fault in text.partition("  # ")[2].split()), None
    )


def trial(tool: str, fault: str) -> dict[str, Any]:
    with lab_with(2) as lab:
        assert lab.cluster is not None
        mark = lab.work / "fault.time"
        with _starting:
            job = lab.spawn([*TOOLS[tool], "python", "faulty.py", "horovod", fault])
            wait_for(mark.exists, f"{fault} under {tool}")
        if fault == "cut_link":
            lab.cluster.set_link("n2", up=False)
        if fault == "kill_launcher":
            os.kill(job.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            job.process.wait(WATCHED_S)
        exited = job.process.poll() is not None
        took_s = round(time.time() - mark.stat().st_mtime, 1)
        with suppress(TimeoutError):
            wait_for(lambda: not lab.leftovers(), "clean-up", LIMIT_S * exited)
        said = re.sub("rankguard: run .*", "", job.printed())  # that line lists every host
        line = _line_of(fault)
        named = {
            "rank": re.search(_RANK, said),
            "host": re.search(r"\bn2\b", said),
            "line": line and re.search(rf'faulty\.py(:|", line ){line}\b', said),
        }
        return {
            "exit_s": took_s if exited else None,
            "named": [what for what, found in named.items() if found],
            "left": len(lab.leftovers()),
            "said": said[-8000:],
        }


def table() -> dict[str, Any]:
    """One run a cell. Each starts once the one before has reached its fault, as most then idle."""
    with ThreadPoolExecutor(len(TOOLS)) as pool:
        cells = {
            fault: {tool: pool.submit(trial, tool, fault) for tool in TOOLS} for fault in FAULTS
        }
    return {
        fault: {tool: cell.result() for tool, cell in row.items()} for fault, row in cells.items()
    }
