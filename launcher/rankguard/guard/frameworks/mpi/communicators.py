"""Watches the collectives, and the making of communicators, files and windows.

A communicator is known by its handle, so every object that stands for it is watched alike.
"""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any, Iterator

from rankguard.guard.adapter.interface import Patch, Replace
from rankguard.guard.frameworks.mpi.buffers import Buffers, as_rank
from rankguard.guard.frameworks.mpi.calls import Watched, recording
from rankguard.guard.frameworks.mpi.membership import Communicators, world_ranks
from rankguard.guard.frameworks.mpi.methods import (
    METHODS,
    Form,
    Methods,
    MpiPart,
    argument,
    patch_of,
)
from rankguard.guard.frameworks.mpi.requests import Requests, Transfer
from rankguard.guard.frameworks.mpi.start import Start
from rankguard.guard.patching.disguise import Method
from rankguard.guard.patching.wrapping import RAISED, Around, Hook
from rankguard.guard.record.groups import Group
from rankguard.guard.record.recorder import detail
from rankguard.guard.runtime.process import Guard
from rankguard.wire.encoding.ranges import fold
from rankguard.wire.kinds import CallKind
from rankguard.wire.rank import slot
from rankguard.wire.rank.report import ANY

_LOST = "a record of those collectives"


class Collectives(MpiPart):
    def __init__(self, guard: Guard) -> None:
        super().__init__(guard)
        self._groups = guard.part(Communicators).groups
        self._tables = {"Comm": self._groups, "File": {}, "Win": {}}  # Each goes by the handle.
        self._groups_created: Counter[str] = Counter()
        self._requests = guard.part(Requests)
        self._keyval: int | None = None

    def patches(self) -> Iterator[Patch]:
        for listed in METHODS:
            for name in listed.names.split():
                yield from self._patches_of(listed, name)

    def _patches_of(self, listed: Methods, name: str) -> Iterator[Patch]:
        method = Watched(listed, name, self.guard.part(Buffers))
        if listed.form in (Form.COLLECTIVE, Form.CONSTRUCTOR):
            yield patch_of(listed.base, name, Replace(partial(self._record, method)), _LOST)
        hooks: dict[Form, Hook] = {
            Form.NON_BLOCKING: partial(self._start, method),
            Form.PERSISTENT: partial(self._prepare, method),
            Form.CONSTRUCTOR: self._construct,
            Form.LATER_CONSTRUCTOR: partial(self._construct_later, method),
            Form.GROUP_CONSTRUCTOR: self._construct_from_group,
            Form.OPENER: partial(self._open, method),
            Form.DESTRUCTOR: partial(self._destroy, listed.base),
            Form.UNORDERED: partial(self._synchronize, method),
            Form.LOCAL_REQUEST: self._start_locally,
            Form.ABORT: self._abort,
        }
        if listed.form in hooks:
            yield patch_of(listed.base, name, hooks[listed.form], _LOST)

    def _record(self, method: Watched, original: Method) -> Method:
        return recording(self.guard, self._mpi, method, self._tables[method.listed.base], original)

    def _handle(self, given: Any, base: str = "Comm") -> int:
        return (
            int(self._mpi._handleof(given)) if isinstance(given, getattr(self._mpi, base)) else -1
        )

    def _group(self, given: Any, base: str = "Comm") -> Group | None:
        return self._tables[base].get(self._handle(given, base))

    def _adopt(self, made: Any, lineage: str = "") -> None:
        """With no lineage, it is told from others of the same members by the order of making."""
        if made is RAISED or not self._mpi.Comm.__bool__(made):
            return
        near = world_ranks(made)
        far = world_ranks(made, remote=True) if self._mpi.Comm.Is_inter(made) else []
        if min(near + far) < 0 or self.guard.part(Start).is_bystander:
            return
        if not lineage:
            sides = "|".join(sorted((fold(near), fold(far))))
            self._groups_created[sides] += 1
            lineage = f"{sides}.{self._groups_created[sides]}"
        handle = self._handle(made)
        if self._keyval is None:
            self._keyval = self._mpi.Comm.Create_keyval(delete_fn=self._deleted)
        # MPI deletes this whoever frees the communicator, before it can reuse the handle.
        self._mpi.Comm.Set_attr(made, self._keyval, handle)
        self._groups[handle] = Group(self.recorder, lineage, near, far)

    def _deleted(self, _comm: Any, _keyval: int, handle: int) -> None:
        self._groups.pop(handle, None)

    def _child(self, parent: Group) -> Group:
        """A group of the same members, for what the parent's latest collective has made."""
        far = parent.peers if parent.is_inter else []
        near = parent.members[: len(parent.members) - len(far)]
        return Group(self.recorder, f"{parent.id}.{parent.seq}", near, far)

    def _construct(self, comm: Any = None, /, *_: Any, **__: Any) -> Around:
        parent = self._group(comm)
        made = yield None
        if parent is not None:
            self._adopt(made, f"{parent.id}.{parent.seq}")

    def _construct_from_group(self, /, *_: Any, **__: Any) -> Around:
        self._adopt((yield None))

    def _construct_later(self, method: Watched, comm: Any = None, /, *_: Any, **__: Any) -> Around:
        parent = self._group(comm)
        result = yield None
        if result is RAISED:
            return
        if parent is None:
            self._requests.add(result[1], None)
            return
        parent.seq += 1
        # It can take no attribute before its request completes, so only `_destroy` forgets it.
        self._groups[self._handle(result[0])] = self._child(parent)
        self._requests.add(result[1], [Transfer(CallKind.ORDERED, parent, method.operation)])

    def _open(self, method: Watched, /, *args: Any, **kwargs: Any) -> Around:
        recorder, base, ticket = self.recorder, method.listed.base, None
        parent = self._group(argument(args, kwargs, method.listed.comm_at, "comm"))
        if parent is not None:
            parent.seq += 1
            ticket = recorder.enter(parent, parent.seq, method.operation, recorder.site())
        made = yield None
        if ticket:
            recorder.leave(ticket)
        if made is RAISED:
            if ticket:  # There is no telling whether the peers saw this call.
                recorder.lose_track()
        elif parent is None:
            self._tables[base].pop(self._handle(made, base), None)
        else:
            self._tables[base][self._handle(made, base)] = self._child(parent)

    def _destroy(self, base: str, given: Any = None, /, *_: Any, **__: Any) -> Around:
        """Another thread may be given the handle as soon as it is free."""
        table, handle = self._tables[base], self._handle(given, base)
        group = table.get(handle)
        if (yield None) is not RAISED and group is not None and table.get(handle) is group:
            del table[handle]

    def _start(self, method: Watched, /, *args: Any, **kwargs: Any) -> Around:
        group = self._group(args[0] if args else None, method.listed.base)
        request = yield None
        if request is RAISED:
            return
        if group is None:
            self._requests.add(request, None)
            return
        group.seq += 1
        self._requests.add(request, [method.transfer(group, args, kwargs)])

    def _prepare(self, method: Watched, /, *args: Any, **kwargs: Any) -> Around:
        """Ranks may start such requests in any order, so each has a sequence of its own."""
        parent, recorder, ticket = self._group(args[0] if args else None), self.recorder, None
        if parent is not None:
            parent.seq += 1
            ticket = recorder.enter(parent, parent.seq, method.operation, recorder.site())
        request = yield None
        if ticket:
            recorder.leave(ticket)
        if request is not RAISED:
            transfers = parent and [method.transfer(self._child(parent), args, kwargs)]
            self._requests.add(request, transfers or None, is_persistent=True)
        elif ticket:
            recorder.lose_track()

    def _start_locally(self, /, *_: Any, **__: Any) -> Around:
        request = yield None
        if request is not RAISED:
            self._requests.add(request, None)

    def _synchronize(self, method: Watched, /, *args: Any, **kwargs: Any) -> Around:
        group, recorder = self._group(args[0] if args else None, method.listed.base), self.recorder
        if group is None:
            return
        at = method.listed.rank_at
        target = as_rank(argument(args, kwargs, at, "rank")) if at else -1
        details = detail(peer=group.peers[target] if 0 <= target < len(group.peers) else ANY)
        ticket = recorder.enter(group, 0, method.operation, recorder.site(), details, slot.MESSAGE)
        yield None
        recorder.leave(ticket)

    def _abort(self, /, *args: Any, **kwargs: Any) -> None:
        code = args[1] if len(args) > 1 else kwargs.get("errorcode", 0)
        if hasattr(code, "__index__"):  # Anything else is refused, and the script goes on.
            where = self.recorder.site().where
            self.lifecycle.note_crash(f"called Abort({code.__index__():d})", where)
