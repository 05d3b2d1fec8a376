"""A run's private files on one host. Several agents may share them, where hosts share /tmp."""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
from contextlib import suppress
from typing import Mapping

from rankguard.agent import processes
from rankguard.agent.boot import hold, write_whole

_log = logging.getLogger(__name__)


class Scratch:
    def __init__(self, path: str, held: int | None = None) -> None:
        """`held` is from `hold`."""
        self.path = path
        # Slots go in memory, where a write to a mapped page never waits for a disk.
        self.for_slots = os.path.join("/dev/shm", os.path.basename(path))
        self._archive = os.path.join(path, "code.zip")
        self._code = processes.read(self._archive)
        self._held = held

    def _let_go(self) -> None:
        if self._held is not None:
            os.close(self._held)
        self._held = None

    def restore(self) -> None:
        """Puts our code back after /tmp has been emptied. New processes of the job import it."""
        if self._code and not os.path.exists(self._archive):
            with suppress(OSError):  # The next call tries again.
                self._let_go()
                self._held = hold(self.path)
                write_whole(self._archive, self._code)
                _log.info("%s had been removed, and is restored", self._archive)

    def write(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            path = os.path.join(self.path, name)
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            write_whole(path, os.fsencode(text))
            os.chmod(path, 0o700)

    def remove_unless_held(self) -> None:
        self._let_go()
        directories = [self.for_slots]
        try:
            self._held = os.open(self.path, os.O_RDONLY)
            directories.append(self.path)  # If it is gone, a new agent may make it at any moment.
            fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._held), os.stat(self.path)):
                directories.clear()  # Another has removed it, and this one is a new agent's.
        except BlockingIOError:
            directories.clear()
        except OSError:
            pass
        for directory in directories:
            shutil.rmtree(directory, ignore_errors=True)
        self._let_go()
