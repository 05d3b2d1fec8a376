"""Shows the ranks' output, a whole line at a time, each tagged with its rank."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from rankguard.wire.terms import LAUNCHER_RANK

_CHUNK_BYTES = 1024 * 1024
_PROGRESS_EVERY_S = 1.0
# Colours may pass to a terminal. Sequences that move the cursor, set titles or worse may not.
_UNSAFE = re.compile(
    rb"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f]|\xc2[\x80-\x9f]"
)
_CURSOR = re.compile(rb"\x1b\[[0-9;?]*[A-HJKhl]")


class LiveOutput:
    def __init__(self, tagged: bool = True) -> None:
        self._tagged = tagged
        self._progress_shown: dict[int, float] = {}
        self._is_terminal = {stream: os.isatty(stream) for stream in (1, 2)}
        self.closed: set[int] = set()

    def write(self, stream: int, data: bytes) -> None:
        """If no one reads any more, as after `| head`, the job goes on."""
        rest = memoryview(data)
        while rest and stream not in self.closed:
            try:
                rest = rest[os.write(stream, rest) :]
            except BlockingIOError:
                time.sleep(0.05)
            except OSError:
                self.closed.add(stream)

    def show(self, rank: int, stream: int, data: bytes) -> None:
        if rank == LAUNCHER_RANK:
            data = data.replace(b"\0", b"")  # Open MPI 5 ends its messages with a NUL.
        if b"\r" in data:
            data = self._thin_out_progress(rank, data.replace(b"\r\n", b"\n"))
        if not data:
            return
        data = data.removesuffix(b"\n")
        if self._is_terminal[stream]:
            data = _UNSAFE.sub(lambda match: repr(match[0])[2:-1].encode(), _CURSOR.sub(b"", data))
            data += b"\x1b[0m" if b"\x1b" in data else b""
        tag = b"[%d] " % rank if self._tagged and rank != LAUNCHER_RANK else b""
        self.write(stream, tag + data.replace(b"\n", b"\n" + tag) + b"\n")

    def _thin_out_progress(self, rank: int, data: bytes) -> bytes:
        """Shows a line that is redrawn with CR at most once a second, and then its final state."""

        def last_state(line: bytes) -> bytes:
            states = [state.strip(b"\b") for state in line.split(b"\r")]
            return next(filter(None, reversed(states)), b"")

        *lines, unfinished = data.split(b"\n")
        shown = [last_state(line) + b"\n" for line in lines]
        due = time.monotonic() - self._progress_shown.get(rank, 0) >= _PROGRESS_EVERY_S
        if last_state(unfinished) and (due or not unfinished.endswith(b"\r")):
            self._progress_shown[rank] = time.monotonic()
            shown.append(last_state(unfinished) + b"\n")
        return b"".join(shown)

    def show_log(self, rank: int, stream: int, path: Path, start: int, end: int) -> None:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
                while start < end and stream not in self.closed:
                    data = os.pread(log.fileno(), min(end - start, 2 * _CHUNK_BYTES), start)
                    if not data:
                        return
                    if start + len(data) < end:
                        data = data[: (data.rfind(b"\n") + 1) or (data.rfind(b"\r") + 1) or None]
                    self.show(rank, stream, data)
                    start += len(data)
        except OSError:
            return  # Someone has removed the log, which is no reason to stop the job.
