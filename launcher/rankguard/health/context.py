"""What the checks of one survey share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankguard.health.cluster import ANSWER_DEADLINE_S, Cluster
from rankguard.health.network import Networks
from rankguard.job.schema import Host
from rankguard.remote.fleet import Answers


class Trial(NamedTuple):
    """How a small job went: what its ranks printed, and what went wrong, if anything did."""

    output: str
    problem: str = ""
    crashed_hosts: tuple[str, ...] = ()


# Runs Python code on hosts through the job's launcher. The supervisor provides it.
Runner = Callable[[Sequence[Host], Networks, str, float], Trial]


@dataclass
class Context:
    cluster: Cluster
    hosts: tuple[Host, ...]
    networks: Networks
    run: Runner
    _answers: dict[str, Answers] = field(default_factory=dict)
    _locks: dict[str, threading.Lock] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [host.name for host in self.hosts]

    def probe(self, op: str, deadline_s: float = ANSWER_DEADLINE_S, **args: Any) -> Answers:
        """Asks every host, once however many checks want it. `spec=True` sends each its own."""
        with self._locks.setdefault(op, threading.Lock()):
            if op not in self._answers:
                requests = {
                    name: {**args, "spec": self.cluster.spec(name)} if "spec" in args else args
                    for name in self.names
                }
                self._answers[op] = self.cluster.fleet.ask(op, requests, deadline_s)
            return self._answers[op]
