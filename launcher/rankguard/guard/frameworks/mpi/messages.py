"""Records mpi4py's sends, receives and probes, and counts the messages to and from each peer.

A send is counted before its wait shows, and a receive after its wait has gone. So a reading of
the slot can show a message as on its way for too long, but never the reverse.
"""

from __future__ import annotations

import sys
from enum import Enum
from functools import cached_property, partial
from operator import index
from typing import Any, Callable, Iterator, NamedTuple

from rankguard.guard.adapter.interface import Patch
from rankguard.guard.frameworks.mpi import MODULE
from rankguard.guard.frameworks.mpi.calls import handle_reader
from rankguard.guard.frameworks.mpi.futures import Futures
from rankguard.guard.frameworks.mpi.membership import Communicators
from rankguard.guard.frameworks.mpi.methods import MpiPart, argument, patch_of, with_argument
from rankguard.guard.frameworks.mpi.requests import CALLER, Requests, Transfer
from rankguard.guard.frameworks.mpi.traits import traits
from rankguard.guard.patching.wrapping import RAISED, Around
from rankguard.guard.record.groups import Group
from rankguard.guard.record.recorder import Recorder, Row
from rankguard.guard.runtime.process import Guard
from rankguard.wire.kinds import CallKind
from rankguard.wire.rank import slot
from rankguard.wire.rank.report import ANY

_MOST_REMEMBERED = 256


class _Manner(Enum):
    BLOCKING = "blocking"
    PROBE = "probe"  # It leaves the message where it is.
    POLL = "poll"  # It takes a message if there is one.
    REQUEST = "request"
    PERSISTENT = "persistent"


class _Calls(NamedTuple):
    """A tag follows its rank, and a status follows the tag of a receive."""

    form: _Manner
    names: str
    dest_at: int = 0
    source_at: int = 0
    base: str = "Comm"


_CALLS = (
    _Calls(_Manner.BLOCKING, "Send Bsend Ssend Rsend send bsend ssend", dest_at=2),
    _Calls(_Manner.BLOCKING, "Recv recv", source_at=2),
    _Calls(_Manner.BLOCKING, "Sendrecv sendrecv", dest_at=2, source_at=5),
    _Calls(_Manner.BLOCKING, "Sendrecv_replace", dest_at=2, source_at=4),
    _Calls(_Manner.BLOCKING, "Mprobe mprobe", source_at=1),
    _Calls(_Manner.BLOCKING, "Probe probe", source_at=2, base="Message"),
    _Calls(_Manner.PROBE, "Probe probe", source_at=1),
    _Calls(_Manner.POLL, "Improbe improbe", source_at=1),
    _Calls(_Manner.POLL, "Iprobe iprobe", source_at=2, base="Message"),
    _Calls(_Manner.REQUEST, "Isend Ibsend Issend Irsend isend ibsend issend", dest_at=2),
    _Calls(_Manner.REQUEST, "Irecv irecv", source_at=2),
    _Calls(_Manner.REQUEST, "Isendrecv", dest_at=2, source_at=5),
    _Calls(_Manner.REQUEST, "Isendrecv_replace", dest_at=2, source_at=4),
    _Calls(_Manner.PERSISTENT, "Send_init Bsend_init Ssend_init Rsend_init", dest_at=2),
    _Calls(_Manner.PERSISTENT, "Recv_init", source_at=2),
)


class _End(NamedTuple):
    """Where a method takes the rank and the tag of its send or its receive."""

    kind: CallKind
    operation: int
    at: int
    rank_name: str
    tag_name: str
    is_buffered: bool


class _Method:
    """What the hook of one method needs, worked out once."""

    def __init__(self, calls: _Calls, name: str, recorder: Recorder) -> None:
        self._calls, self._name, self._recorder = calls, name, recorder
        self.status_at = calls.source_at + 2
        self.comm_at = int(calls.base == "Message")
        self.is_poll, self.is_probe = calls.form is _Manner.POLL, calls.form is _Manner.PROBE
        self.is_persistent = calls.form is _Manner.PERSISTENT

    @cached_property
    def ends(self) -> list[_End]:
        calls, name, ends = self._calls, self._name, []
        label = f"{'comm' if calls.base == 'Comm' else calls.base}.{name}"
        for kind, at, rank_name, tag_name in (
            (CallKind.SEND, calls.dest_at, "dest", "sendtag"),
            (CallKind.RECEIVE, calls.source_at, "source", "recvtag"),
        ):
            if at:
                operation = self._recorder.operation(label, kind, **traits(name))
                tag = tag_name if calls.dest_at and calls.source_at else "tag"
                ends.append(_End(kind, operation, at, rank_name, tag, "bsend" in name.lower()))
        return ends

    @cached_property
    def places(self) -> list[tuple[int, str, int]]:
        """The position, the keyword and the default of each rank and tag."""
        mpi, places = sys.modules[MODULE], []
        for end in self.ends:
            any_tag = mpi.ANY_TAG if end.kind is CallKind.RECEIVE else 0
            places += [(end.at, end.rank_name, mpi.ANY_SOURCE), (end.at + 1, end.tag_name, any_tag)]
        return places


