"""Ranks in collectives that cannot match. That needs no timeout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import chain, combinations, starmap

from rankguard.diagnosis import history, libraries
from rankguard.diagnosis.fact import Fact
from rankguard.diagnosis.graph.drift import surplus_in_mismatch, surplus_text
from rankguard.diagnosis.graph.waits import (
    PROVED_S,
    SETTLED_S,
    Meeting,
    Point,
    graph_of,
    overlap_s,
    point_of,
)
from rankguard.diagnosis.rules.departures import may_yet_come
from rankguard.diagnosis.snapshot import Snapshot
from rankguard.diagnosis.state import has_left, is_in_join, is_stopped
from rankguard.diagnosis.verdict import Verdict, who
from rankguard.wire.encoding.frozen import frozen
from rankguard.wire.encoding.ranges import ranks_text
from rankguard.wire.kinds import CallKind, Flow, Kind
from rankguard.wire.libraries import Library, Mistake
from rankguard.wire.rank.report import ANY, Buffer, Call, RankReport
from rankguard.wire.rank.terms import UNNAMED, hashed

Calls = dict[int, Call]
Sides = tuple[tuple[int, ...], ...]

_SLOWEST_BYTES_PER_S = 5e6
_MOST_POINTS_A_GROUP = 8
_MOST_NAMES_SHOWN = 3
_BY_METHOD = {
    **dict.fromkeys(("Allgather", "Gather"), Mistake.UNEQUAL_GATHER),
    **dict.fromkeys(("Bcast", "Scatter"), Mistake.UNEQUAL_BROADCAST),
}


@frozen
class Mismatch(Fact):
    sides: tuple[tuple[int, ...], ...]  # The largest is last.
    calls: Mapping[int, Call]
    only_names_differ: bool = False

    def verdict(self, snapshot: Snapshot) -> Verdict:
        lines = {(call.operation, call.where, call.root) for call in self.calls.values()}
        if len(lines) == 1 and all(c.buffer and c.buffer.shape for c in self.calls.values()):
            # One function has been compiled to different collectives, for different arguments.
            return BuffersDiffer(self.kind, self.ranks, self.sides, self.calls).verdict(snapshot)

        def describe(side: tuple[int, ...]) -> str:
            call = self.calls[side[0]]
            root = f" with root {call.root}" if call.root >= 0 else ""
            other = self.calls[self.sides[0 if side is self.sides[-1] else -1][0]]
            name = _names_text(call, other) if self.only_names_differ else ""
            size = f" with {_size_text(call.buffer)}" if call.buffer and call.buffer.shape else ""
            return f"{ranks_text(side)} called {call.operation}{root}{name} at {call.where}{size}"

        described, odd = "; ".join(map(describe, self.sides[-4:])), self.calls[min(self.ranks)]
        summary = f"The ranks are in collectives that cannot match: {described}."
        summary += surplus_text(
            surplus_in_mismatch(self.sides, self.calls, snapshot.ranks), snapshot
        )
        mistake = Mistake.UNLIKE_NAMES if odd.eager else Mistake.UNLIKE_GRAPHS
        is_one_way = len({call.eager for call in self.calls.values()}) == 1
        names = libraries.remedy(snapshot.ranks[self.ranks[0]], mistake)
        return _explained(self, snapshot, summary, names * (self.only_names_differ and is_one_way))


@frozen
class BuffersDiffer(Fact):
    sides: tuple[tuple[int, ...], ...]  # The largest is last.
    calls: Mapping[int, Call]

    def verdict(self, snapshot: Snapshot) -> Verdict:
        def describe(side: tuple[int, ...]) -> str:
            call = self.calls[side[0]]
            assert call.buffer is not None
            inside = "" if call.operation == odd.operation else f" in {call.operation}"
            return f"{ranks_text(side)} gave {_size_text(call.buffer)}{inside} at {call.where}"

        odd = self.calls[min(self.ranks)]
        described = "; ".join(map(describe, self.sides[-4:]))
        summary = f"The ranks gave {odd.operation} different buffers: {described}."
        return _explained(self, snapshot, summary, self._advice(snapshot, odd))

    def _advice(self, snapshot: Snapshot, odd: Call) -> str:
        usual = Mistake.UNEQUAL_MESSAGE if odd.kind.is_message else Mistake.UNEQUAL_SHAPES
        mistake = _BY_METHOD.get(odd.method, usual)
        has_two_ends = mistake in (Mistake.UNEQUAL_BROADCAST, Mistake.UNEQUAL_MESSAGE)
        if (
            len({call.where for call in self.calls.values()}) > 1
            and odd.root < 0
            and not has_two_ends
        ):
            return ""  # The lines differ too, so these may be no pair.
        if len({call.buffer.count for call in self.calls.values() if call.buffer}) == 1:
            mistake = Mistake.UNEQUAL_TYPES
        return libraries.remedy(snapshot.ranks[self.ranks[0]], mistake, Mistake.UNEQUAL_SHAPES)


def _explained(
    fact: Mismatch | BuffersDiffer, snapshot: Snapshot, summary: str, on_arguments: str
) -> Verdict:
    """Between equal sides, the one whose history has parted is at fault."""
    sides, calls = fact.sides, fact.calls
    has_two_ends = on_arguments and any(c.root >= 0 or c.kind.is_message for c in calls.values())
    parting = None if has_two_ends else history.parting_of(snapshot, sides[0], sides[-1], calls)
    pointer = odd_side_text(sides, calls, snapshot)
    if parting and parting.is_at_fault and len(sides) == 2 and len(sides[0]) == len(sides[1]):
        fact = replace(fact, ranks=sides[parting.rank in sides[1]])
        pointer = fact.pointer_to(snapshot)
    advice = history.told(snapshot, parting) if parting else on_arguments
    advice = advice or history.untold(snapshot, sides[0][0], sides[-1][0], calls.values())
    return fact.blame(snapshot, summary + pointer, advice, calls[min(fact.ranks)].where)


@frozen
class SplitsDiffer(Fact):
    """In each of `pairs`, the first rank sends the second another size than that expects."""

    calls: Mapping[int, Call]
    pairs: tuple[tuple[int, int, int, int], ...]  # The two sizes follow the two ranks.

    def verdict(self, snapshot: Snapshot) -> Verdict:
        odd = self.calls[self.ranks[0]]
        described = "; ".join(
            f"rank {sender} sends {sent:,} bytes to rank {receiver}, which expects {expected:,}"
            for sender, receiver, sent, expected in self.pairs[:4]
        )
        summary = f"The sizes in {odd.operation} at {odd.where} do not agree: {described}."
        advice = libraries.remedy(snapshot.ranks[self.ranks[0]], Mistake.UNEQUAL_SPLITS)
        return self.blame(snapshot, summary + self.pointer_to(snapshot), advice, odd.where)


@frozen
class JoinUnsupported(Fact):
    """The ranks are in a join, which cannot stand in for them in `call`."""

    waiters: tuple[int, ...]
    call: Call

    def verdict(self, snapshot: Snapshot) -> Verdict:
        library = _with_join(snapshot.ranks[self.ranks[0]])
        summary = (
            f"{self.subject(snapshot)} called {library.join.name} while "
            f"{ranks_text(self.waiters)} called {self.call.operation} at {self.call.where}. "
            f"{library.name} supports only allreduce beside join."
        )
        return self.blame(snapshot, summary, library.join.advice)


def _size_text(buffer: Buffer) -> str:
    size = f"{buffer.size_bytes:,} bytes"
    count = f"[{buffer.shape.replace(',', ', ')}]" if buffer.shape else f"{buffer.count:,}"
    if buffer.shape and not buffer.datatype:
        return f"an array of {count} ({size} to exchange)"
    return f"{count} of {buffer.datatype} ({size})" if buffer.datatype else size


def _names_text(call: Call, other: Call) -> str:
    """Those of its names that the other side lacks."""
    own = (name.partition("/")[2] for name in _lacked(call, other))
    tensors = [name for name in own if name != "*"]
    if not tensors:
        return ""
    if tensors[0].startswith(UNNAMED):
        return f" with no name, as its operation {tensors[0].removeprefix(UNNAMED)}"
    shown = ", ".join(f'"{name}"' for name in tensors[:_MOST_NAMES_SHOWN])
    more = len(tensors) - _MOST_NAMES_SHOWN
    return f" with the name{'s' * (len(tensors) > 1)} {shown}" + f" and {more} more" * (more > 0)


def odd_side_text(sides: Sides, calls: Mapping[int, Call], snapshot: Snapshot) -> str:
    """In a tie, the odd ranks are chosen by convention, and so are not pointed to."""
    weights = [_weight(side, calls, snapshot) for side in sides[-2:]]
    if weights[1] > weights[0]:
        return f" Look first at {who(snapshot, odd_ranks(sides))}."
    if len(sides) > 2:
        everyone = who(snapshot, (rank for side in sides for rank in side))
        return f" No side is a majority, so any may be wrong: {everyone}."
    one, other = (who(snapshot, side) for side in reversed(sides))
    return f" Neither side is a majority, so either may be wrong: {one}, or {other}."


def mismatch(snapshot: Snapshot) -> Fact | None:
    looked_at: dict[int, int] = {}
    for meeting in graph_of(snapshot).seen:
        looks = looked_at[meeting.call.group] = looked_at.get(meeting.call.group, 0) + 1
        if meeting.timed_s <= PROVED_S or looks > _MOST_POINTS_A_GROUP:
            continue
        members = snapshot.of(meeting.members)
        if any(rank.calls.threaded and _threads_matter(rank, meeting.call) for rank in members):
            continue
        compare = _by_sequence if meeting.call.kind == CallKind.ORDERED else _by_name
        fact = compare(snapshot, meeting, members)
        if fact is not None:
            return fact
    return None


def _threads_matter(rank: RankReport, call: Call) -> bool:
    """A thread that has ended does not, where the guard has numbered each call itself."""
    own = rank.calls
    is_numbered = call.kind == CallKind.ORDERED and not any(p.is_asynchronous for p in own.progress)
    return not is_numbered or own.has_free_thread or not all(wait.main for wait in own.waits)


def calls_at(point: Point, ranks: Iterable[RankReport]) -> Calls:
    """A rank may have got through its wrong call, as the root of a broadcast does."""
    group, seq = point
    calls = {}
    for rank in ranks:
        own = rank.calls
        waited_on = own.waits[0].calls if own.waits else ()
        for call in chain(waited_on, own.posted, reversed(own.recent)):
            if call.seq == seq and call.group == group and call.kind == CallKind.ORDERED:
                calls[rank.rank] = call
                break
    return calls


def signatures(calls: Calls) -> dict[int, Hashable]:
    """A library's own record may not give the root."""
    has_roots = {call.method for call in calls.values()} - {
        call.method for call in calls.values() if call.is_across or call.root < 0
    }
    return {n: (c.method, c.root if c.method in has_roots else ANY) for n, c in calls.items()}


