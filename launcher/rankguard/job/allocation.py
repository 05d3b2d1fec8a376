"""The hosts and slots of the Slurm allocation that this process is in."""

from __future__ import annotations

import re
from collections.abc import Mapping

from rankguard.job.errors import JobError, quoted
from rankguard.job.hosts import MAX_HOSTS, expand, split_list
from rankguard.job.schema import Host


def allocated_hosts(environ: Mapping[str, str]) -> tuple[Host, ...]:
    """Empty outside an allocation."""
    nodes = environ.get("SLURM_JOB_NODELIST", "")
    if not nodes:
        return ()
    names = [name for word in split_list(nodes) for name in expand(word, "SLURM_JOB_NODELIST")]
    layout = environ.get("SLURM_TASKS_PER_NODE", f"1(x{len(names)})")
    slots: list[int] = []
    for part in layout.split(","):
        match = re.fullmatch(r"(\d{1,6})(?:\(x(\d{1,6})\))?", part)
        if match and len(slots) <= MAX_HOSTS:
            slots += [int(match[1])] * int(match[2] or 1)
    if len(slots) != len(names):
        raise JobError(
            "SLURM_TASKS_PER_NODE",
            f"{quoted(layout)} does not fit the {len(names)} nodes of {quoted(nodes)}. "
            "Run rankguard from the batch script, not under srun, or name the hosts with -H.",
        )
    return tuple(Host(name, count) for name, count in zip(names, slots, strict=True) if count)