class PointToPoint(MpiPart):
    def __init__(self, guard: Guard) -> None:
        super().__init__(guard)
        self._requests, self._futures = guard.part(Requests), guard.part(Futures)
        self._groups = guard.part(Communicators).groups
        self._recent: dict[tuple[object, ...], list[Transfer] | None] = {}

    def patches(self) -> Iterator[Patch]:
        for calls in _CALLS:
            returns_request = calls.form in (_Manner.REQUEST, _Manner.PERSISTENT)
            for name in calls.names.split():
                method = _Method(calls, name, self.recorder)
                hook = partial(self._begin if returns_request else self._carry_out, method)
                yield patch_of(calls.base, name, hook, "a record of those messages")
        for name in ("Iprobe", "iprobe"):
            yield patch_of(
                "Comm", name, self._peek, "telling a rank that polls from one that works"
            )

    @cached_property
    def _handle_of(self) -> Callable[[Any], int]:
        return handle_reader(self._mpi, self._mpi.Comm)

    def _group(self, comm: Any) -> Group | None:
        is_comm = isinstance(comm, self._mpi.Comm)
        return self._groups.get(self._handle_of(comm)) if is_comm else None

    def _transfers(
        self, method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Transfer] | None:
        """None if the call is not followed."""
        given, at = len(args), method.comm_at
        group = self._group(args[at] if given > at else kwargs.get("comm"))
        if group is None:
            return None
        parts: list[Any] = [method, group]
        try:
            for at, name, default in method.places:
                parts.append(index(args[at] if given > at else kwargs.get(name, default)))
        except TypeError:
            transfers = None
        else:
            transfers = self._recent.get(key := tuple(parts))
            if transfers is None:
                if len(self._recent) > _MOST_REMEMBERED:
                    self._recent.clear()
                transfers = self._recent[key] = self._work_out(*parts)
        if transfers is None:
            self.recorder.lose_count()  # mpi4py will probably refuse it, but may not.
        return transfers

    def _work_out(self, method: _Method, group: Group, *numbers: int) -> list[Transfer] | None:
        """A transfer with PROC_NULL is left out."""
        mpi, transfers = self._mpi, []
        for end, rank, tag in zip(method.ends, numbers[::2], numbers[1::2]):
            if rank == mpi.PROC_NULL:
                continue
            any_source = end.kind is CallKind.RECEIVE and rank == mpi.ANY_SOURCE
            any_tag = end.kind is CallKind.RECEIVE and tag == mpi.ANY_TAG
            is_rank, is_tag = 0 <= rank < len(group.peers), 0 <= tag < 1 << 31
            if not ((any_source or is_rank) and (any_tag or is_tag)):
                return None
            envelope = (ANY if any_source else group.peers[rank], ANY if any_tag else tag)
            transfers.append(
                Transfer(end.kind, group, end.operation, *envelope, b"", end.is_buffered)
            )
        return transfers

    def _begin(self, method: _Method, /, *args: Any, **kwargs: Any) -> Around:
        transfers = self._transfers(method, args, kwargs)
        request = yield None
        if request is RAISED:
            return
        if transfers and len(method.ends) == 2 and transfers[-1].needs_status:
            self.recorder.lose_count()  # Some libraries leave the status of such a request unset.
        if self._futures.waits:
            self._futures.stop_waiting()
        self._requests.add(request, transfers, method.is_persistent)

    def _carry_out(self, method: _Method, /, *args: Any, **kwargs: Any) -> Around:
        transfers = self._transfers(method, args, kwargs)
        if not transfers:
            return
        recorder, first, last = self.recorder, transfers[0], transfers[-1]
        takes, group = last.receives and not method.is_probe, first.group
        status = changed = ticket = None
        if takes and last.needs_status:
            status = argument(args, kwargs, method.status_at, "status")
            if status is None:
                status = self._mpi.Status()
                changed = with_argument(args, kwargs, method.status_at, "status", status)
        if first.sends:
            group.count(slot.SENT, first.peer, first.tag)
        rows: tuple[Row, ...] = ()
        site = None if method.is_poll else recorder.site_at(CALLER)
        if site is not None and first is not last:
            rows = (first.post(site), last.post(site))
            ticket = recorder.enter_on(rows, first.operation, site, 0)
        elif site is not None and not first.is_buffered:
            ticket = recorder.enter(
                group, 0, first.operation, site, first.details, slot.MESSAGE, group.peers_name
            )
        result = yield changed
        if ticket:
            recorder.leave(ticket, site)
        elif site is None and result is None:  # A poll that fails is no progress.
            recorder.polled_in_vain()
            return
        else:
            recorder.moved()
        for row in rows:
            recorder.retire(row)
        if result is RAISED:
            recorder.lose_count()
        elif takes:
            self._requests.count_receive(last, status)

    def _peek(self, comm: Any = None, /, *_: Any, **__: Any) -> Around:
        group = self._group(comm)
        has_succeeded = (yield None) is not False
        if not has_succeeded:
            self.recorder.polled_in_vain()
        if group is not None and group.is_inter:
            self._futures.polled(group, has_succeeded)
