"""Records a blocking collective.

These take a few microseconds, so this does what `wrapping.wrap` does without its generator. A call
that the main thread has made before also takes a short cut through `Recorder.enter` and `leave`.
"""

from __future__ import annotations

import sys
from _thread import _count as count_other_threads
from array import array
from functools import cached_property
from threading import get_ident
from time import monotonic_ns
from typing import Any, Callable

from rankguard.guard.frameworks.mpi.buffers import Buffers, Describe
from rankguard.guard.frameworks.mpi.methods import Equal, Form, Methods, label_and_method
from rankguard.guard.frameworks.mpi.requests import Transfer
from rankguard.guard.frameworks.mpi.traits import traits
from rankguard.guard.interpreter.stack_access import own_threads
from rankguard.guard.patching.disguise import Method, drop_own_frame
from rankguard.guard.record.groups import Group
from rankguard.guard.record.recorder import NO_DETAIL, Site, Ticket
from rankguard.guard.runtime.process import Guard
from rankguard.wire.conventions.sources import is_user_file
from rankguard.wire.kinds import CallKind
from rankguard.wire.rank import slot
from rankguard.wire.rank.slot import ISSUED, MOVED_NS, STEP, THREADS, WAITED_NS

_REFUSALS = (TypeError, ValueError, BufferError, OverflowError)
_pack_moment = slot.MOMENT.pack


class Watched:
    """One method, and how its calls are described."""

    def __init__(self, listed: Methods, name: str, buffers: Buffers) -> None:
        self.listed, self._buffers = listed, buffers
        self.label, self._compared = label_and_method(listed.base, name)

    @cached_property
    def operation(self) -> int:
        """A script calls few of the 200 methods, so each gets its note only once it is called."""
        kind = CallKind.WINDOW if self.listed.form is Form.UNORDERED else CallKind.ORDERED
        return self._buffers.recorder.operation(self.label, kind, **traits(self._compared))

    @cached_property
    def describe(self) -> Describe | None:
        return self._buffers.describer(self.listed)

    def transfer(self, group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Transfer:
        details = self.describe(group, args, kwargs) if self.describe else NO_DETAIL
        return Transfer(CallKind.ORDERED, group, self.operation, details=details)


def handle_reader(mpi: Any, base: type) -> Callable[[Any], int]:
    read: Callable[[Any], int] = (
        vars(base)["handle"].__get__ if "handle" in vars(base) else mpi._handleof
    )
    return read


def _outline(given: Any) -> tuple[Any, Any, int]:
    """The class, the type of item and the size of an array, which decide its whole record."""
    if type(given) is array:
        return array, given.typecode, len(given)
    is_numpy = type(given) is getattr(sys.modules.get("numpy"), "ndarray", None)
    if is_numpy and given.dtype.isbuiltin == 1:
        return type(given), given.dtype, given.nbytes
    return None, None, 0


def recording(
    guard: Guard, mpi: Any, method: Watched, groups: dict[int, Group], original: Method
) -> Method:
    listed, label, describe = method.listed, method.label, method.describe
    recorder, absorb, caller = guard.recorder, guard.faults.absorb, sys._getframe
    base = getattr(mpi, listed.base)
    handle_of, group_of = handle_reader(mpi, base), groups.get
    serials, free, ring = recorder.serials, recorder.free_waits, recorder.rings[0]
    goes_by_array = not listed.rank_at and listed.equal is not Equal.NONE
    in_place = mpi.IN_PLACE if listed.equal is Equal.REDUCED else object()
    # By the caller's offset, this holds the last call from there, and the end of its record.
    earlier: dict[int, Any] = {}

    def enter(group: Group, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Ticket, Site]:
        site, seq, operation = recorder.site_at(2), group.seq, method.operation
        details = NO_DETAIL if describe is None else describe(group, args, kwargs)
        frame = caller(1).f_back
        if frame is not None and is_user_file(frame.f_code.co_filename):
            outline = (None, None, 0)
            if goes_by_array and len(args) > 2:
                outline = _outline(args[2] if args[1] is in_place else args[1])
            end = slot.PLACE.pack(0, 0, operation, site.name, group.id, group.members_name)
            earlier[frame.f_lasti] = (frame.f_code, group.id, site, *outline, end + details)
        return recorder.enter(group, seq, operation, site, details), site

    def call(*args: Any, **kwargs: Any) -> Any:
        ticket = group = row = None
        try:
            group = group_of(handle_of(args[0]))
            if group is not None:
                group.seq = seq = group.seq + 1  # This comes first, to stay in step come what may.
                try:
                    frame = caller(1)
                    code, group_id, site, kind, item, size, end = earlier[frame.f_lasti]
                except (KeyError, ValueError):  # There is no frame if it was called from C.
                    code = None
                if code is None or frame.f_code is not code or group.id != group_id:
                    end = None
                elif kind is not None and len(args) > 2:
                    given = args[2] if args[1] is in_place else args[1]
                    if type(given) is not kind or (
                        (len(given) != size or given.typecode != item)
                        if kind is array
                        else (given.nbytes != size or given.dtype is not item)
                    ):
                        end = None
                elif describe is not None and not end.endswith(describe(group, args, kwargs)):
                    end = None
                if end and free and get_ident() == recorder.main_thread:
                    words, memory, entered = recorder.words, recorder.memory, monotonic_ns()
                    words[THREADS] = 1 + count_other_threads() - len(own_threads)
                    words[group.at + ISSUED] = seq
                    row = free.pop()
                    memory[next(ring)] = memory[row[1]] = (
                        _pack_moment(next(serials), seq, entered) + end
                    )
                else:
                    ticket, site = enter(group, args, kwargs)
        except Exception as error:
            # Without an object of the right class, the complaint is the original's to make.
            if args and isinstance(args[0], base) and not absorb(label, error):
                raise
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            if group is not None and isinstance(error, _REFUSALS):
                group.seq -= 1  # The arguments were refused, so the peers saw nothing.
                recorder.words[group.at + ISSUED] = group.seq
            drop_own_frame(error)
            raise
        finally:
            try:
                if row is not None:
                    words[MOVED_NS] = now = monotonic_ns()
                    words[row[0]] = 0
                    free.append(row)
                    words[WAITED_NS] += now - entered
                    if site.completed < 2:
                        recorder.count_run(site)
                    elif not recorder.counts_steps:
                        site.completed = count = site.completed + 1
                        count += recorder.resumed_at
                        if count > words[STEP]:
                            words[STEP] = count
                elif ticket:
                    recorder.leave(ticket, site)
            except Exception as error:
                if not absorb(label, error):
                    raise

    return call