def _is_still(rank: RankReport, for_s: float) -> bool:
    waits = rank.calls.waits
    is_blocked = bool(waits) and waits[0].age_s > for_s and not is_stopped(rank)
    return is_blocked or has_left(rank)


def _by_sequence(snapshot: Snapshot, meeting: Meeting, members: list[RankReport]) -> Fact | None:
    calls_there = calls_at(point_of(meeting.call), members).items()
    made = {rank: call for rank, call in calls_there if call.method or call.ours}
    if len(set(signatures(made).values())) < 2:
        return _blocked_on_buffers(snapshot, meeting, members, made)
    # Where one has gone on, or has yet to come, an unseen call may have shifted the counts.
    needed_s = PROVED_S if len(meeting.waiters) == len(members) else SETTLED_S
    if meeting.timed_s <= needed_s:
        return None
    calls = {n: call for n, call in made.items() if _is_still(snapshot.ranks[n], needed_s)}
    sides = sides_of(signatures(calls), calls, snapshot)
    # The barrier has a communicator of its own, so it may cross a call that does not block.
    crossed = any(call.ours for call in calls.values())
    all_here = len(calls) == len(members) == len(meeting.waiters)
    if len(sides) < 2 or (crossed and not all_here) or _may_be_miscounted(members, calls):
        return None
    unheard = snapshot.late_ranks.intersection(meeting.members).difference(calls)
    if len(sides[-1]) - len(sides[-2]) < len(unheard):
        return None  # Their reports may yet decide which side is the odd one.
    return Mismatch(Kind.COLLECTIVE_MISMATCH, odd_ranks(sides), sides, calls)


