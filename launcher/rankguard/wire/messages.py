"""Messages between the head and an agent: one JSON object a line, each with a `type`."""

from __future__ import annotations

import json
from typing import Any, Dict

from rankguard.wire import WireError

Message = Dict[str, Any]

MAX_LINE_BYTES = 32 * 1024 * 1024
# Both ends wait this much longer than `timeouts.host`: time to reconnect after a shorter outage.
RECONNECT_MARGIN_S = 1.6


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Message:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        raise WireError(f"not JSON: {line[:80]!r}") from None
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise WireError(f"not a message: {line[:80]!r}")
    return message


class LineBuffer:
    """Cuts a byte stream into lines."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        self._rest += data
        if b"\n" not in data:
            if len(self._rest) > MAX_LINE_BYTES:
                raise WireError(f"a line is longer than {MAX_LINE_BYTES} bytes")
            return []
        *lines, rest = bytes(self._rest).split(b"\n")
        self._rest = bytearray(rest)
        return lines
