"""Which ranks hold a stalled job up, and how much of a stall counts where hosts are late."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rankguard.diagnosis import history, libraries
from rankguard.diagnosis.evidence.activity import (
    Doing,
    activity_advice,
    doing_of,
    proxy_advice,
    set_apart,
    shutdown_call,
    stuck_at,
)
from rankguard.diagnosis.evidence.mpi import mpi_call
from rankguard.diagnosis.evidence.stacks import own_line
from rankguard.diagnosis.fact import Fact
from rankguard.diagnosis.graph.culprits import Search, also_held
from rankguard.diagnosis.graph.waits import Meeting, graph_of, issued
from rankguard.diagnosis.rules.deadlocks import Deadlock, crossed_groups_advice, deadlock
from rankguard.diagnosis.rules.departures import LeftWhileAwaited
from rankguard.diagnosis.snapshot import Snapshot
from rankguard.diagnosis.state import (
    awaits_only_messages,
    has_left,
    is_stopped,
    unit_of,
    wait_of,
    works_aside,
)
from rankguard.diagnosis.verdict import Verdict, seconds, sentence, who
from rankguard.wire.encoding.frozen import frozen
from rankguard.wire.encoding.ranges import ranks_text
from rankguard.wire.kinds import CallKind, Kind, Stage
from rankguard.wire.rank.report import Call, RankReport

_ON_NO_ONE = (CallKind.COMPUTE, CallKind.JOIN)


_MOST_RANKS_COMPARED = 1000


@frozen
class Stalled(Fact):
    lasted_s: float
    operation: str  # The victims wait in this, or else all of the ranks do. It may be empty.
    victims: tuple[int, ...]
    polling: tuple[int, ...]  # These are not named, since they keep polling.
    delivered: set[int]  # These are not named, since they have sent their messages.

    def verdict(self, snapshot: Snapshot) -> Verdict:
        name, at, lasted = self.subject(snapshot), self.at_step(snapshot), seconds(self.lasted_s)
        if self.victims and all(rank.process.unseen for rank in snapshot.of(self.ranks)):
            return Verdict(
                self.kind,
                f"{sentence(who(snapshot, self.victims))} waited {lasted} in {self.operation}, "
                f"for one or more that are out of sight: {ranks_text(self.ranks)}.",
                "Look at those ranks where they run, as with `rankguard diagnose`.",
                step=snapshot.step_of(snapshot.ranks[self.victims[0]]),
                unit=unit_of(snapshot.of(self.victims[:1])),
            )
        advice = activity_advice(self.ranks, snapshot)
        blames_all = len(self.ranks) == len(snapshot.ranks) > 1
        out_of_step = self._out_of_step(snapshot)
        if blames_all and out_of_step:
            summary = f"All ranks stood still for {lasted}{at}, in different calls."
        elif blames_all:
            inside = f", inside {self.operation}" if self.operation else ""
            summary = f"All ranks stood still for {lasted}{at}{inside}."
            summary += " The evidence singles no rank out."
            advice = _advice_on_all(self, snapshot)
        elif self.victims:
            verb = "froze" if self.kind == Kind.FROZEN else "stalled"
            summary = (
                f"{name} {verb}{at}. {sentence(ranks_text(self.victims))} waited {lasted} "
                f"for {self.them} in {self.operation}."
            )
        else:
            summary = f"{name} made no progress for {lasted}{at}."
        summary += also_held(graph_of(snapshot), self.ranks, self.victims)
        if self.polling:
            summary += f" Meanwhile {ranks_text(self.polling)} kept polling."
        if self.delivered:
            have = "has" if len(self.delivered) == 1 else "have"
            advice += (
                f" The receive takes any source, but {ranks_text(self.delivered)} {have} delivered."
            )
        first = snapshot.ranks[self.ranks[0]]
        advice = out_of_step or self._on_the_way(snapshot) + advice
        return self.blame(snapshot, summary, advice, stuck_at(snapshot, first))

    def _out_of_step(self, snapshot: Snapshot) -> str:
        """Empty unless a blamed rank waits in one collective, and another rank in another."""
        numbers = (*self.ranks[:_MOST_RANKS_COMPARED], *self.victims[:1])
        waits = {rank.rank: wait_of(rank) for rank in snapshot.of(numbers)}
        calls = {n: wait.calls[0] for n, wait in waits.items() if wait and wait.main and wait.calls}
        first = self.ranks[0]
        late, awaited = snapshot.ranks[first], calls.get(numbers[-1])
        has_come = awaited and 0 < awaited.seq <= (issued(late, awaited.group) or 0)
        is_on_cpu = not any(each.is_on_gpu for each in late.calls.progress)
        is_alone = history.lone_deed_text(snapshot, self.ranks, self.victims)
        if first not in calls and has_come and is_on_cpu and is_alone:
            # A library has issued a collective for it, and waits where no hook is.
            where = own_line(late, snapshot.evidence.get(first))
            calls[first] = Call("a collective inside the library", where=where)
        own = calls.get(first)
        if own is None or not own.kind.is_collective or self.kind == Kind.FROZEN:
            return ""
        line = own.group, own.operation, own.where
        others = [
            n for n, call in calls.items() if (call.group, call.operation, call.where) != line
        ]
        if others and (parting := history.parting_of(snapshot, [first], others, calls)):
            return history.told(snapshot, parting)
        ordered = [c for n, c in calls.items() if n in self.ranks and c.kind == CallKind.ORDERED]
        is_crossed = len({call.group for call in ordered}) > 1
        return crossed_groups_advice(snapshot, first, ordered) if is_crossed else ""

    def _on_the_way(self, snapshot: Snapshot) -> str:
        """What the late rank has begun, and what its victims' call is for."""
        hidden = libraries.hidden_call(Call(self.operation))
        return history.lone_deed_text(snapshot, self.ranks, self.victims) + (
            f"{hidden.cause} " if hidden else ""
        )


