"""Many seeded faults, of the job's and of our own, in jobs that must end with the right weights."""

from __future__ import annotations

import json
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from benchmarks.common import events, lab_with, printed_result, supervisor_of
from testbed.hosts import CHECKOUT, command_line, wait_for
from testbed.lab import Lab, Running

# Each part is a library, a seed and a number of faults.
PARTS = ",".join(["keras:1:50", "ddp:2:50", *(f"mpi4py:{seed}:100" for seed in range(3, 12))])
_VERDICTS = {
    "kill": "killed",
    "kill_in_save": "killed",
    "raise": "crash",
    "exit": "early_exit",
    "mismatch": "collective_mismatch",
    "deadlock": "deadlock",
    "stop": "frozen",
    "hang": "hang",
    "hang_without_agent": "hang",  # The agent is killed as the rank hangs.
    "cut_link": "host_lost",
}
_LOSSES = ("lose_agent", "lose_connection", "lose_supervisor")  # These must bring no verdict.
_COUNT = "count_descriptors"
_STEPS_BETWEEN_FAULTS = 20
_KEYS: dict[str, dict[str, Any]] = {
    "mpi4py": {"timeouts": {"collective": "2s", "host": "2s"}},
    # A framework's first step takes seconds on shared cores.
    "keras": {"timeouts": {"collective": "6s", "host": "2s"}},
    "ddp": {
        "timeouts": {"collective": "6s", "host": "2s"},
        "torch": {},
        "python": str(CHECKOUT / ".venvs/torch/bin/python"),
    },
}


class Fault(NamedTuple):
    kind: str
    ranks: list[int]
    step: int


def _schedule(library: str, seed: int, count: int) -> list[Fault]:
    chance, faults = random.Random(seed), []
    for number in range(count):
        kinds = [*_VERDICTS, *_LOSSES]
        if library == "keras":  # Horovod has no messages between two ranks.
            kinds.remove("deadlock")
        if number >= count // 2:  # A new supervisor would hide the descriptors that one leaked.
            kinds.remove("lose_supervisor")
        kind = chance.choice(kinds)
        twice = kind == "deadlock" or (kind in ("kill", "hang", "stop") and chance.random() < 0.33)
        offset = 9 if kind == "kill_in_save" else chance.randrange(10)
        ranks = sorted(chance.sample(range(3), 2 if twice else 1))
        faults.append(Fault(kind, ranks, _STEPS_BETWEEN_FAULTS * (number + 1) + offset))
    return faults


def _steps(count: int) -> int:
    return _STEPS_BETWEEN_FAULTS * count + 300


def _start(lab: Lab, library: str, count: int, faults: list[Fault]) -> Running:
    (lab.work / "marks").mkdir()
    (lab.work / "faults.json").write_text(json.dumps([fault._asdict() for fault in faults]))
    return lab.start(
        f"python resuming_{library}.py {_steps(count)}",
        checkpoint={"dir": "saves"},
        restart={"max": 2 * count, "backoff": "1s"},
        **_KEYS[library],
    )


@cache
def _undisturbed(library: str, count: int) -> Any:
    with lab_with(3) as lab:
        return printed_result(_start(lab, library, count, []).finish())


def _agents(lab: Lab, *hosts: str) -> list[int]:
    assert lab.cluster is not None
    return [pid for pid, line in lab.cluster.processes(*hosts).items() if "rankguard-agent" in line]


def _sessions(agents: list[int]) -> list[int]:
    """The sshd processes that serve them."""
    parents = []
    for pid in agents:
        with suppress(OSError), open(f"/proc/{pid}/stat") as stat:
            parents.append(int(stat.read().rpartition(")")[2].split()[1]))
    return [pid for pid in parents if command_line(pid).startswith("sshd: root@")]


def _kill(lab: Lab, job: Running, kind: str, host: str) -> None:
    """The last loss may not have been made good yet, so it waits for something to kill."""

    def kill_any() -> bool:
        with suppress(ProcessLookupError, ValueError):
            if kind == "lose_supervisor":
                pids = [supervisor_of(lab, job.pid)]
            else:
                pids = _agents(lab, host)
                pids = _sessions(pids) if kind == "lose_connection" else pids
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            return bool(pids)
        return False

    wait_for(kill_any, f"something to kill for {kind}", 20)


def _descriptors(lab: Lab, job: Running) -> int:
    pids, counts = [supervisor_of(lab, job.pid), *_agents(lab)], []
    for _ in range(9):  # The least counts, since some files are open for a moment.
        counts.append(sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids))
        time.sleep(0.03)
    return min(counts)


