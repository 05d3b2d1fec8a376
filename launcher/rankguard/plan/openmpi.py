"""Open MPI 4 and 5. Version 5 ignores 4's `orte_*` settings in silence, so each has its own."""

from __future__ import annotations

from rankguard.plan.model import Command, Launch, sets_option

RANK_VARIABLE = "OMPI_COMM_WORLD_RANK"


def _settings(launch: Launch) -> list[tuple[str, str, str]]:
    selector = launch.control.selector
    # No tree: it would need SSH between the workers.
    if launch.programs.family == "openmpi4":
        return [
            ("--mca", "plm_rsh_agent", launch.ssh),
            ("--mca", "plm_rsh_no_tree_spawn", "1"),
            ("--mca", "oob_tcp_if_include", selector),
            ("--mca", "orte_keep_fqdn_hostnames", "1"),
            ("--mca", "orte_tmpdir_base", f"{launch.scratch}/{launch.attempt}"),
        ]
    return [
        ("--prtemca", "plm_ssh_agent", launch.ssh),
        ("--prtemca", "plm_ssh_no_tree_spawn", "1"),
        # Version 5 refuses loopback here. On one machine it has no daemons to reach anyway.
        *[("--prtemca", "prte_if_include", selector)] * (selector != "lo"),
        ("--prtemca", "prte_keep_fqdn_hostnames", "1"),
        ("--prtemca", "prte_tmpdir_base", f"{launch.scratch}/{launch.attempt}"),
    ]


def options(launch: Launch) -> list[str]:
    own = launch.job.mpi_args
    chosen = [row for row in _settings(launch) if not sets_option(own, row[1])]
    return [word for row in chosen for word in row]


def binding(launch: Launch) -> list[str]:
    """Training is multi-threaded, and Open MPI's default would bind each rank to one core."""
    own = launch.job.mpi_args
    bind = [] if sets_option(own, "bind-to") else ["--bind-to", "none"]
    return bind + ([] if sets_option(own, "map-by", "N", "npernode") else ["--map-by", "slot"])


def command(launch: Launch) -> Command:
    hosts, files = launch.hosts("-H", "--hostfile", "{} slots={}")
    own = launch.job.mpi_args
    root = [] if sets_option(own, "allow-run-as-root") else ["--allow-run-as-root"]
    argv = [launch.programs.mpirun, *root, "-np", str(len(launch.placements)), *hosts]
    argv += [*binding(launch), *options(launch), *own, *launch.shim(RANK_VARIABLE)]
    return Command(argv, files=files)