def kind_of(rank: RankReport) -> Kind:
    return Kind.FROZEN if is_stopped(rank) else Kind.HANG


def explain(
    snapshot: Snapshot,
    search: Search,
    suspects: Sequence[int],
    meeting: Meeting | None,
    stalled_s: float,
) -> Fact:
    """With no `meeting`, the victims are those in the same call as the one that waited longest."""
    cycle = None if search.roots else _cycle(snapshot, stalled_s)
    if cycle and search.reached.issuperset(cycle.held):
        return cycle
    culprits = set_apart(snapshot, suspects)
    delivered = search.have_delivered(rank.rank for rank in culprits) if search.roots else set()
    culprits = [rank for rank in culprits if rank.rank not in delivered]
    numbers, first = tuple(rank.rank for rank in culprits), culprits[0]
    call, waiters = (meeting.call, meeting.waiters) if meeting else _longest_wait(snapshot, numbers)
    victims = tuple(sorted(set(waiters).difference(numbers)))
    if call is not None and victims and all(map(has_left, culprits)):
        return LeftWhileAwaited(Kind.EARLY_EXIT, numbers, victims, call, stalled_s)
    operations = {wait.operation for wait in map(wait_of, culprits) if wait}
    all_are_in_it = len(set(waiters)) == len(numbers) and len(operations) < 2
    operation = call.operation if call and (victims or all_are_in_it) else ""
    others = snapshot.of(sorted(set(suspects).difference(numbers)))
    polling = tuple(rank.rank for rank in others if rank.calls.polls and not wait_of(rank))
    return Stalled(kind_of(first), numbers, stalled_s, operation, victims, polling, delivered)


def _cycle(snapshot: Snapshot, stalled_s: float) -> Deadlock | None:
    """One that only time could show: no rank has given up polling, and no free thread has come."""
    if stalled_s > snapshot.limits.stop_after:
        ranks = tuple(
            replace(rank, calls=replace(rank.calls, has_free_thread=False))
            if rank.calls.has_free_thread and not works_aside(rank, stalled_s / 2)
            else rank
            for rank in snapshot.ranks
        )
        snapshot = replace(snapshot, ranks=ranks)
    return deadlock(snapshot)