def _may_be_miscounted(members: list[RankReport], calls: Calls) -> bool:
    """A collective that one rank made out of the guard's sight shifts its sequence numbers."""
    completed = [call for call in calls.values() if not call.open]
    needed_everyone = any(call.flow in (Flow.ALL, Flow.AS_COUNTED) for call in completed)
    return needed_everyone or (bool(completed) and any(map(may_yet_come, members)))


def _blocked_on_buffers(
    snapshot: Snapshot, meeting: Meeting, members: list[RankReport], calls: Calls
) -> Fact | None:
    """MPI gets through many such calls, so there must be no other reason left for the wait."""
    fact = None if meeting.missing else by_arguments(snapshot, calls)
    if fact is None or any(rank.calls.posted for rank in members):
        return None
    largest = max(map(_size_bytes, calls.values()))
    still_s = min(meeting.timed_s, overlap_s(snapshot, {r.rank: r.idle_s for r in members}))
    return fact if still_s > SETTLED_S + largest / _SLOWEST_BYTES_PER_S else None


def _size_bytes(call: Call) -> int:
    exchanged = sum(call.splits.sent + call.splits.expected) if call.splits else 0
    return call.buffer.size_bytes if call.buffer else exchanged


def _by_splits(snapshot: Snapshot, calls: Calls) -> SplitsDiffer | None:
    """The rank that disagrees with most others is at fault, or else those that expect wrongly."""
    splits = [(rank, call.splits) for rank, call in sorted(calls.items()) if call.splits]
    if not splits or any(len(each.sent) != len(splits) for _, each in splits):
        return None
    pairs = [
        (sender, receiver, ours.sent[to], theirs.expected[of])
        for of, (sender, ours) in enumerate(splits)
        for to, (receiver, theirs) in enumerate(splits)
        if ours.sent[to] != theirs.expected[of]
    ]
    involved = Counter(rank for pair in pairs for rank in {*pair[:2]})
    common = tuple(rank for rank, count in involved.items() if count == len(pairs))
    ranks = common if len(common) == 1 else tuple(sorted({pair[1] for pair in pairs}))
    return SplitsDiffer(Kind.COLLECTIVE_MISMATCH, ranks, calls, tuple(pairs)) if pairs else None


