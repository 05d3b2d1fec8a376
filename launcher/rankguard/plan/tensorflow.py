"""Roles and `TF_CONFIG` for a tf.distribute cluster."""

from __future__ import annotations

import json
from collections.abc import Sequence

from rankguard.job.schema import TensorFlow


def roles(cluster: TensorFlow, size: int) -> list[tuple[str, int]]:
    """Each rank's task: the chief first, then workers, then parameter servers."""
    chiefs = int(cluster.chief or cluster.ps > 0)
    counts = [("chief", chiefs), ("worker", size - chiefs - cluster.ps), ("ps", cluster.ps)]
    return [(role, index) for role, count in counts for index in range(count)]


def configs(cluster: TensorFlow, endpoints: Sequence[str]) -> list[str]:
    tasks = roles(cluster, len(endpoints))
    spec: dict[str, list[str]] = {}
    for (role, _), endpoint in zip(tasks, endpoints, strict=True):
        spec.setdefault(role, []).append(endpoint)
    return [json.dumps({"cluster": spec, "task": {"type": role, "index": i}}) for role, i in tasks]
