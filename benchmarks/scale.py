"""Many hosts: real ones, and simulated agents in front of the real supervisor."""

from __future__ import annotations

import itertools
import os
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.common import events, lab_with, memory_mb, supervisor_of
from benchmarks.startup import beside_open_mpi_4
from rankguard.cli.render.verdicts import verdict_text
from rankguard.runs.directory import RunDirectory
from rankguard.runs.stored import VerdictEvent
from rankguard.supervisor.attempt.tracker import tick_s
from rankguard.supervisor.clock import Clock
from testbed.hosts import wait_for
from testbed.lab import Lab
from testbed.simulation import Script, SimulatedFleet, Simulation

_REAL_LIMIT_S = 10
_HOSTS, _SLOTS, _CULPRIT, _STALL_AT_S, _LIMIT_S = 12_500, 8, 77_777, 10.0, 15.0
_COHORTS = 100
_GIVE_UP_S = 120


def _sizes() -> list[int]:
    return [int(count) for count in os.environ.get("BENCH_HOSTS", "4,64").split(",")]


def _one_rank_each(count: int) -> list[str]:
    return [f"n{number}:1" for number in range(1, count + 1)]


def _lateness(run_dir: Path, deadline: float) -> dict[str, float]:
    """The stacks are saved as the verdict falls. It is announced once the job has been ended."""
    stacks = RunDirectory(run_dir).read_stacks(1)
    assert stacks is not None, "the job was not found to hang"
    verdict = next(event for event in events(run_dir) if event["type"] == "verdict")
    return {
        "decided_past_deadline_s": round(stacks.time - deadline, 2),
        "past_deadline_s": round(verdict["time"] - deadline, 2),
    }


def _hang(lab: Lab, hosts: list[str]) -> dict[str, Any]:
    limits, fault = {"collective": f"{_REAL_LIMIT_S}s"}, lab.work / "fault.time"
    job = lab.start("python faulty.py mpi sleep", hosts=hosts, timeouts=limits)
    wait_for(fault.exists, "the fault", 600)
    megabytes = memory_mb(supervisor_of(lab, job.pid))
    outcome = job.finish()
    return {
        "supervisor_mb": megabytes,
        "verdict": [outcome.verdict[key] for key in ("kind", "ranks", "hosts", "where")],
        **_lateness(outcome.run_dir, fault.stat().st_mtime + _REAL_LIMIT_S),
    }


def real_hosts() -> dict[str, Any]:
    results = {}
    for count in _sizes():
        with lab_with(count) as lab:
            results[f"{count} hosts"] = _hang(lab, _one_rank_each(count))
    return results


def wide_launch() -> dict[str, Any]:
    count = max(_sizes())
    return {f"{count} hosts": beside_open_mpi_4(_one_rank_each(count), rounds=3)}


def _report_in_turn(job: Simulation, done: threading.Event) -> None:
    """Every hundredth host is in one cohort, which folds one line and has it read once a host.

    In turn, each cohort leaves out two reports, and so counts as late for one tick. Like real
    agents, all report at once when their ranks end.
    """
    fleet: SimulatedFleet = job.fleet
    wait_for(lambda: fleet.launches or done.is_set(), "the launch", 600)
    alone = [f"s{_CULPRIT // _SLOTS}", *(name for name in fleet.agents if "(head)" in name)]
    names = [name for name in fleet.agents if name not in alone]
    due, turn_s = time.monotonic(), tick_s(_HOSTS * _SLOTS) / _COHORTS
    have_ended = False
    for tick, cohort in ((t, c) for t in itertools.count() for c in range(_COHORTS)):
        if done.wait(max(0, due - time.monotonic())):
            return
        if not have_ended and (have_ended := fleet.elapsed_s > fleet.signalled_s):
            for twins in (*(names[c::_COHORTS] for c in range(_COHORTS)), *zip(alone)):
                fleet.speak(*twins)
            due = time.monotonic()
        due += turn_s
        if (cohort - tick) % _COHORTS not in (0, 1):
            fleet.speak(*names[cohort::_COHORTS])
        for name in alone if cohort == _COHORTS // 2 else ():
            fleet.speak(name)
        if fleet.elapsed_s > _GIVE_UP_S:
            job.handover.state.stop.ask("the benchmark", graceful=False)


def simulated() -> dict[str, Any]:
    settings = {"hosts": f"s[0-{_HOSTS - 1}]:{_SLOTS}", "timeouts.collective": f"{_LIMIT_S}s"}
    script, done = Script(culprit=_CULPRIT, stalls_s=_STALL_AT_S), threading.Event()
    with lab_with(0) as lab:
        job = Simulation(lab.work, Clock(), [script], settings)
        job.fleet.has_twins = True
        threading.Thread(target=_report_in_turn, args=(job, done), daemon=True).start()
        job.supervise()
        done.set()
        peak_mb = memory_mb(os.getpid())
        said, status = job.directory.read_events(), job.directory.read_status()
        lateness = _lateness(lab.work, job.fleet.launched_at + _STALL_AT_S + _LIMIT_S)
    assert status is not None
    ended = next(event for event in said if isinstance(event, VerdictEvent))
    return {
        "verdict": [ended.verdict.kind, ended.verdict.ranks[:9], ended.verdict.where],
        **lateness,
        "late_ranks_at_the_verdict": sum(row.state == "silent" for row in status.ranks),
        "peak_mb": peak_mb,
        "report_lines": len(verdict_text(ended.verdict).splitlines()),
        "widest_line": max(map(len, verdict_text(ended.verdict).splitlines())),
    }
