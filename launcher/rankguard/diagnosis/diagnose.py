"""The order in which the rules are asked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from rankguard.diagnosis.rules import batches, collectives, deadlines, endings, failures, world
from rankguard.diagnosis.snapshot import Snapshot
from rankguard.diagnosis.stacks import positions
from rankguard.diagnosis.verdict import Verdict

RULES: tuple[Callable[[Snapshot], Verdict | None], ...] = (
    endings.host_lost,
    world.misplaced,
    world.wrong_size,
    endings.finished,
    world.resumed_differently,
    failures.proved_by_guard,
    failures.first_failure,
    batches.uneven,
    collectives.left_early,
    collectives.mismatch,
    failures.only_victims,
    endings.launcher_ended,
    deadlines.passed,
)


def diagnose(snapshot: Snapshot) -> Verdict | None:
    """None while the job is running and nothing is known to be wrong."""
    return _with_positions(snapshot, next(filter(None, (rule(snapshot) for rule in RULES)), None))


def concern(snapshot: Snapshot) -> Verdict | None:
    """A stall that is worth a warning, but not yet a stop."""
    return _with_positions(snapshot, deadlines.worrying(snapshot))


def _with_positions(snapshot: Snapshot, verdict: Verdict | None) -> Verdict | None:
    if verdict is None or verdict.kind in ("ok", "host_lost"):
        return verdict
    return replace(verdict, positions=positions(snapshot.ranks, snapshot.evidence, verdict.ranks))
