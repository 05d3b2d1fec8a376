"""Carries events and output to the terminal's process, which may be suspended or not reading.

Output travels as references into the logs, and neighbouring ones merge while they wait. So a
stalled terminal loses no line, holds no memory and never blocks the supervisor.
"""

from __future__ import annotations

import binascii
import os
import threading
from collections import deque
from contextlib import suppress

from rankguard.wire.messages import Message, encode

_KEEP_STREAMS_APART_UP_TO = 10_000
_MOST_UNLOGGED_BYTES = 16 * 1024 * 1024


class Feed:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pending: deque[Message] = deque()
        self._latest: dict[int, Message] = {}
        self._unlogged = 0
        self._closed = False
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def send(self, message: Message) -> None:
        with self._changed:
            if not self._closed:
                self._pending.append(message)
                self._changed.notify()

    def logged(self, rank: int, stream: int, start: int, length: int) -> None:
        with self._changed:
            last = self._latest.get(rank)
            crowded = len(self._pending) > _KEEP_STREAMS_APART_UP_TO
            if last and last["end"] == start and (crowded or last["stream"] == stream):
                last["end"] += length
                return
            message = {"rank": rank, "stream": stream, "start": start, "end": start + length}
            self._latest[rank] = {"type": "logged", **message}
            self.send(self._latest[rank])

    def unlogged(self, rank: int, stream: int, data: bytes) -> None:
        """For when the disk is full. If the terminal is stalled too, the output is dropped."""
        text = binascii.b2a_base64(data).decode()
        with self._changed:
            if self._unlogged < _MOST_UNLOGGED_BYTES:
                self._unlogged += len(text)
                self.send({"type": "unlogged", "rank": rank, "stream": stream, "data": text})

    def close(self) -> None:
        """Waits until the terminal's process has taken everything, or has gone."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._writer.join()

    def _write(self) -> None:
        with suppress(OSError), os.fdopen(self._descriptor, "wb") as pipe:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._pending or self._closed)
                    if not self._pending:
                        return
                    message = self._pending.popleft()
                    self._unlogged -= len(message.get("data", ""))
                    if self._latest.get(message.get("rank", -1)) is message:
                        del self._latest[message["rank"]]
                pipe.write(encode(message))
                pipe.flush()
        with self._changed:
            self._closed = True
            self._pending.clear()
