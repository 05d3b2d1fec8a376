"""Runs mpirun, horovodrun or srun. Only the head's agent does."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any

from rankguard.agent import processes
from rankguard.agent.channel import Channel
from rankguard.agent.output import Output
from rankguard.wire.terms import LAUNCHER_RANK

_PR_SET_PDEATHSIG = 1


class Launcher:
    def __init__(self, argv: list[str], env: dict[str, str], cwd: str, channel: Channel) -> None:
        reading, self._writing = os.pipe()
        self.output = Output(reading, channel, LAUNCHER_RANK, 2)
        processes.prctl(_PR_SET_PDEATHSIG, 0)  # loads ctypes now: importing after fork is unsafe
        self._process = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._writing,
            stderr=self._writing,
            start_new_session=True,
            preexec_fn=lambda: processes.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        self._exit: dict[str, Any] | None = None
        self._ended = 0.0

    def exit(self) -> dict[str, Any] | None:
        status = self._process.poll()
        if status is None:
            return None
        if self._exit is None:
            self._ended = time.monotonic()
            self._exit = {"code": max(status, 0), "signal": max(-status, 0)}
        age_s = round(time.monotonic() - self._ended, 3)
        return {**self._exit, "stderr": self.output.tail(), "age_s": age_s}

    def wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._process.poll() is None and time.monotonic() < deadline:
            self.output.pump()
            time.sleep(0.005)

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.output.close()
        os.close(self._writing)
