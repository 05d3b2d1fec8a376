"""Reads what a rank prints, and passes it on in whole lines."""

from __future__ import annotations

import binascii
import fcntl
import os
import time
from contextlib import suppress

from rankguard.agent.channel import Channel

_F_SETPIPE_SZ = 1031
_READ_BYTES = 256 * 1024
_LONGEST_LINE_BYTES = 1024 * 1024
_TAIL_BYTES = 8 * 1024


class Output:
    def __init__(self, descriptor: int, channel: Channel, rank: int, stream: int) -> None:
        self.descriptor = descriptor
        self.last_heard = 0.0
        self._channel, self._rank, self._stream = channel, rank, stream
        self._partial = self._tail = b""
        os.set_blocking(descriptor, False)
        with suppress(OSError):
            fcntl.fcntl(descriptor, _F_SETPIPE_SZ, _READ_BYTES)

    @classmethod
    def from_new_pipe(cls, path: str, channel: Channel, rank: int, stream: int) -> Output:
        os.mkfifo(path, 0o600)
        # Open for writing too, so that it never reads as closed.
        return cls(os.open(path, os.O_RDWR), channel, rank, stream)

    def pump(self) -> int:
        """Forwards the whole lines that have arrived. Returns how many bytes were read."""
        try:
            data = os.read(self.descriptor, _READ_BYTES)
        except BlockingIOError:
            return 0
        self.last_heard = time.monotonic()
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        text = self._partial + data
        # A progress bar ends its lines with CR. One at the very end may be half of a CRLF.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        if len(text) - end > _LONGEST_LINE_BYTES:
            end = len(text)
        self._forward(text[:end])
        self._partial = text[end:]
        return len(data)

    def tail(self) -> str:
        self.pump()
        return self._tail.decode(errors="replace")

    def close(self) -> None:
        for _ in range(16):  # bounded, in case a process that we could not kill still writes
            if not self.pump():
                break
        self._forward(self._partial)
        os.close(self.descriptor)

    def _forward(self, data: bytes) -> None:
        if data:
            text = binascii.b2a_base64(data, newline=False).decode()
            self._channel.send_after_output(
                {"type": "output", "rank": self._rank, "stream": self._stream, "data": text}
            )
