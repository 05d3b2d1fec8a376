"""When to log in, and when to try again.

By default sshd starts to drop connections once ten are waiting to authenticate.
"""

from __future__ import annotations

import random
import threading

from rankguard.remote.errors import Failure

_AT_ONCE_A_SERVER = 8
# A login that takes longer than this is most likely past its jump host, and waits for a dead host.
TURN_S = 2.0
_TRIES_WHEN_DROPPED, _TRIES_WHEN_SILENT = 6, 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 4.0


class Gates:
    """Each sshd that connections reach first has one, which lets a few logins by at a time."""

    def __init__(self) -> None:
        self._gates: dict[str, threading.Semaphore] = {}

    def of(self, server: str) -> threading.Semaphore:
        return self._gates.setdefault(server, threading.Semaphore(_AT_ONCE_A_SERVER))


def pause_s(failure: Failure, tries: int, may_yet_arrive: bool) -> float | None:
    """How long to wait before the next try, or None if there should be none."""
    if failure is Failure.SILENT:
        # An agent that is killed as it starts must cost no more than one that is killed later.
        return _FIRST_PAUSE_S if tries < _TRIES_WHEN_SILENT else None
    is_busy = failure is Failure.DROPPED and tries < _TRIES_WHEN_DROPPED
    if not (is_busy or (may_yet_arrive and failure is not Failure.LASTING)):
        return None
    # Logins that were dropped together must not come back together.
    longest_s = min(_FIRST_PAUSE_S * 2.0 ** min(tries - 1, 10), _LONGEST_PAUSE_S)
    return longest_s * random.uniform(0.5, 1)
