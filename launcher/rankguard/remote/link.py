"""The head's end of the channel to one agent. Nothing here blocks its caller."""

from __future__ import annotations

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from rankguard.remote import bundle
from rankguard.remote.streams import Stream
from rankguard.remote.unfolding import MissedUpdateError, Unfolder
from rankguard.wire import WireError
from rankguard.wire.encoding import codec
from rankguard.wire.encoding.codec import Request
from rankguard.wire.encoding.frozen import frozen
from rankguard.wire.host.control import Status, Update
from rankguard.wire.host.launch import DaemonEnded, DaemonWanted
from rankguard.wire.host.messages import (
    FROM_AGENT,
    FROM_HEAD,
    Answer,
    Ask,
    FromHead,
    Heartbeat,
    Hello,
    Interrupted,
    LineBuffer,
    Output,
    StartOver,
    WantsCode,
)
from rankguard.wire.kinds import WarningCode
from rankguard.wire.rank.fingerprints import Fingerprints
from rankguard.wire.rank.report import Alert

R = TypeVar("R")

_HEARTBEAT = FROM_HEAD.encode(Heartbeat())
_COMPLAINT_CHARS = 8192
_log = logging.getLogger(__name__)


@frozen
class Closed:
    """The agent has ended, or the connection has."""


@frozen
class Redialled:
    """A new agent has answered in place of an earlier one."""


News = (
    Status
    | Output
    | Alert
    | Fingerprints
    | DaemonWanted
    | DaemonEnded
    | Interrupted
    | Closed
    | Redialled
)


class AgentError(Exception):
    """The agent could not do what it was asked, or has gone."""


class Link:
    def __init__(
        self,
        host: str,
        stream: Stream,
        greeting: bytes,
        deliver: Callable[[Link, News], None],
        heartbeat_s: float,
        tap: Callable[[bytes], None] = lambda line: None,
    ) -> None:
        """`tap` gets each line that tells of the ranks, as it came."""
        self.host, self.stream = host, stream
        self.heard = time.monotonic()
        self.greeted = False
        self.complaint = ""  # This is the end of what came on standard error.
        self.settled = threading.Event()  # The agent has said hello, or never will.
        self.closed = threading.Event()
        self._deliver, self._heartbeat_s, self._tap = deliver, heartbeat_s, tap
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._waiting: dict[int, tuple[Request[Any], Future[Any]]] = {}
        self._unfolder = Unfolder()
        self._ids = itertools.count()
        self._reading_errors = threading.Lock()
        threading.Thread(target=self._write, args=(greeting,), daemon=True).start()
        threading.Thread(target=self._read, daemon=True).start()

    def ask(self, request: Request[R]) -> Future[R]:
        number, answer = next(self._ids), Future[R]()
        self._waiting[number] = request, answer
        self.tell(Ask(number, type(request).__name__, codec.plain(request)))
        if self.closed.is_set():
            self._fail_waiting()
        return answer

    def tell(self, message: FromHead) -> None:
        self._outgoing.put(FROM_HEAD.encode(message))

    def finish(self) -> None:
        self._outgoing.put(None)

    def _write(self, greeting: bytes) -> None:
        """Also sends heartbeats, so that the lease is renewed however busy the supervisor is."""
        try:
            self.stream.write(greeting)
            self.settled.wait()  # The boot code reads with a buffer, and would swallow more.
            while not self.closed.is_set():
                try:
                    data = self._outgoing.get(timeout=self._heartbeat_s)
                except queue.Empty:
                    data = _HEARTBEAT
                if data is None:
                    break
                self.stream.write(data)
                self._log_errors()
            self.stream.finish()
        except Exception as error:
            _log.debug("%s: cannot write to the agent: %r", self.host, error)
            if not isinstance(error, OSError):  # That ends the reader too, which reports it.
                self.complaint += f"\n{type(error).__name__}: {error}"
                self.settled.set()

    def _log_errors(self, at_end: bool = False) -> None:
        with self._reading_errors:
            text = self.stream.read_errors(at_end).decode(errors="replace")
            self.complaint = (self.complaint + text)[-_COMPLAINT_CHARS:]
            if text.strip():
                _log.info("%s: stderr: %s", self.host, text.rstrip())

    def _read(self) -> None:
        lines = LineBuffer()
        try:
            while data := self.stream.read():
                self.heard = time.monotonic()
                for line in lines.feed(data):
                    self._take_line(line)
            self._log_errors(at_end=not self.greeted)
        except Exception as error:
            _log.debug("%s: cannot read from the agent: %r", self.host, error)
            self.complaint += f"\n{type(error).__name__}: {error}"
        self.closed.set()
        self.settled.set()
        self._fail_waiting()
        self._deliver(self, Closed())

    def _take_line(self, line: bytes) -> None:
        problems: list[str] = []
        try:
            message = FROM_AGENT.decode(line, problems)
            if isinstance(message, Update | Alert | Fingerprints):
                self._tap(line + b"\n")
            if isinstance(message, Hello):
                self.greeted = True
                self.settled.set()
            elif isinstance(message, WantsCode):
                if not self.greeted:  # Until then the writer's thread sends nothing.
                    self.stream.write(bundle.sources_line())
            elif isinstance(message, Answer):
                self._take_answer(message, problems)
            elif isinstance(message, Update):
                self._deliver(self, self._unfolder.unfold(message, problems))
            elif self.greeted:
                self._deliver(self, message)
        except MissedUpdateError as error:
            _log.info("%s: %s", self.host, error)
            self.tell(StartOver())
        except WireError as error:
            problems.append(str(error))
        # Before the greeting, shell start-up files print what they like.
        if problems and self.greeted:
            what = f"part of a report from {self.host} could not be read, and was left out."
            self._deliver(self, Alert(WarningCode.INTERNAL, what, "; ".join(problems[:5])))

    def _take_answer(self, answer: Answer, problems: list[str]) -> None:
        if answer.id not in self._waiting:
            return
        request, future = self._waiting.pop(answer.id)
        try:
            if answer.error:
                raise AgentError(answer.error)
            future.set_result(request.read_answer(answer.result, problems))
        except (AgentError, WireError) as error:
            future.set_exception(error)

    def _fail_waiting(self) -> None:
        with suppress(KeyError):
            while True:
                self._waiting.popitem()[1][1].set_exception(AgentError("the connection closed"))
