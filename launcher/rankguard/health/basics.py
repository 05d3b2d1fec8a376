"""Whether each host has what the command needs to start."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from rankguard.health.cluster import Cluster
from rankguard.health.finding import Finding, compared, folded
from rankguard.plan import launchers, ranks

_SHARE = "Put it on shared storage, or copy it there."


def _interpreter(cluster: Cluster, name: str) -> Finding:
    wanted = cluster.loaded.python_on(cluster.hosts[name])
    if cluster.facts[name]["python"]:
        return Finding("pass", wanted)
    if cluster.job.setup and not cluster.spec(name)["python_is_chosen"]:
        return Finding("skipped", "setup chooses the Python")
    advice = "Install the environment at that path, or set python, for the job or for that host."
    return Finding("fail", f"there is no Python at {wanted}", advice)


def _workdir(cluster: Cluster, name: str) -> Finding:
    if not cluster.job.command:
        return Finding("skipped", "no job was given")
    if cluster.facts[name]["workdir"]:
        return Finding("pass", cluster.job.workdir)
    return Finding("fail", f"the working directory {cluster.job.workdir} is missing", _SHARE)


def _command(cluster: Cluster, name: str) -> Finding:
    job, facts = cluster.job, cluster.facts[name]
    script = ranks.script_of(job.command)
    if not (job.command and facts["workdir"]):
        return Finding("skipped", "no job was given" if not job.command else "no working directory")
    if job.setup:  # it may change directory and PATH
        if script and not facts["script"] and not any("cd " in line for line in job.setup):
            return Finding("warn", f"the script {script} is missing before setup runs", _SHARE)
        return Finding("skipped", "setup may change where the command is found")
    if not facts["command"] and facts["python"]:
        advice = "Install it there, make it executable, or give its path. For a script, write "
        return Finding("fail", f"cannot run {job.command[0]}", advice + '"python SCRIPT".')
    if script and not facts["script"]:
        where = os.path.join(job.workdir, script)
        return Finding("fail", f"the script {where} is missing or unreadable", _SHARE)
    return Finding("pass", script or job.command[0])


def _daemon(cluster: Cluster, name: str) -> Finding:
    family = launchers.FAMILIES.get(cluster.programs.family)
    if family is None or not launchers.uses_mpirun(cluster.job) or name == cluster.head:
        return Finding("skipped", "no MPI daemon is started here")
    if cluster.facts[name]["programs"][family.daemon]:
        return Finding("pass", f"{family.daemon} is found")
    detail = f"{family.daemon} is not found by a non-interactive shell"
    advice = f"Install the same MPI at {launchers.search_path(cluster.programs)} there."
    # Some builds keep the daemon off every PATH and start it by its full name.
    findable = cluster.facts.get(cluster.head, {}).get("programs", {}).get(family.daemon)
    return Finding("fail", detail, advice) if findable else Finding("skipped", "not on any PATH")


def findings(cluster: Cluster, names: Sequence[str], strict: bool) -> list[Finding]:
    """Scripts that differ may be meant to, so only `strict` fails them."""
    found = []
    for check, judge in [
        ("software.interpreter", _interpreter),
        ("software.workdir", _workdir),
        ("software.command", _command),
        ("software.mpi_daemon", _daemon),
    ]:
        found += folded(check, {name: judge(cluster, name) for name in names})
    hashes = {
        name: cluster.facts[name]["script"] for name in names if cluster.facts[name]["script"]
    }
    for finding in compared("software.script", "script hash", hashes, "Copy the script again."):
        found.append(finding if strict or not finding.blocks else replace(finding, status="warn"))
    return found
