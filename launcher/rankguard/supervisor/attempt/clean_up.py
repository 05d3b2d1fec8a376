"""Ends an attempt's processes on every host, once their last output has arrived."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from rankguard.cluster import Cluster
from rankguard.diagnosis.snapshot import Snapshot
from rankguard.supervisor.attempt.live import Attempt
from rankguard.wire.host.control import End, Halt

_LAUNCHER_EXIT_S = 3.0
_HOST_RETURNS_S = 3.0
_SOME_ARE_LATE_FROM_HOSTS = 1000
_HALT_DEADLINE_S = 8
_OUTPUT_STALLS_S = 5
_END_DEADLINE_S = 30


def end(
    attempt: Attempt,
    ended_well: bool,
    lets_go: bool = False,
    tend: Callable[[], None] = lambda: None,
) -> dict[str, str]:
    """Returns what went wrong, by host. `tend` is called during the wait for output."""
    clock, fleet = attempt.clock, attempt.cluster.fleet
    attempt.follow(attempt.tracker.worlds.commands)
    deadline, snapshot = clock.now() + _HOST_RETURNS_S, attempt.snapshot()
    while _awaits_a_host(attempt, snapshot) and clock.now() < deadline:
        snapshot = attempt.next_snapshot()
    there = [name for name in attempt.launched.orders if not snapshot.hosts[name].silent]
    lengths = fleet.ask_each(Halt(lets_go), there, _HALT_DEADLINE_S).results.values()
    _await_output(attempt, {rank: end for host in lengths for rank, end in host.items()}, tend)
    attempt.read_inbox()  # The last alerts are among it.
    # A silent host ends the job by itself when its lease runs out, so it is not waited for.
    silent = [name for name in attempt.launched.orders if name not in there]
    fleet.ask_each(End(), silent, 0)
    fleet.drop(*silent)
    is_clean = ended_well and all(rank.exit for rank in snapshot.ranks)
    return sweep(attempt.cluster, there, _LAUNCHER_EXIT_S if is_clean else 0)


def _awaits_a_host(attempt: Attempt, snapshot: Snapshot) -> bool:
    hosts = ((name, snapshot.hosts[name]) for name in attempt.launched.orders)
    silent = [name for name, host in hosts if host.silent and not host.lost]
    if attempt.is_turning:
        return True
    if len(snapshot.hosts) > _SOME_ARE_LATE_FROM_HOSTS:  # Those will get their `End` all the same.
        return not all(map(attempt.cluster.fleet.is_connected, silent))
    return bool(silent)


def _await_output(attempt: Attempt, lengths: Mapping[int, int], tend: Callable[[], None]) -> None:
    arrived, clock = attempt.inbox.output_ends, attempt.clock
    least, deadline = None, 0.0
    while missing := sum(max(0, end - arrived.get(rank, 0)) for rank, end in lengths.items()):
        if missing != least:
            least, deadline = missing, clock.now() + _OUTPUT_STALLS_S
        elif clock.now() > deadline:
            return
        tend()
        clock.wait(0.005)


def sweep(cluster: Cluster, names: Sequence[str], patience_s: float = 0) -> dict[str, str]:
    """Ends whatever bears the run's token on these hosts. Returns what went wrong, by host."""
    fleet = cluster.fleet
    answers = fleet.ask_each(End(patience_s), names, _END_DEADLINE_S)
    gone = [name for name in answers.errors if not fleet.is_connected(name)]
    if gone:  # A new agent sweeps up after the one that was lost.
        fleet.connect(map(cluster.target, gone), within_s=_HOST_RETURNS_S)
        answers.results.update(fleet.ask_each(End(), gone, _END_DEADLINE_S).results)
    unsure = {host: why for host, why in answers.errors.items() if host not in answers.results}
    fleet.drop(*unsure)
    return {
        **{host: f"did not confirm the clean-up ({why})" for host, why in unsure.items()},
        **{
            host: f"has processes that SIGKILL did not end: {', '.join(map(str, pids))}"
            for host, pids in answers.results.items()
            if pids
        },
    }
