"""The head's end of the channel to one agent. Nothing here blocks its caller."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from rankguard.remote.streams import Stream
from rankguard.wire import WireError
from rankguard.wire.messages import LineBuffer, Message, decode, encode

_PING = encode({"type": "ping"})


class AgentError(Exception):
    """The agent could not do what it was asked, or has gone."""


class Link:
    def __init__(
        self,
        stream: Stream,
        greeting: bytes,
        deliver: Callable[[Message], None],
        ping_every_s: float,
    ) -> None:
        self.stream = stream
        self.heard = time.monotonic()
        self.greeted = False
        self.settled = threading.Event()  # the agent has said hello, or never will
        self.closed = threading.Event()
        self._deliver, self._ping_every_s = deliver, ping_every_s
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._waiting: dict[int, Future[Any]] = {}
        self._ids = itertools.count()
        threading.Thread(target=self._write, args=(greeting,), daemon=True).start()
        threading.Thread(target=self._read, daemon=True).start()

    def ask(self, op: str, args: dict[str, Any]) -> Future[Any]:
        number, answer = next(self._ids), Future[Any]()
        self._waiting[number] = answer
        self._outgoing.put(encode({"type": "ask", "id": number, "op": op, "args": args}))
        if self.closed.is_set():
            self._fail_waiting()
        return answer

    def finish(self) -> None:
        self._outgoing.put(None)

    def _write(self, greeting: bytes) -> None:
        """Also pings, so that the agent hears us however busy the supervisor is."""
        with suppress(Exception):  # a broken stream ends the reader too, which reports it
            self.stream.write(greeting)
            self.settled.wait()  # the boot code reads with a buffer, and would swallow more
            while not self.closed.is_set():
                try:
                    data = self._outgoing.get(timeout=self._ping_every_s)
                except queue.Empty:
                    data = _PING
                if data is None:
                    break
                self.stream.write(data)
            self.stream.finish()

    def _read(self) -> None:
        lines = LineBuffer()
        try:
            with suppress(OSError, EOFError, WireError):
                while data := self.stream.read():
                    self.heard = time.monotonic()
                    for line in lines.feed(data):
                        with suppress(WireError):  # shell start-up files print what they like
                            self._take(decode(line))
        finally:
            self.closed.set()
            self.settled.set()
            self._fail_waiting()
            self._deliver({"type": "closed"})

    def _take(self, message: Message) -> None:
        if message["type"] == "hello":
            self.greeted = True
            self.settled.set()
        elif not self.greeted:
            return
        elif message["type"] != "answer":
            self._deliver(message)
        elif isinstance(message.get("id"), int) and message["id"] in self._waiting:
            answer = self._waiting.pop(message["id"])
            if "error" in message:
                answer.set_exception(AgentError(message["error"]))
            else:
                answer.set_result(message.get("result"))

    def _fail_waiting(self) -> None:
        with suppress(KeyError):
            while True:
                self._waiting.popitem()[1].set_exception(AgentError("the connection closed"))
