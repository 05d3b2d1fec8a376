"""Gathers evidence on a host's ranks, all at once and within a deadline."""

from __future__ import annotations

import threading
import time
from typing import Any, Callable, Sequence

from rankguard.agent import processes, stacks, tools
from rankguard.agent.probes.gpu import describe_load
from rankguard.agent.rank import Rank

_SAMPLE_S = 0.2
_SPINNING_PERCENT = 20
_DEADLINE_S = 1.1
_one_at_a_time = threading.Lock()  # a rank has one file for its stacks


def _together(jobs: Sequence[Callable[[], None]], deadline_s: float) -> None:
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    deadline = time.monotonic() + deadline_s
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _thread_stats(pid: int) -> dict[int, processes.Stat]:
    found = {tid: processes.stat(pid, tid) for tid in processes.numbered(f"/proc/{pid}/task")}
    return {tid: stat for tid, stat in found.items() if stat is not None}


def _awake(pid: int, stats: dict[int, processes.Stat]) -> set[tuple[int, bytes]]:
    """A thread that is in two such sets has not slept in between."""
    counted = ((tid, processes.sleeps(pid, tid)) for tid in stats if stats[tid].state == "R")
    return {(tid, sleeps) for tid, sleeps in counted if sleeps}


class _Look:
    def __init__(self, rank: Rank, py_spy: str | None, extra_s: float) -> None:
        self.rank, self._py_spy, self._pid, self._extra_s = rank, py_spy, rank.pid, extra_s
        self.found: dict[str, Any] = {"rank": rank.number, "pid": self._pid}
        self.found["method"] = "none: out of time" if self._pid else "none: no process"
        self.spinning: dict[int, dict[str, Any]] = {}

    def take_stacks(self) -> None:
        if self._pid:
            rank = self.rank
            rank.activity.overlook(_DEADLINE_S + self._extra_s)
            method, threads = stacks.python_stacks(
                self._pid, self._py_spy, rank.stacks_path, rank.roots, self._extra_s
            )
            self.found.update(method=method, threads=threads)

    def measure(self) -> None:
        process = processes.stat(self._pid) if self._pid else None
        if process is None:
            return
        start, before = time.monotonic(), _thread_stats(self._pid)
        awake = _awake(self._pid, before)
        time.sleep(_SAMPLE_S)
        after = _thread_stats(self._pid)
        # On a crowded host, a thread that spins may get hardly any CPU.
        sleepless = {tid for tid, _ in awake & _awake(self._pid, after)}
        percent_a_tick = 100 / processes.TICKS_PER_S / (time.monotonic() - start)
        load = {
            tid: round((stat.own_ticks - before[tid].own_ticks) * percent_a_tick)
            for tid, stat in after.items()
            if tid in before and tid not in self.rank.slot.library_threads
        }
        self.spinning = {
            tid: {"name": after[tid].name, "main": tid == self._pid, "cpu_percent": percent}
            for tid, percent in sorted(load.items(), key=lambda item: -item[1])[:8]
            if percent >= _SPINNING_PERCENT or tid in sleepless
        }
        self.found.update(
            state=process.state.upper(),
            memory_mb=round(process.memory_mb, 1),
            cpu_percent=sum(load.values()),
            spinning=list(self.spinning.values()),
        )

    def take_native_frames(self, timeout_s: float) -> None:
        # The main thread of a rank that waits in MPI spins too, so look at the others first.
        for tid in sorted(self.spinning, key=lambda tid: tid == self._pid)[:1]:
            frames = stacks.native_frames(self._pid, tid, self._py_spy, timeout_s)
            self.spinning[tid]["frames"] = frames


def gather(ranks: list[Rank], py_spy_hint: str, native_s: float, extra_s: float) -> dict[str, Any]:
    """With `native_s`, takes the spinning threads' native frames instead of Python's stacks.

    `extra_s` is more time for Python's.
    """
    with _one_at_a_time:
        looks = [_Look(rank, tools.find("py-spy", py_spy_hint), extra_s) for rank in ranks]
        gpus: list[str] = []
        jobs: list[Callable[[], None]] = [look.measure for look in looks]
        if not native_s:
            jobs += [look.take_stacks for look in looks]
            jobs.append(lambda: gpus.extend(describe_load(_DEADLINE_S)))
        _together(jobs, _DEADLINE_S + extra_s)
        if native_s:
            native = [lambda look=look: look.take_native_frames(native_s) for look in looks]
            _together(native, native_s + 0.1)
        return {"ranks": [dict(look.found) for look in looks], "gpus": list(gpus)}
