"""Lets an attempt's processes finish their work, between the verdict and the kill."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from rankguard.diagnosis.snapshot import Snapshot
from rankguard.diagnosis.verdict import Verdict, who
from rankguard.job.schema import Job
from rankguard.supervisor.attempt.live import Attempt
from rankguard.supervisor.attempt.tracker import tick_s
from rankguard.supervisor.decisions import grace
from rankguard.supervisor.decisions.stopping import Stop
from rankguard.supervisor.observers.base import Observer
from rankguard.supervisor.output.journal import Journal
from rankguard.wire.host.control import Terminate
from rankguard.wire.kinds import Kind, WarningCode
from rankguard.wire.rank.report import RankReport

Ranks = Sequence[RankReport]

_WAITS_IN_SILENCE_S = 2
_HOSTS_ANSWER_S = 10
_MOST_NAMED = 4


def cut_short(snapshot: Snapshot, ranks: Sequence[int]) -> str:
    return f"Killing {who(snapshot, ranks)}, which may still have been saving or cleaning up."


def lets_children_go(job: Job, stop: Stop) -> bool:
    """What a bare command leaves running when it ends well outlives it, as it would without us."""
    return job.profile.is_bare and not stop.cause


class WindDown:
    """The waits between a verdict and the kill. `grace` says who is worth each."""

    def __init__(self, attempt: Attempt, journal: Journal, stop: Stop, status: Observer) -> None:
        self._attempt, self._journal, self._stop = attempt, journal, stop
        self._timeouts = attempt.cluster.job.timeouts
        self._status = status  # Other commands take a stale status for our end.

    def follow(self, verdict: Verdict, may_signal: bool) -> None:
        attempt = self._attempt
        deadline = attempt.clock.now() + _HOSTS_ANSWER_S
        while (
            attempt.tracker.is_resuming or attempt.is_turning
        ) and attempt.clock.now() < deadline:
            attempt.next_snapshot()  # A new supervisor has yet to reach the hosts.
        if verdict.kind is Kind.OK:
            self._await_children()
        elif verdict.kind is not Kind.INTERRUPTED and grace.is_granted(verdict):
            self._after_a_failure(verdict, may_signal)

    def _after_a_failure(self, verdict: Verdict, may_signal: bool) -> None:
        def tell(what: str) -> Callable[[Snapshot, Ranks], str]:
            return lambda snapshot, ranks: (
                f"{verdict.summary} Waiting for {who(snapshot, _numbers(ranks))} to {what}."
            )

        # As under a bare launcher, the peers live on while a rank exits, since it may need them.
        snapshot = self._wait(
            lambda snapshot, since_s: self._in_time(grace.finishing(snapshot, verdict), since_s),
            tell("finish threads and exit handlers"),
        )
        overdue = _numbers(grace.finishing(snapshot, verdict))
        if not (self._stop.graceful and may_signal):
            return
        spared = {*_numbers(grace.leaving(snapshot, verdict))} - {*overdue}
        request = Terminate(spared=tuple(spared), has_failed=True)
        self._attempt.cluster.fleet.ask_each(request, self._attempt.agents, 0)
        signalled = self._attempt.clock.now()

        def awaited(snapshot: Snapshot, since_s: float) -> Ranks:
            return grace.reacting(snapshot, since_s, verdict.ranks) or grace.uploading(snapshot)

        snapshot = self._wait(
            lambda snapshot, since_s: self._in_time(awaited(snapshot, since_s), since_s),
            tell("act on SIGTERM"),
        )
        if cut := {*overdue, *_numbers(awaited(snapshot, self._attempt.clock.now() - signalled))}:
            message = f"{cut_short(snapshot, sorted(cut))} A longer timeouts.grace gives more time."
            self._journal.warn(WarningCode.CLEAN_UP, message, sorted(cut))

    def _in_time(self, ranks: Ranks, since_s: float) -> Ranks:
        return grace.in_time(ranks, since_s, self._timeouts.grace, self._timeouts.stop_after)

    def _await_children(self) -> None:
        """A script may leave a last upload running."""
        grace_s, clock, asked_at = self._timeouts.grace, self._attempt.clock, math.inf

        def awaited(snapshot: Snapshot, since_s: float) -> Ranks:
            nonlocal asked_at
            if self._stop.cause:
                asked_at = min(asked_at, clock.now())
            is_over = clock.now() - asked_at >= grace_s or self._stop.is_ctrl_c
            return [] if is_over else grace.still_working(snapshot, since_s, grace_s)

        snapshot = self._wait(
            awaited,
            lambda snapshot, ranks: (
                f"The ranks have finished. Waiting for {self._children(snapshot, ranks)}, while "
                "that works. Ctrl-C or `rankguard stop --now` ends it."
            ),
        )
        ranks = [rank for rank in snapshot.ranks if rank.ending.left_running]
        if ranks and lets_children_go(self._attempt.cluster.job, self._stop):
            children = self._children(snapshot, ranks)
            self._journal.notice(f"No longer waiting for {children}. That goes on unwatched.")
        elif ranks:
            message = (
                f"ended {self._children(snapshot, ranks)}. If that had work to do, make the script "
                "wait for it."
            )
            self._journal.warn(WarningCode.CLEAN_UP, message, _numbers(ranks))

    def _children(self, snapshot: Snapshot, ranks: Ranks) -> str:
        names = sorted({name for rank in ranks for name in rank.ending.left_running})
        is_bare = self._attempt.cluster.job.profile.is_bare
        parent = "the command" if is_bare else who(snapshot, _numbers(ranks))
        return f"{', '.join(names[:_MOST_NAMED])}, which {parent} left running"

    def _wait(
        self,
        awaited: Callable[[Snapshot, float], Ranks],
        tell: Callable[[Snapshot, Ranks], str],
    ) -> Snapshot:
        attempt, has_told = self._attempt, False
        began, snapshot = attempt.clock.now(), attempt.snapshot()
        while self._stop.graceful and (ranks := awaited(snapshot, attempt.clock.now() - began)):
            if attempt.clock.now() - began > _WAITS_IN_SILENCE_S and not has_told:
                self._journal.notice(tell(snapshot, ranks))
                has_told = True
            self._journal.tend()
            if attempt.clock.now() - began > tick_s(len(snapshot.ranks)):
                with self._journal.guarding(self._status.task):
                    self._status.observe(snapshot)
            snapshot = attempt.next_snapshot()
        return snapshot


def _numbers(ranks: Ranks) -> list[int]:
    return [rank.rank for rank in ranks]