def by_arguments(snapshot: Snapshot, calls: Calls) -> BuffersDiffer | SplitsDiffer | None:
    return _by_buffer(snapshot, calls) or _by_splits(snapshot, calls)


def _by_buffer(snapshot: Snapshot, calls: Calls) -> BuffersDiffer | None:
    buffers = {rank: call.buffer for rank, call in calls.items() if call.buffer is not None}
    if len({*signatures({rank: calls[rank] for rank in buffers}).values()}) != 1:
        return None
    are_named = all(buffer.datatype for buffer in buffers.values())
    sizes = {rank: (b.size_bytes, are_named and b.datatype) for rank, b in buffers.items()}
    sides = sides_of(sizes, calls, snapshot)
    if len(sides) < 2:
        return None
    return BuffersDiffer(Kind.COLLECTIVE_MISMATCH, odd_ranks(sides), sides, calls)


def _by_name(
    snapshot: Snapshot, meeting: Meeting, members: list[RankReport]
) -> Mismatch | JoinUnsupported | None:
    if meeting.missing:
        return None
    calls: Calls = {}
    still_s: dict[int, float] = {}
    for rank in members:
        waits = rank.calls.waits
        if len(waits) != 1 or len(waits[0].calls) != 1 or rank.process.unguarded:
            return None
        wait = waits[0]
        still_s[rank.rank] = wait.age_s
        if not is_in_join(rank):
            call = calls[rank.rank] = wait.calls[0]
            # A graph may still be computing. The barrier polls, so it is never quiet.
            if not call.ours:
                spins = call.eager and rank.process.quiet_aside_s is not None  # Eager waits may.
                quiet_s = rank.process.quiet_aside_s if spins else rank.process.quiet_s
                still_s[rank.rank] = min(wait.age_s, quiet_s or 0)
    if not calls or overlap_s(snapshot, still_s) <= SETTLED_S or not _are_certain(snapshot, calls):
        return None
    joined = tuple(rank.rank for rank in members if rank.rank not in calls)
    if joined and _are_refused(calls, snapshot.ranks[joined[0]]):
        return JoinUnsupported(Kind.COLLECTIVE_MISMATCH, joined, tuple(calls), meeting.call)
    return by_names(
        snapshot, calls, lambda one, other: not (_may_end(one, other) or _may_end(other, one))
    )


