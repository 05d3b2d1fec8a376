"""A job's hosts, and the agents on them."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rankguard.health.finding import Finding, folded
from rankguard.job.load import LoadedJob
from rankguard.job.schema import Host
from rankguard.plan import launchers, ranks, ssh
from rankguard.plan.detect import MissingLauncherError, detect
from rankguard.plan.model import Placement, Programs, place
from rankguard.remote.fleet import Answers, Fleet, Target

ANSWER_DEADLINE_S = 30


class Cluster:
    def __init__(self, loaded: LoadedJob, environ: Mapping[str, str] = os.environ) -> None:
        self.loaded, self.job, self.environ = loaded, loaded.job, environ
        self.fleet = Fleet(self.job.timeouts.host_s, environ.get("RANKGUARD_TMPDIR") or "/tmp")
        self.programs = Programs("")
        self.facts: dict[str, Any] = {}
        self.hosts = {host.name: host for host in (*loaded.hosts, *loaded.spares)}
        # The head always has an agent, to run the launcher. It may be a host of the job too.
        local = next(filter(self.is_local, loaded.hosts), None)
        self.head = local.name if local else f"{socket.gethostname()}(head)"
        self.hosts.setdefault(self.head, Host(self.head, python=sys.executable))

    def is_local(self, host: Host) -> bool:
        return self.job.launcher != "srun" and ssh.is_local(host, self.job.ssh)

    def spec(self, name: str) -> dict[str, Any]:
        host = self.hosts[name]
        local = name == self.head or self.is_local(host)
        return ranks.host_spec(self.loaded, host, local, self.fleet.scratch, self.environ)

    def target(self, name: str) -> Target:
        host = self.hosts[name]
        python = self.loaded.python_on(host)
        if name == self.head or self.is_local(host):
            return Target(name, python)
        if self.job.launcher != "srun":
            return Target(name, python, ssh.options(host, self.job.ssh))
        srun = ["srun", "--overlap", "--mpi=none", "--export=ALL", "--chdir=/", "--cpu-bind=none"]
        srun += ["--nodes=1", "--ntasks=1", f"--nodelist={name}", "--job-name=rankguard"]
        return Target(name, python, None, srun, launchers.without_allocation_shape(self.environ))

    def place(self, hosts: Sequence[Host]) -> tuple[Placement, ...]:
        def is_head(host: Host) -> bool:  # under any name
            return bool(self.facts[host.name]["network_id"] == self.facts[self.head]["network_id"])

        return place(launchers.in_rank_order(hosts, self.job, self.programs, is_head))

    def find_launcher(self) -> Finding:
        if self.job.launcher == "srun" and "SLURM_JOB_ID" not in self.environ:
            advice = "Run it under salloc or sbatch. `rankguard plan --sbatch` writes the script."
            return Finding("fail", "launcher: srun needs a Slurm allocation", advice)
        try:
            self.programs = detect(self.loaded, self.environ)
        except MissingLauncherError as error:
            return Finding("fail", str(error).rstrip("."), error.advice)
        family = launchers.FAMILIES.get(self.programs.family)
        mpi = f", {family.title} {self.programs.version}" if family else ""
        return Finding("pass", f"{self.job.launcher}{mpi}")

    def connect(self, names: Sequence[str]) -> list[Finding]:
        failures = self.fleet.connect(map(self.target, dict.fromkeys([*names, self.head])))
        results = {name: Finding("pass", "logged in") for name in names}
        for name in filter(lambda name: self.is_local(self.hosts[name]), names):
            results[name] = Finding("skipped", "this machine needs no SSH")
        for name, error in failures.items():
            results[name] = Finding("fail", str(error), error.advice)
        return folded("ssh", results)

    def gather_facts(self, names: Sequence[str], count_gpus: bool) -> Answers:
        recipe = {f"recipe/{name}": text for name, text in self.loaded.recipe_files.items()}
        if recipe:
            self.fleet.ask_each("write", names, ANSWER_DEADLINE_S, files=recipe)
        requests = {}
        for name in dict.fromkeys([*names, self.head]):
            spec = self.spec(name)
            requests[name] = {
                "spec": spec,
                "script": ranks.script_of(spec["command"]),
                "programs": [family.daemon for family in launchers.FAMILIES.values()],
                "path": launchers.search_path(self.programs),
                "count_gpus": count_gpus,
            }
        answers = self.fleet.ask("basics.facts", requests, ANSWER_DEADLINE_S)
        self.facts.update(answers.results)
        return answers
