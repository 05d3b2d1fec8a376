"""A real slurmctld on a cluster's head, and a slurmd on each worker."""

from __future__ import annotations

import os

from testbed.hosts import Cluster, wait_for

TOOLS = ("/usr/sbin/munged", "/usr/sbin/slurmctld", "/usr/sbin/slurmd", "sbatch", "srun")


def start_slurm(cluster: Cluster) -> dict[str, str]:
    """Returns the variables that Slurm's commands need. The daemons end with the cluster."""
    folder, workers = cluster.folder, cluster.names[1:]
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    settings = {
        "ClusterName": "testbed",
        "SlurmctldHost": "n0",
        "SlurmUser": "root",
        "AuthInfo": "socket=/run/munge.socket",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0",
        "StateSaveLocation": "/run/slurm-state",
        "SlurmdSpoolDir": "/run/slurm-spool",
        "SlurmctldLogFile": f"{folder}/slurmctld.log",
        "SlurmdLogFile": f"{folder}/slurmd-%n.log",
        "ReturnToService": "2",
        "NodeName": f"{','.join(workers)} CPUs=4",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    (folder / "slurm.conf").write_text(
        "".join(f"{key}={value}\n" for key, value in settings.items())
    )
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    export = f"export SLURM_CONF={env['SLURM_CONF']}"
    for name in cluster.names:
        files = " ".join(f"--{kind}-file=/run/munge.{kind}" for kind in ("log", "pid", "seed"))
        files += " --socket=/run/munge.socket"
        cluster.shell(
            name,
            f"""{export}; exec >>{folder}/{name}.log 2>&1; mkdir /run/slurm-state /run/slurm-spool
            /usr/sbin/munged --force --key-file={folder}/munge.key {files}
            /usr/sbin/{"slurmd" if name in workers else "slurmctld"}""",
        )
    idle = f"{export}; sinfo --noheader --Node --format=%t || true"
    wait_for(lambda: cluster.shell("n0", idle).split() == ["idle"] * len(workers), "Slurm's nodes")
    return env