def _longest_wait(snapshot: Snapshot, culprits: Sequence[int]) -> tuple[Call | None, list[int]]:
    waits = {rank.rank: wait for rank in graph_of(snapshot).blocked if (wait := wait_of(rank))}
    waits = {n: w for n, w in waits.items() if any(c.kind not in _ON_NO_ONE for c in w.calls)}
    blamed = set(culprits)
    waits = {number: wait for number, wait in waits.items() if number not in blamed} or waits
    if not waits:
        return None, []
    longest = max(waits.values(), key=lambda wait: wait.age_s)
    alike = [number for number, wait in waits.items() if wait.operation == longest.operation]
    call = longest.calls[0] if len(longest.calls) == 1 else Call(kind=longest.calls[0].kind)
    return replace(call, operation=longest.operation, where=longest.where), alike


def _advice_on_all(fact: Stalled, snapshot: Snapshot) -> str:
    """It names no rank, and says of all only what is true of all."""
    doing = doing_of(snapshot, snapshot.ranks[fact.ranks[0]])
    if doing == Doing.UNGUARDED and any(map(mpi_call, snapshot.evidence.values())):
        return activity_advice(fact.ranks, snapshot)  # It lists where the ranks are in MPI.
    if doing in (Doing.IN_CALL, Doing.ASLEEP) and (told := proxy_advice(fact.ranks, snapshot)):
        return told
    doings = {doing_of(snapshot, rank) for rank in snapshot.ranks[:_MOST_RANKS_COMPARED]}
    if doings != {Doing.IN_CALL}:
        text = (doing if len(doings) == 1 else Doing.UNKNOWN).of_all
        return text.format(shutdown=shutdown_call(snapshot.evidence.get(fact.ranks[0])))
    if not fact.operation:
        return "The ranks wait in different calls. Compare those, and their sources and tags."
    if all(map(awaits_only_messages, snapshot.ranks[:_MOST_RANKS_COMPARED])):
        return "All wait for messages. Check that each receive has a send, with its source and tag."
    parts = ["the network"] * (not snapshot.is_one_machine) + ["the GPUs"] * snapshot.has_gpus
    look = f"Look at {' and '.join(parts)}, and at" if parts else "Look at"
    return f"{look} what the ranks give that call. If it is meant to be long, raise the timeout."


@frozen
class Timed:
    lasted_s: float
    ranks: list[int]  # These are the suspects, less any whose reports are overdue.


def on_hosts_of(snapshot: Snapshot, ranks: Sequence[int], age_s: float) -> float:
    """For a stall that the network between `ranks` could explain. Each outage restarts it."""
    hosts = (snapshot.hosts[snapshot.host_of[rank]] for rank in ranks)
    recovered_s = min((0 if host.silent else host.recovered_s for host in hosts), default=age_s)
    return min(age_s, snapshot.deadlines_apply_s, recovered_s)


def on_all_hosts(snapshot: Snapshot, age_s: float) -> float:
    recovered_s = snapshot.recovered_s if snapshot.is_current else 0
    return min(age_s, snapshot.deadlines_apply_s, recovered_s)


def on_culprits(snapshot: Snapshot, suspects: Sequence[int], age_s: float) -> Timed:
    """For a stall that any one of `suspects` is enough to explain."""
    heard = [number for number in suspects if number not in snapshot.late_ranks]
    on_all_s = on_all_hosts(snapshot, age_s)
    if on_all_s == min(age_s, snapshot.deadlines_apply_s):
        return Timed(on_all_s, heard)
    own_s = (_own_s(snapshot, snapshot.ranks[number], age_s) for number in heard)
    lasted_s = min(age_s, snapshot.deadlines_apply_s, max(own_s, default=0))
    return Timed(max(lasted_s, on_all_s), heard or list(suspects))


def _own_s(snapshot: Snapshot, rank: RankReport, age_s: float) -> float:
    """The part of a stall that is the rank's own doing, whatever the network did meanwhile."""
    if not (is_stopped(rank) or has_left(rank)):
        wait = wait_of(rank)
        is_unseen = rank.process.unguarded or rank.stage in (Stage.NOT_STARTED, Stage.SERVING)
        if is_unseen or (wait is not None and wait.main):
            return 0  # It may be waiting for any host, unseen.
    # An outage explains at most twice its length, so that one which recurs cannot hold for ever.
    # The rank may have been held up by another host's until it last moved.
    host = snapshot.hosts[snapshot.host_of[rank.rank]]
    since_moved_s = max(rank.idle_s, snapshot.recovered_s, age_s - 2 * snapshot.outage_s)
    return min(since_moved_s, max(host.recovered_s, age_s - 2 * host.outage_s))