def _await_fault(lab: Lab, job: Running, fault: Fault) -> int | None:
    """The attempt in which it happened, or None if the job has ended before it."""
    mark = lab.work / f"marks/{fault.step}"
    wait_for(lambda: mark.is_symlink() or job.process.poll() is not None, str(fault))
    return int(os.readlink(mark)) if mark.is_symlink() else None


def _do_our_part(lab: Lab, job: Running, fault: Fault, attempt: int) -> None:
    assert lab.cluster is not None
    host = f"n{fault.ranks[0] + 1}"

    def is_over() -> bool:
        verdicts = sum(event["type"] == "verdict" for event in events(job.run_dir))
        return verdicts >= attempt or job.process.poll() is not None

    if fault.kind in (*_LOSSES, "hang_without_agent"):
        _kill(lab, job, fault.kind, host)
    elif fault.kind == "cut_link":
        lab.cluster.set_link(host, up=False)
        wait_for(is_over, f"a verdict on {fault}")
        lab.cluster.set_link(host, up=True)


def _leftovers(lab: Lab) -> list[str]:
    cluster = lab.cluster
    assert cluster is not None
    files = "find /tmp /dev/shm -mindepth 1 -maxdepth 1 -name 'rankguard-*' ! -name '*-code-*'"

    def found() -> list[str]:
        paths = (path for name in cluster.names for path in cluster.shell(name, files).split())
        return [*lab.leftovers().values(), *paths]

    with suppress(TimeoutError):
        wait_for(lambda: not found(), "clean-up", 15)
    return found()


def _misses(verdicts: list[dict[str, Any]], by_attempt: dict[int, Fault]) -> list[str]:
    misses = []
    for attempt, verdict in enumerate(verdicts, 1):
        fault = by_attempt.get(attempt)
        wanted = (_VERDICTS[fault.kind], fault.ranks) if fault else ("ok", [])
        if (verdict["kind"], verdict["ranks"]) != wanted:
            misses.append(f"attempt {attempt}: {fault} got {verdict['kind']}: {verdict['summary']}")
    return misses


def _part(name: str) -> dict[str, Any]:
    library, seed, count = name.split(":")[0], *map(int, name.split(":")[1:])
    faults, expected = _schedule(library, seed, count), _undisturbed(library, count)
    # The last count comes late, so that a loss just before it has been made good.
    all_faults = [Fault(_COUNT, [0], 15), *faults, Fault(_COUNT, [0], _steps(count) - 5)]
    by_attempt, descriptors, happened = {}, [], Counter[str]()
    with lab_with(3) as lab:
        began, job = time.monotonic(), _start(lab, library, count, all_faults)
        for fault in all_faults:
            if (attempt := _await_fault(lab, job, fault)) is None:
                break
            if fault.kind == _COUNT:
                descriptors.append(_descriptors(lab, job))
            else:
                happened[fault.kind] += 1
                _do_our_part(lab, job, fault, attempt)
            if fault.kind in _VERDICTS:
                by_attempt[attempt] = fault
            (lab.work / f"marks/{fault.step}.done").touch()
        outcome = job.finish()
        problems = _misses(outcome.verdicts, by_attempt)
        problems += [f"left behind: {each}" for each in _leftovers(lab)]
        if outcome.status:
            problems.append(f"the job gave up: {outcome}")
        else:
            problems += ["the weights differ"] * (printed_result(outcome) != expected)
            problems += [f"descriptors leaked: {descriptors}"] * (descriptors[1] > descriptors[0])
        if problems:
            kept = lab.work.with_name(f"rankguard-chaos-{library}-{seed}-{os.getpid()}")
            problems.append(f"the run is kept in {job.run_dir.rename(kept)}")
    result = {"faults": happened, "seconds": round(time.monotonic() - began), "problems": problems}
    print(name, json.dumps(result), flush=True)
    return result


def soak() -> dict[str, Any]:
    names = os.environ.get("SOAK_PARTS", PARTS).split(",")
    with ThreadPoolExecutor(int(os.environ.get("SOAK_AT_ONCE", "2"))) as pool:
        parts = dict(zip(names, pool.map(_part, names), strict=True))
    return {
        "faults": sum((part["faults"] for part in parts.values()), Counter()),
        "problems": [f"{name}: {each}" for name in parts for each in parts[name]["problems"]],
    }
