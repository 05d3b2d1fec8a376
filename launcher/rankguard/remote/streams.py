"""Byte streams to an agent's standard input and output."""

from __future__ import annotations

import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

_READ_BYTES = 1 << 20


class Stream(Protocol):
    def write(self, data: bytes) -> None: ...

    def read(self) -> bytes:
        """Empty at the end."""

    def finish(self) -> None:
        """Closes the agent's input, which tells it to clean up and go."""

    def abandon(self) -> None: ...

    def complaint(self) -> str:
        """What came on standard error."""


class ProcessStream:
    """The agent itself, or the `ssh` or `srun` that leads to it."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._errors = os.memfd_create("stderr")
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(
            argv,
            env=env,
            stdin=pipe,
            stdout=pipe,
            stderr=self._errors,
            bufsize=0,
            start_new_session=True,
        )

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._process.stdin.write(rest) :]

    def read(self) -> bytes:
        return bytes(self._process.stdout.read(_READ_BYTES))

    def finish(self) -> None:
        self._process.stdin.close()

    def abandon(self) -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.kill()
            self._process.wait(1)

    def complaint(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)
        start = max(0, os.fstat(self._errors).st_size - 8192)
        return os.pread(self._errors, 8192, start).decode(errors="replace")

    def __del__(self) -> None:
        os.close(self._errors)


class FabricStream:
    def __init__(self, connection: Any, command: str, timeout_s: float) -> None:
        self._connection = connection
        self._channel = connection.transport.open_session(timeout=timeout_s)
        self._channel.exec_command(command)
        # Paramiko would wake ten times a second for each host, only to see if it has been closed.
        connection.transport.sock.settimeout(None)

    def write(self, data: bytes) -> None:
        self._channel.sendall(data)

    def read(self) -> bytes:
        return bytes(self._channel.recv(_READ_BYTES))

    def finish(self) -> None:
        self._channel.shutdown_write()

    def abandon(self) -> None:
        with suppress(OSError):
            self._connection.transport.sock.shutdown(socket.SHUT_RDWR)  # wakes its threads
        self._connection.transport.close()

    def complaint(self) -> str:
        data = self._channel.recv_stderr(65536) if self._channel.recv_stderr_ready() else b""
        return bytes(data).decode(errors="replace")
