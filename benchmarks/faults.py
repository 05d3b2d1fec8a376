"""The fault table: each fault under each tool, on two hosts, with rank 1 on n2 at fault."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from benchmarks import common
from benchmarks.common import Lines, lab_with, launchers
from benchmarks.soaking import side_by_side
from testbed import standin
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
# These lines list hosts or ranks whatever happens.
_ROUTINE = r"(?m)^.*(rankguard: run |\[INFO\]|NVML|[Hh]ealth check|/sys/class/infiniband).*"
_TORCH_RANK = r"[Rr]ank *[:=]? ?1\b|[Rr]anks 0-1\b|@n2:1\]|exit code: \{1: "
# Each of these has its lines, and the safeguard that the script must ask for.
DDP_TOOLS = {
    "rankguard": (common.rankguard_torch_job(*_LIMITS), "none"),
    "torchrun": (common.torchrun(), "none"),
    "torchrun with a timeout": (common.torchrun(), "timeout"),
    "ft_launcher": (
        common.on_each_node(
            "ft-launcher/bin/ft_launcher",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=n1:29400",
            "--max-restarts=0",
            f"--ft-rank-heartbeat-timeout={LIMIT_S}",
            "--ft-workload-check-interval=1",
        ),
        "heartbeats",
    ),
}

# On the stand-in for NCCL, rankguard must give these verdicts, and leave no process.
NCCL_VERDICTS = {
    "raise": [["crash", [1]]],
    "kill": [["killed", [1]]],
    "exit": [["early_exit", [1]]],
    "mismatch": [["collective_mismatch", [1]]],
    "uneven": [["uneven_batches", [1]]],
    "sleep": [["hang", [1]]],
    "stuck_kernel": [["hang", [1]]],
    "gil": [["hang", [1]]],
    "stop": [["frozen", [1]]],
    "all_block": [["hang", [0, 1]]],
    "cut_link": [["host_lost", [1]]],
}
_AUTO = [f"--set=timeouts.{key}={LIMIT_S}s" for key in ("stop_after", "host")]

_starting = threading.Lock()


class _Trial(NamedTuple):
    lines: Lines
    script: str
    words: list[str]
    rank: str  # This is the pattern of a mention of the culprit.


def _run(trial: _Trial, fault: str) -> dict[str, Any]:
    """Where each node has a launcher, the job has exited once all have, and the first is killed."""
    with lab_with(2) as lab:
        assert lab.cluster is not None
        mark = lab.work / "fault.time"
        with _starting:
            jobs = common.start(lab, trial.lines, *trial.words)
            try:
                wait_for(mark.exists, fault)
            except TimeoutError:
                raise TimeoutError("\n".join(job.printed() for job in jobs)) from None
        if fault == "cut_link":
            lab.cluster.set_link("n2", up=False)
        if fault == "kill_launcher":
            os.kill(jobs[0].pid, signal.SIGKILL)
        deadline = time.monotonic() + WATCHED_S
        for job in jobs:
            with suppress(subprocess.TimeoutExpired):
                job.process.wait(max(0, deadline - time.monotonic()))
        exited = all(job.process.poll() is not None for job in jobs)
        took_s = round(time.time() - mark.stat().st_mtime, 1)
        with suppress(TimeoutError):
            wait_for(lambda: not lab.leftovers(), "clean-up", LIMIT_S * exited)
        said = re.sub(_ROUTINE, "", "".join(job.printed() for job in jobs))
        line = common.line_of(trial.script, fault)
        named = {
            "rank": re.search(trial.rank, said),
            "host": re.search(r"\bn2\b", said),
            "line": line and re.search(rf'{re.escape(trial.script)}(:|", line ){line}\b', said),
        }
        return {
            "exit_s": took_s if exited else None,
            "named": [what for what, found in named.items() if found],
            "left": len(lab.leftovers()),
            "verdicts": [
                [event["verdict"]["kind"], event["verdict"]["ranks"]]
                for run_dir in lab.work.glob("runs/*")
                for event in common.events(run_dir)
                if event["type"] == "verdict"
            ],
            "said": said[-8000:],
        }


def trial(tool: str, fault: str) -> dict[str, Any]:
    words = ["python", "faulty.py", "horovod", fault]
    return _run(_Trial({"n0": TOOLS[tool]}, "faulty.py", words, _RANK), fault)


def ddp_trial(tool: str, fault: str) -> dict[str, Any]:
    lines, safeguard = DDP_TOOLS[tool]
    words = ["faulty_ddp.py", fault, safeguard, str(LIMIT_S), "gloo"]
    return _run(_Trial(lines, words[0], words, _TORCH_RANK), fault)


def _table(
    run: Callable[[str, str], dict[str, Any]], tools: Iterable[str], at_once: int
) -> dict[str, Any]:
    """One run a cell. Those that wait for a limit overlap, since they mostly idle."""
    every = [(tool, fault) for fault in FAULTS for tool in tools]
    cells = {cell: run(*cell) for cell in every if _needs_no_limit(*cell)}
    slow = [cell for cell in every if cell not in cells]
    with ThreadPoolExecutor(at_once) as pool:
        cells.update(zip(slow, pool.map(lambda cell: run(*cell), slow), strict=True))
    return {fault: {tool: cells[tool, fault] for tool in tools} for fault in FAULTS}


def _needs_no_limit(tool: str, fault: str) -> bool:
    is_proved = tool == "rankguard" and fault in ("mismatch", "uneven")
    return is_proved or fault in ("raise", "kill", "exit")


def table() -> dict[str, Any]:
    return _table(trial, TOOLS, at_once=4)


def ddp_table() -> dict[str, Any]:
    return _table(ddp_trial, DDP_TOOLS, at_once=6)


def _nccl_trial(fault: str) -> tuple[str, dict[str, Any]]:
    # `auto` takes a main thread that computes for one that works.
    limits = _LIMITS if fault == "gil" else _AUTO
    lines = common.rankguard_torch_job(*limits, environment=standin.environment())
    words = ["faulty_ddp.py", fault, "none", str(LIMIT_S), "nccl"]
    return fault, _run(_Trial(lines, words[0], words, _TORCH_RANK), fault)


def nccl_table() -> dict[str, Any]:
    """rankguard's column alone, since how a peer fares on a stand-in says little."""
    faults = os.environ.get("SOAK_FAULTS", ",".join(NCCL_VERDICTS)).split(",")
    cells = dict(side_by_side(_nccl_trial, faults, at_once=2))
    problems = [
        f"{fault}: got {cell['verdicts']}, and left {cell['left']} processes:\n{cell['said']}"
        for fault, cell in cells.items()
        if (cell["verdicts"], cell["left"]) != (NCCL_VERDICTS[fault], 0)
    ]
    return {**cells, "problems": problems}
