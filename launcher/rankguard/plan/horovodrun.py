"""horovodrun, with MPI or Gloo. Its tuning flags are only variables, which the shim sets."""

from __future__ import annotations

import shlex

from rankguard.plan import mpich, openmpi
from rankguard.plan.model import Command, Launch

_NEVER_S = "2000000"  # rankguard's own start timeout applies


def command(launch: Launch) -> Command:
    hosts, files = launch.hosts("-H", "--hostfile", "{} slots={}")
    argv = [launch.programs.horovodrun, "-np", str(len(launch.placements)), *hosts]
    argv += ["--disable-cache", "--start-timeout", _NEVER_S]
    argv += ["--network-interface", launch.control.interfaces[launch.head]]
    if launch.job.horovod.controller == "gloo":
        return Command([*argv, "--gloo", *launch.shim("HOROVOD_RANK")], files=files)
    family = mpich if launch.programs.family == "mpich" else openmpi
    argv += ["--mpi", f"--mpi-args={shlex.join([*family.options(launch), *launch.job.mpi_args])}"]
    if family is mpich:
        # horovodrun looks for this word in the banner, and recent ones say only "HYDRA".
        mpirun = shlex.quote(launch.programs.mpirun)
        files["bin/mpirun"] = (
            f'#!/bin/sh\n[ "$1" != --version ] || echo MPICH\nexec {mpirun} "$@"\n'
        )
    else:
        # Open MPI 5 misreads horovodrun's default, and an empty value brings that back.
        argv.append(f"--binding-args={shlex.join(openmpi.binding(launch)) or ' '}")
    return Command([*argv, *launch.shim(family.RANK_VARIABLE)], files=files)
