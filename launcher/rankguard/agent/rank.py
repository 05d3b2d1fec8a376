"""One rank, as its agent sees it: its shim, its slot and its processes."""

from __future__ import annotations

import os
import signal
import time
import traceback
from dataclasses import replace

from rankguard.agent import crashes, environment, native, processes, prompts
from rankguard.agent.activity import Activity, ProcessTable
from rankguard.agent.clean_up import CleanUp
from rankguard.agent.meter import Meter
from rankguard.agent.reach import Reach, training_process
from rankguard.agent.shim_link import ShimLink
from rankguard.agent.slot_view import SlotView
from rankguard.agent.torch_store import is_store
from rankguard.wire.frozen import changed
from rankguard.wire.kinds import WarningCode
from rankguard.wire.prompts import Reply
from rankguard.wire.report import Alert, Frame, RankReport
from rankguard.wire.spec import CommandSpec

_STILL_AFTER_S = 0.25


class Rank:
    def __init__(
        self, spec: CommandSpec, number: int, directory: str, link: ShimLink, table: ProcessTable
    ) -> None:
        self.number, self._link, self._table = number, link, table
        self.roots = [os.path.realpath(environment.workdir(spec)), spec.recipe_dir]
        self._files = os.path.join(directory, str(number))
        self.stacks_path = f"{self._files}.stacks"
        self.activity, self._meter = Activity(), Meter()
        self._slot: SlotView | None = None
        self._reach: Reach | None = None
        self._clean_up: CleanUp | None = None
        self._guarded = self._claims = 0
        self._alerts: list[Alert] = []
        self._latest = RankReport(number)
        self._has_failed = False
        self._last_frames: tuple[Frame, ...] | None = None

    @property
    def pid(self) -> int:
        """The process that does the training, as far as is known, or 0."""
        return training_process(self.tree(fresh=True), self._guarded)

    @property
    def polling_threads(self) -> set[int]:
        """MPI's and Horovod's own threads, and any but the main one that waits in a call."""
        if self._slot is None:
            return set()
        waiting = self._slot.threads_in_calls(self._guarded) - {self._guarded}
        return {*self._slot.library_threads, *waiting}

    @property
    def main_thread_waits(self) -> bool:
        slot, pid = self._slot, self._guarded
        return slot is not None and pid in slot.threads_in_calls(pid)

    @property
    def places(self) -> set[str]:
        """The lines that its latest report names, each as `file:line`."""
        report = self._latest
        failed = [report.failure.where] if report.failure else []
        return {report.left_where, *failed, *(wait.where for wait in report.waits)} - {""}

    @property
    def is_unguarded(self) -> bool:
        return self._reach is None or self._reach.unguarded

    def descendants(self, pid: int) -> list[int]:
        return self._table.below(pid, False)

    def tree(self, fresh: bool = False) -> list[int]:
        found = self._table.below(self._link.pid, fresh) if self._link.pid else []
        return [pid for pid in found if self.number or not is_store(pid)]

    def close(self) -> None:
        if self._slot is not None:
            self._slot.close()

    def terminate(self, number: int) -> None:
        """Signals the training process alone: it may need its data workers to finish a step."""
        tree = self.tree(fresh=True)
        for pid in [self._guarded] if self._guarded in tree else tree:
            processes.send(pid, number)
        if number == signal.SIGINT and self._guarded in tree:
            self._clean_up = CleanUp(self._guarded)

    def answer(self, reply: Reply) -> None:
        prompts.answer(self._files, reply)

    def take_alerts(self) -> list[Alert]:
        alerts, self._alerts = self._alerts, []
        return alerts

    def take_fingerprints(self) -> tuple[int, tuple[bytes, ...]]:
        """The number of the process that noted them, and the notes."""
        return (self._slot.claims, self._slot.take_fingerprints()) if self._slot else (0, ())

    def report(self, detailed: bool = False) -> RankReport:
        link, now = self._link, time.monotonic()
        if not link.started:
            return RankReport(self.number)
        ended = link.exit
        if ended is not None and not (ended.code or ended.signal):
            ended = replace(ended, stderr="")
        elif ended is not None:
            if self._last_frames is None:
                self._last_frames = crashes.last_frames(ended, self.stacks_path, self.roots)
            ended = replace(ended, frames=self._last_frames)
        # This much the shim knows. It stands alone if there is no guard, or if the rest raises.
        outside = RankReport(
            self.number,
            started=True,
            unguarded=True,
            exit=ended,
            left_running=self._orphans() if ended else (),
            stage_s=round(now - link.started, 3),
            idle_s=round(now - max(link.started, link.printed), 3),
        )
        try:
            report = self._from_inside(outside, detailed)
            if self._clean_up is not None and not ended:
                self._clean_up.refresh()
                report = replace(report, cleans_up=self._clean_up.is_under_way)
            if report.stage and report.idle_s < _STILL_AFTER_S and not (detailed or ended):
                self.activity.rest()
                return report
            return self._with_activity(report)
        except Exception:
            if not self._has_failed:
                message = "its state could not be read, so only its output and exit are watched."
                detail = traceback.format_exc()
                self._alerts.append(Alert(WarningCode.INTERNAL, message, detail, self.number))
            self._has_failed = True
            return outside

    def _orphans(self) -> tuple[str, ...]:
        shim = self._link.pid
        children = processes.read(f"/proc/{shim}/task/{shim}/children").split()
        found = filter(
            None, (processes.stat(pid) for pid in map(int, children) if not is_store(pid))
        )
        return tuple(sorted({child.name for child in found if child.alive}))[:4]

    def _from_inside(self, outside: RankReport, detailed: bool) -> RankReport:
        link = self._link
        if link.slot is None:
            return outside
        if self._slot is None or self._reach is None:
            self._slot, self._reach = SlotView(link.slot, self.number), Reach(link.slot_path)
        slot, reach = self._slot, self._reach
        report = self._latest = slot.read(0 if detailed else _STILL_AFTER_S)
        self._alerts += slot.take_alerts()
        if slot.claims != self._claims:
            self._claims, self._guarded = slot.claims, slot.owner()
        claimed = bool(self._claims)
        reach.look(
            link.command,
            self.tree,
            outside.stage_s,
            armed=report.armed,
            claimed=claimed,
            exited=outside.exit is not None,
        )
        is_live = bool(self._guarded) and outside.exit is None
        idle_s = report.idle_s if claimed else outside.idle_s
        return changed(
            report,
            started=True,
            exit=outside.exit,
            left_running=outside.left_running,
            spent=self._meter.read(slot, self._guarded) if report.step and is_live else None,
            prompt=prompts.current(self._files) if report.armed else None,
            wrapped=self._guarded not in (0, link.command),
            unguarded=reach.unguarded,
            unhooked=reach.library if reach.unguarded else "",
            stage_s=report.stage_s if claimed else outside.stage_s,
            # An unguarded rank's output counts as progress, even if it has the slot.
            idle_s=min(idle_s, outside.idle_s) if reach.unguarded else idle_s,
        )

    def _with_activity(self, report: RankReport) -> RankReport:
        if self.activity.is_due():
            calls = (call for wait in reversed(report.waits) for call in wait.calls)
            self.activity.sample(self.tree(), self._guarded, self._slot, next(calls, None))
        # The lock goes late in Python's shutdown; the process itself may linger in MPI_Finalize.
        pid = self._guarded or self._link.command
        found = processes.stat(pid)
        alive = found is not None and found.alive and bool(self._guarded or not self._claims)
        is_owned = self._slot is not None and not alive and bool(self._slot.owner())
        now, printed = time.monotonic(), self._link.printed
        return replace(
            report,
            quiet_s=round(now - max(printed, self.activity.last_active), 3),
            quiet_aside_s=round(now - max(printed, self.activity.last_active_aside), 3),
            state=native.state_of(pid, found) if found and alive else "",
            gone=bool(self._claims) and not alive and not is_owned,
        )
