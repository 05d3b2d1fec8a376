"""The agent's way to the head. Sending never blocks, and news overtakes output."""

from __future__ import annotations

import os
import threading
from collections import deque

from rankguard.wire.messages import Message, encode

_MAX_BACKLOG_BYTES = 4 * 1024 * 1024


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._status: bytes | None = None
        self._urgent: deque[bytes] = deque()
        self._bulk: deque[bytes] = deque()
        self._backlog = 0
        self._changed = threading.Condition()
        self.broken = False
        threading.Thread(target=self._write_for_ever, daemon=True).start()

    @property
    def has_room(self) -> bool:
        """When it has not, the agent stops reading output, and the ranks' pipes hold the rest."""
        return self._backlog < _MAX_BACKLOG_BYTES

    def send(self, message: Message) -> None:
        with self._changed:
            self._urgent.append(encode(message))
            self._changed.notify()

    def send_status(self, message: Message) -> None:
        """Replaces a status that has not gone out yet."""
        with self._changed:
            self._status = encode(message)
            self._changed.notify()

    def send_after_output(self, message: Message) -> None:
        line = encode(message)
        with self._changed:
            self._bulk.append(line)
            self._backlog += len(line)
            self._changed.notify()

    def _next(self) -> bytes:
        with self._changed:
            while not (self._status or self._urgent or self._bulk):
                self._changed.wait()
            if self._status:
                line, self._status = self._status, None
            elif self._urgent:
                line = self._urgent.popleft()
            else:
                line = self._bulk.popleft()
                self._backlog -= len(line)
            return line

    def _write_for_ever(self) -> None:
        try:
            while True:
                rest = memoryview(self._next())
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
        except OSError:
            self.broken = True