def by_names(
    snapshot: Snapshot, calls: Calls, clash: Callable[[Call, Call], bool]
) -> Mismatch | None:
    sides = sides_of({n: (call.names, call.eager) for n, call in calls.items()}, calls, snapshot)
    if not any(starmap(clash, combinations((calls[side[0]] for side in sides[-8:]), 2))):
        return None
    only_names_differ = len({call.operation for call in calls.values()}) == 1
    return Mismatch(Kind.COLLECTIVE_MISMATCH, odd_ranks(sides), sides, calls, only_names_differ)


def _are_certain(snapshot: Snapshot, calls: Calls) -> bool:
    """No other thread of any of the ranks can submit what its peers wait for."""
    graphs = {(call.operation, call.where) for call in calls.values() if not call.eager}

    def runs_the_graph_itself(rank: RankReport) -> bool:
        # Its only thread that makes calls has run that very graph, and is now in an eager call.
        ran = {(call.operation, call.where) for call in rank.calls.recent}
        return bool(graphs) and graphs <= ran

    return all(
        call.needs_peers or (call.eager and runs_the_graph_itself(snapshot.ranks[rank]))
        for rank, call in calls.items()
    )


def _with_join(rank: RankReport) -> Library:
    return libraries.knowing(lambda each: each.join.refuses, rank)


def _are_refused(calls: Calls, joined: RankReport) -> bool:
    families = tuple(f"{family}/" for family in _with_join(joined).join.refuses)
    return all(any(name.startswith(families) for name in call.names) for call in calls.values())


def _hashes(call: Call) -> set[bytes]:
    packed = hashed(call.names) + call.beside
    return {packed[at : at + 4] for at in range(0, len(packed), 4)}


def _lacked(call: Call, other: Call) -> list[str]:
    """A name is `family/tensor`, and `*` stands for any tensor."""
    if call.eager != other.eager:  # Only a broadcast in place has one name in both.
        return [name for name in call.names if name not in other.names]
    theirs = _hashes(other)
    families = {*other.families_beside, *(name.partition("/")[0] for name in other.names)}

    def is_offered(name: str) -> bool:
        family, _, tensor = name.partition("/")
        if tensor == "*" and family in families:
            return True
        return hashed([name]) in theirs or hashed([f"{family}/*"]) in theirs

    return [name for name in call.names if not is_offered(name)]


def lacks_names(call: Call, other: Call) -> bool:
    """One of two graphs has an operation that the other has not."""
    return bool(_lacked(call, other) or _lacked(other, call))


def _may_end(call: Call, other: Call) -> bool:
    """A graph may leave any of its operations out, so one that its peer has is enough."""
    is_in_the_rest = not (call.eager or other.eager or _hashes(call).isdisjoint(_hashes(other)))
    return is_in_the_rest or len(_lacked(call, other)) < len(call.names)


def sides_of(keys: Mapping[int, Hashable], calls: Mapping[int, Call], snapshot: Snapshot) -> Sides:
    """Ranks by key, the weightiest side last. In a tie, that with the lowest rank is the norm."""
    alike: dict[Hashable, list[int]] = {}
    for rank, key in sorted(keys.items()):
        alike.setdefault(key, []).append(rank)
    sides = sorted(map(tuple, alike.values()), key=lambda side: (len(side), -side[0]))
    if len(sides) > 1 and len(sides[-1]) == len(sides[-2]):
        sides[-2:] = sorted(sides[-2:], key=lambda side: _weight(side, calls, snapshot))
    return tuple(sides)


def _weight(
    side: tuple[int, ...], calls: Mapping[int, Call], snapshot: Snapshot
) -> tuple[int, int, bool]:
    """Between equal sides, the usual line is one that other ranks use too.

    On one line, the usual buffer is the one that it was given the time before.
    """
    call = calls[side[0]]
    others = (rank.calls for rank in snapshot.ranks if rank.rank not in calls)
    users = sum(any(c.where == call.where for c in (*o.recent, *o.awaited)) for o in others)
    is_one_line = call.buffer is not None and all(c.where == call.where for c in calls.values())
    recent = snapshot.ranks[side[0]].calls.recent if is_one_line else ()
    line = (call.where, call.operation, call.group)
    before = [
        c.buffer for c in recent if (c.where, c.operation, c.group) == line and c.seq < call.seq
    ]
    return len(side), users, before[-1:] == [call.buffer]


def odd_ranks(sides: Sides) -> tuple[int, ...]:
    return tuple(rank for side in sides[:-1] for rank in side)
