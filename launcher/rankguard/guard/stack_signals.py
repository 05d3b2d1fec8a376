"""Lets the agent ask for this process's stacks where ptrace is not allowed.

The gentle signal is answered between bytecodes, which is safe in a running process. The forceful
one is for faulthandler, which reads frames without the GIL: it is sent only if the first goes
unheard.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
from types import FrameType

from rankguard.wire.terms import FORCEFUL_SIGNAL, GENTLE_SIGNAL


def install(path: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)

    def dump(_signal: int, interrupted: FrameType | None) -> None:
        frames: dict[int, FrameType | None] = dict(sys._current_frames())
        del frames[threading.get_ident()]
        lines = []
        # The same layout as faulthandler's, with the main thread last.
        for ident, frame in [*frames.items(), (threading.get_ident(), interrupted)]:
            lines.append(f"Thread {ident:#018x} (most recent call first):\n")
            while frame is not None:
                code = frame.f_code
                lines.append(
                    f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n'
                )
                frame = frame.f_back
        try:  # noqa: SIM105 (contextlib would be one more import in every process)
            os.write(descriptor, "".join(lines).encode(errors="replace"))
        except OSError:
            pass

    signal.signal(GENTLE_SIGNAL, dump)
    signal.siginterrupt(GENTLE_SIGNAL, False)
    faulthandler.register(FORCEFUL_SIGNAL, file=descriptor, all_threads=True)
