"""A launch as far as it can be known without contacting a host."""

from __future__ import annotations

from dataclasses import replace

from rankguard.job.load import LoadedJob
from rankguard.plan.launchers import in_rank_order
from rankguard.plan.model import Launch, Programs, Route, filled, place
from rankguard.plan.ssh import is_local

INTERFACE, SCRATCH = "INTERFACE", "/tmp/rankguard-RUN"
_HEAD = "head"


def preview(loaded: LoadedJob, programs: Programs) -> Launch:
    job = loaded.job
    # `slots: auto` is not known yet. Spread the ranks as evenly filled hosts would.
    share = -(-(job.ranks or 1) // len(loaded.hosts))
    hosts = filled([replace(host, slots=host.slots or share) for host in loaded.hosts], job.ranks)
    placements = place(in_rank_order(hosts, job, programs, lambda host: is_local(host, job.ssh)))
    if all(is_local(host, job.ssh) for host in hosts):
        route = Route({_HEAD: "lo"}, {_HEAD: "127.0.0.1"})
    else:
        name = INTERFACE if job.network.interface == "auto" else job.network.interface
        route = Route({_HEAD: name}, {_HEAD: "ADDRESS"}, name)
    return Launch(job, placements, programs, SCRATCH, "attempt-1", _HEAD, route, route)
