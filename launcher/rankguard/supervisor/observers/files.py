"""Observers that keep the run directory, and the next supervisor's state, up to date.

A large job's records are slow to build, so that is left to the thread that writes them.
"""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from functools import partial

from rankguard.diagnosis.rules import timeouts
from rankguard.diagnosis.snapshot import Snapshot
from rankguard.runs import DamagedFileError, records
from rankguard.runs.bookkeeping import Bookkeeper
from rankguard.runs.ledger import Ledger
from rankguard.supervisor.attempt.live import Attempt
from rankguard.supervisor.attempt.tracker import tick_s
from rankguard.supervisor.observers.base import Observer
from rankguard.supervisor.output.journal import Journal

_RATE_OVER_S = 5
_TIMELINE_EVERY_S = 10
_LEDGER_EVERY_S = 3
_GAP_WORTH_SAVING_S = 1


def save_stacks(
    attempt: Attempt, journal: Journal, snapshot: Snapshot, asked: bool = False
) -> None:
    number = None if asked else attempt.launched.number
    snapshot = timeouts.as_judged(snapshot)
    record = partial(
        records.stacks_record, snapshot, dict(attempt.gpus), time.time(), attempt.library_reports
    )
    journal.write(lambda: journal.run.write_stacks(number, record()), ("stacks", number))


class StatusFile(Observer):
    task = "writing the status"

    def begin(self) -> None:
        self._earlier: deque[Snapshot] = deque()

    def observe(self, snapshot: Snapshot) -> None:
        if self._attempt.tracker.is_resuming:  # The last status is better than a blank one.
            return
        self._forget_another_world(snapshot)
        every_s = 4 * tick_s(len(snapshot.ranks))
        if not self._earlier or snapshot.elapsed_s - self._earlier[-1].elapsed_s >= every_s:
            self.finish(snapshot)

    def _forget_another_world(self, snapshot: Snapshot) -> None:
        first = self._earlier[0] if self._earlier else snapshot
        if (first.world, len(first.ranks)) != (snapshot.world, len(snapshot.ranks)):
            self._earlier.clear()

    def finish(self, snapshot: Snapshot) -> None:
        self._forget_another_world(snapshot)
        earlier = self._earlier[0] if self._earlier else snapshot
        self._earlier.append(snapshot)
        while snapshot.elapsed_s - self._earlier[0].elapsed_s > _RATE_OVER_S:
            self._earlier.popleft()  # A large job's snapshots are too big to keep several.
        status = partial(records.status_record, snapshot, earlier, self._number, time.time())
        self._journal.write(lambda: self._journal.run.write_status(status()), "status")


class History(Observer):
    """Keeps the attempt's ledger and timeline, and the metrics that come of them.

    They are of one world. Of several, the one that has lasted longest is likely the training.
    """

    task = "accounting for the time"
    is_of_one_world = True
    _ledger_due_s = _timeline_due_s = 0.0

    def begin(self) -> None:
        launched = self._attempt.launched
        ranks, age_s = len(self._attempt.host_of), self._attempt.clock.now() - launched.started
        self._tick_s, self._timeline = tick_s(ranks), records.TimelineKeeper()
        self._books = Bookkeeper(Ledger(launched=time.time() - age_s, ranks=ranks), self._tick_s)
        if self._attempt.is_inherited:
            self._journal.write(self._continue_the_earlier_ones)

    def _continue_the_earlier_ones(self) -> None:
        with suppress(DamagedFileError):
            earlier = self._journal.run.read_ledger(self._number)
            if earlier and earlier.ranks == self._books.ledger.ranks:
                self._books = Bookkeeper(earlier, self._tick_s)
        with suppress(DamagedFileError):
            if samples := self._journal.run.read_timeline(self._number):
                self._timeline = records.TimelineKeeper(samples)

    def observe(self, snapshot: Snapshot) -> None:
        if not self._attempt.tracker.is_resuming:
            self._add(snapshot, self._has_lasted_longest(snapshot), final=False)

    def finish(self, snapshot: Snapshot) -> None:
        """The verdict is not kept waiting for this."""
        is_kept = self._has_lasted_longest(snapshot)
        self._journal.write(lambda: self._add(snapshot, is_kept, final=True))

    def _has_lasted_longest(self, snapshot: Snapshot) -> bool:
        if not snapshot.world:
            return True
        lasted_s, attempt = snapshot.elapsed_s - snapshot.began_s, self._attempt
        attempt.longest_world_s = max(attempt.longest_world_s, lasted_s)
        return lasted_s == attempt.longest_world_s

    def _add(self, snapshot: Snapshot, is_kept: bool, final: bool) -> None:
        self._books.add(snapshot, final)
        self._timeline.add(snapshot, final)
        if not is_kept:
            return
        now, journal, number = snapshot.elapsed_s, self._journal, self._number
        run = journal.run
        if final or now >= self._ledger_due_s:
            self._ledger_due_s = now + max(_LEDGER_EVERY_S, 4 * self._tick_s)
            journal.write(lambda: run.write_ledger(number, self._books.ledger), ("ledger", number))
            if journal.metrics:
                journal.metrics.update(number, self._books.ledger, snapshot)
        if final or now >= self._timeline_due_s:
            self._timeline_due_s, key = now + _TIMELINE_EVERY_S, ("timeline", number)
            journal.write(lambda: run.write_timeline(number, self._timeline.record()), key)


class Successor(Observer):
    task = "saving the supervisor's state"

    def observe(self, snapshot: Snapshot) -> None:
        old, new = self._handover.state.learnt, self._attempt.tracker.learnt
        further = (new.all_began, new.all_joined) != (old.all_began, old.all_joined)
        if further or new.longest_gap_s > old.longest_gap_s + _GAP_WORTH_SAVING_S:
            self._handover.state.learnt = new
            self._handover.save()
