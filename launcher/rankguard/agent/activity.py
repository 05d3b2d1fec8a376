"""Tells a rank that is working from one that is stuck, by its use of CPU and I/O."""

from __future__ import annotations

import time

from rankguard.agent import processes

_SAMPLE_EVERY_S = 0.45
_TREE_LASTS_S = 2.0
_BUSY_CPU_SHARE = 0.02
_ROUNDING_TICKS = 2
_BUSY_BYTES_PER_S = 2048


class ProcessTable:
    """One scan of /proc, shared by a host's ranks for a short while."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        self._scanned = float("-inf")

    def below(self, pid: int, fresh: bool = False) -> list[int]:
        if fresh or time.monotonic() - self._scanned > _TREE_LASTS_S:
            self._children, self._scanned = processes.children_by_parent(), time.monotonic()
        return processes.descendants([pid], self._children)


def _io_bytes(directory: str) -> int:
    fields = processes.read(f"{directory}/io").split()
    wanted = (b"rchar:", b"wchar:", b"read_bytes:")
    return sum(int(value) for name, value in zip(fields[::2], fields[1::2]) if name in wanted)


class Activity:
    def __init__(self) -> None:
        self.last_active = time.monotonic()
        self._overlook_until = 0.0
        self._sample: tuple[float, int, int] | None = None

    def rest(self) -> None:
        """The rank is making progress, so there is nothing to find out."""
        self.last_active, self._sample = time.monotonic(), None

    def overlook(self, seconds: float) -> None:
        """Writing its stacks for us is not the rank's own work."""
        self._overlook_until = time.monotonic() + seconds

    def is_due(self) -> bool:
        return self._sample is None or time.monotonic() - self._sample[0] >= _SAMPLE_EVERY_S

    def sample(self, tree: list[int], guarded: int, library_threads: list[int]) -> None:
        ticks = moved = 0
        for pid in tree:
            found = processes.stat(pid)
            if found is not None:
                ticks += found.own_ticks + found.child_ticks
                moved += _io_bytes(f"/proc/{pid}")
        for thread in library_threads if guarded in tree else []:
            found = processes.stat(guarded, thread)
            if found is not None:
                ticks -= found.own_ticks
                moved -= _io_bytes(f"/proc/{guarded}/task/{thread}")
        now = time.monotonic()
        then, ticks_then, moved_then = self._sample or (now, ticks, moved)
        allowed_ticks = _ROUNDING_TICKS + _BUSY_CPU_SHARE * processes.TICKS_PER_S * (now - then)
        busy = ticks - ticks_then > allowed_ticks
        if then > self._overlook_until:
            busy |= moved - moved_then > _BUSY_BYTES_PER_S * (now - then)
        if self._sample is None or busy:
            self.last_active = now
        self._sample = (now, ticks, moved)
