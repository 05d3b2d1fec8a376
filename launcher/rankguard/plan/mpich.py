"""MPICH, and the others that start through Hydra: Intel MPI and MVAPICH."""

from __future__ import annotations

from rankguard.plan.model import Command, Launch

RANK_VARIABLE = "PMI_RANK"


def options(launch: Launch) -> list[str]:
    # Hydra's proxies call back by host name otherwise, which may resolve to another network.
    address = launch.control.addresses[launch.head]
    return ["-launcher", "ssh", "-launcher-exec", launch.ssh, "-localhost", address, "-genvnone"]


def command(launch: Launch) -> Command:
    hosts, files = launch.hosts("-hosts", "-f", "{}:{}")
    argv = [launch.programs.mpirun, *options(launch), *hosts, *launch.job.mpi_args]
    argv += ["-np", str(len(launch.placements)), "-wdir", "/", *launch.shim(RANK_VARIABLE)]
    return Command(argv, files=files)
