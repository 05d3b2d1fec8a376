"""The lines that pass between the head and an agent."""

from __future__ import annotations

from typing import Any, Union, get_args

from rankguard.wire import WireError
from rankguard.wire.encoding.codec import Lines
from rankguard.wire.encoding.frozen import frozen
from rankguard.wire.host.control import Update
from rankguard.wire.host.launch import DaemonEnded, DaemonWanted
from rankguard.wire.rank.fingerprints import Fingerprints
from rankguard.wire.rank.report import Alert

MAX_LINE_BYTES = 32 * 1024 * 1024


@frozen
class WantsCode:
    """The boot code says this where the host has no archive of ours, and reads the source."""


@frozen
class Hello:
    """An agent's first word."""


@frozen
class Heartbeat:
    """Renews the lease, as any line from the head does."""


@frozen
class StartOver:
    """The head has missed an update, so the next must build on nothing."""


@frozen
class Ask:
    id: int
    name: str  # This is the name of a `Request`, and `fields` are its fields.
    fields: Any


@frozen
class Answer:
    id: int
    result: Any = None
    error: str = ""


@frozen
class Output:
    """A piece of a rank's output. `start` counts the bytes before it, over all of its streams."""

    rank: int
    stream: int
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


@frozen
class Acknowledge:
    """The head has a rank's output up to `end`, so the shim need not hold it any longer."""

    attempt: str
    rank: int
    end: int


@frozen
class Interrupted:
    """Only a copy of rankguard says this. It has been asked to stop, and so has the run."""

    cause: str
    exit_status: int
    graceful: bool


FromHead = Union[Heartbeat, StartOver, Ask, Acknowledge]
FromAgent = Union[
    WantsCode, Hello, Answer, Update, Output, Alert, DaemonWanted, DaemonEnded, Fingerprints,
    Interrupted,
]  # fmt: skip
FROM_HEAD: Lines[FromHead] = Lines(*get_args(FromHead))
FROM_AGENT: Lines[FromAgent] = Lines(*get_args(FromAgent))


class LineBuffer:
    """Cuts a byte stream into lines."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        self._rest += data
        end = data.find(b"\n")
        if len(self._rest) - (len(data) - end if end >= 0 else 0) > MAX_LINE_BYTES:
            raise WireError(f"a line is longer than {MAX_LINE_BYTES} bytes")
        if end < 0:
            return []
        *lines, rest = bytes(self._rest).split(b"\n")
        self._rest = bytearray(rest)
        return lines
