"""What a launch command is made from, and what it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rankguard.job.schema import Host, Job

_LONGEST_HOST_ARGUMENT = 2000


@dataclass(frozen=True)
class Placement:
    rank: int
    host: str
    local_rank: int
    local_size: int


@dataclass(frozen=True)
class Programs:
    """The head's launchers."""

    family: str  # a key of `launchers.FAMILIES`, or empty if no mpirun is needed or found
    mpirun: str = "mpirun"
    version: str = ""
    horovodrun: str = "horovodrun"
    srun_mpi: str = "pmix"


@dataclass(frozen=True)
class Route:
    """A network: each host's interface and address on it."""

    interfaces: dict[str, str] = field(default_factory=dict)
    addresses: dict[str, str] = field(default_factory=dict)
    selector: str = "lo"  # how Open MPI is told of it: one name, or subnets


@dataclass(frozen=True)
class Launch:
    job: Job
    placements: tuple[Placement, ...]
    programs: Programs
    scratch: str
    attempt: str
    head: str
    control: Route  # between the launcher and its daemons
    data: Route  # between the ranks

    def ranks_by_host(self) -> dict[str, int]:
        return {place.host: place.local_size for place in self.placements}

    def shim(self, rank_variable: str) -> list[str]:
        return ["/bin/sh", f"{self.scratch}/shim", self.attempt, rank_variable]

    @property
    def ssh(self) -> str:
        return f"{self.scratch}/bin/ssh"

    def hosts(self, flag: str, file_flag: str, line: str) -> tuple[list[str], dict[str, str]]:
        """Arguments that name the hosts, and the file that holds a list too long for them."""
        counts = self.ranks_by_host().items()
        listed = ",".join(f"{host}:{count}" for host, count in counts)
        if len(listed) <= _LONGEST_HOST_ARGUMENT:
            return [flag, listed], {}
        text = "".join(line.format(host, count) + "\n" for host, count in counts)
        return [file_flag, f"{self.scratch}/hosts"], {"hosts": text}


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # for the head's scratch directory


def filled(hosts: Sequence[Host], ranks: int | None) -> list[Host]:
    """The hosts that get ranks, with as many slots as they get. Each is filled in turn."""
    used, left = [], ranks
    for host in hosts:
        count = host.slots or 1
        if left is not None:
            count, left = min(count, left), max(0, left - count)
        if count:
            used.append(replace(host, slots=count))
    return used


def place(hosts: Sequence[Host]) -> tuple[Placement, ...]:
    placements: list[Placement] = []
    for host in hosts:
        first, count = len(placements), host.slots or 1
        placements += [Placement(first + local, host.name, local, count) for local in range(count)]
    return tuple(placements)


def sets_option(arguments: Sequence[str], *names: str) -> bool:
    """Open MPI refuses an option that is given twice, so the user's replaces ours."""
    return any(word.lstrip("-").partition("=")[0] in names for word in arguments)
