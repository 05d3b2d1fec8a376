"""srun commands and batch scripts."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence

from rankguard.job.load import LoadedJob
from rankguard.plan.model import Command, Launch, Placement, sets_option

_CLEAN_UP_S = 30


def command(launch: Launch) -> Command:
    own, hosts = launch.job.mpi_args, launch.ranks_by_host()
    argv = ["srun", "--overlap", "--export=ALL", "--chdir=/", "--kill-on-bad-exit=0", "--wait=0"]
    argv += [f"--ntasks={len(launch.placements)}", f"--nodes={len(hosts)}"]
    argv += ["--distribution=arbitrary"]
    argv += [] if sets_option(own, "mpi") else [f"--mpi={launch.programs.srun_mpi}"]
    argv += [] if sets_option(own, "cpu-bind") else ["--cpu-bind=none"]
    return Command(
        [*argv, *own, *launch.shim("SLURM_PROCID")],
        env={"SLURM_HOSTFILE": f"{launch.scratch}/hosts"},
        files={"hosts": "".join(f"{place.host}\n" for place in launch.placements)},
    )


def batch_script(
    loaded: LoadedJob, placements: Sequence[Placement], directory: str, argv: Sequence[str]
) -> str:
    """Asks Slurm for the job's shape. Which nodes it gets is Slurm's choice."""
    counts = {place.host: place.local_size for place in placements}
    lines = ["#!/bin/bash", f"#SBATCH --job-name={loaded.name}", f"#SBATCH --nodes={len(counts)}"]
    if len(set(counts.values())) == 1:
        lines.append(f"#SBATCH --ntasks-per-node={placements[0].local_size}")
    else:
        lines.append(f"#SBATCH --ntasks={len(placements)}")
    lines += [
        f"#SBATCH --signal=B:TERM@{math.ceil(loaded.job.timeouts.grace) + _CLEAN_UP_S}",
        "# Add your site's --partition, --time, --cpus-per-task and --gpus-per-node above.",
        "",
        f"cd {shlex.quote(directory)}",
        "# exec, so that Slurm's signal reaches rankguard.",
        f"exec {shlex.join(argv)}",
    ]
    return "\n".join(lines) + "\n"
