"""A job's state, stacks and history as the plain data that the run directory stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rankguard.diagnosis import stacks
from rankguard.diagnosis.snapshot import Snapshot, is_finishing, is_waiting
from rankguard.wire.report import RankReport

_MOST_SAMPLES = 240
_MOST_RANKS_CHARTED = 128
_STALLED_AFTER_S = 1.0


def status_rows(snapshot: Snapshot, earlier: Snapshot) -> list[dict[str, Any]]:
    span_s = snapshot.elapsed_s - earlier.elapsed_s
    return [
        {
            "rank": rank.rank,
            "host": host,
            "step": rank.step if rank.stage else None,
            "rate": round((rank.step - old.step) / span_s, 2) if old.stage and span_s > 0 else None,
            "phase": rank.phases[-1].name if rank.phases else "",
            "state": "silent" if snapshot.hosts[host].silent else stacks.condition(rank, None),
            "idle_s": rank.idle_s,
        }
        for rank, old, host in zip(snapshot.ranks, earlier.ranks, snapshot.host_of, strict=True)
    ]


def stacks_record(snapshot: Snapshot, gpus: Mapping[str, list[str]]) -> dict[str, Any]:
    processes = []
    for rank in snapshot.ranks:
        found = snapshot.evidence.get(rank.rank)
        if found is not None:
            recent = [
                {"operation": c.operation, "where": c.where, "seq": c.seq, "open": c.open}
                for c in rank.recent
            ]
            processes.append(
                {
                    **{key: value for key, value in vars(found).items() if key != "threads"},
                    "spinning": [asdict(thread) for thread in found.spinning],
                    "host": snapshot.host_of[rank.rank],
                    "collectives": recent,
                }
            )
    return {
        "positions": [asdict(row) for row in stacks.positions(snapshot.ranks, snapshot.evidence)],
        "stacks": [asdict(stack) for stack in stacks.merge(snapshot.evidence)],
        "processes": processes,
        "gpus": {host: lines for host, lines in gpus.items() if lines},
    }


def _mode(rank: RankReport) -> str:
    if not rank.stage or rank.stage == "joining":
        return "ended" if rank.exit else "unguarded" if rank.unguarded else "starting"
    if is_finishing(rank):
        return "ended"
    if rank.idle_s < _STALLED_AFTER_S:
        return "stepping"
    return "waiting" if is_waiting(rank) else "no progress"


class Timeline:
    """Evenly spaced samples of each rank's step and mode. It thins itself as the run grows."""

    def __init__(self) -> None:
        self.samples: list[dict[str, Any]] = []
        self._interval_s = 0.25

    def add(self, snapshot: Snapshot, final: bool = False) -> None:
        if (
            self.samples
            and snapshot.elapsed_s - self.samples[-1]["t"] < self._interval_s
            and not final
        ):
            return
        ranks = snapshot.ranks[:_MOST_RANKS_CHARTED]
        self.samples.append(
            {
                "t": round(snapshot.elapsed_s, 2),
                "steps": [rank.step for rank in ranks],
                "modes": [_mode(rank) for rank in ranks],
            }
        )
        if len(self.samples) > _MOST_SAMPLES and not final:
            self.samples, self._interval_s = self.samples[::2], 2 * self._interval_s
