"""One run's files. Only its owner can enter, and so only the owner can read or control it."""

from __future__ import annotations

import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT = 1


class RunError(Exception):
    """A run cannot be made, found or read. The message is ready to print."""


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def begin(self, name: str, grace_s: float) -> None:
        self.path.chmod(0o700)
        (self.path / "logs").mkdir()
        # Made now, since a full disk could refuse them later.
        (self.path / "requests").mkdir()
        (self.path / "lock").touch()
        (self.path / ".reserve").write_bytes(bytes(64 * 1024))
        about = {"name": name, "started": time.time(), "head": socket.gethostname()}
        self.write("run.json", {"format": FORMAT, **about, "grace_s": grace_s})

    def hold(self) -> int:
        """Marks the run as live for as long as the returned descriptor is open."""
        descriptor = os.open(self.path / "lock", os.O_RDWR)
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def is_live(self) -> bool:
        if (self.path / "result.json").exists():
            return False
        try:
            with open(self.path / "lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if self.read("run.json")["head"] == socket.gethostname():
                return False
        except BlockingIOError:
            return True
        except OSError:
            pass
        # Locks may not reach across machines, but a supervisor keeps rewriting its status.
        status = self.read("status.json")
        return status is not None and time.time() - status["time"] < 60

    def write_text(self, name: str, text: str) -> None:
        """Readers see the old content or the new, never a part."""
        target = self.path / name
        target.parent.mkdir(exist_ok=True)
        partial = target.with_name(f".{target.name}.partial")
        partial.write_text(text, "utf-8", "backslashreplace")
        partial.replace(target)

    def write(self, name: str, data: Any) -> None:
        self.write_text(name, json.dumps(data, indent=1 if name == "result.json" else None) + "\n")

    def write_result(self, result: dict[str, Any]) -> None:
        (self.path / ".reserve").unlink(missing_ok=True)
        self.write("result.json", {"format": FORMAT, **result})

    def read(self, name: str) -> Any:
        """None if there is no such file yet."""
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise RunError(f"cannot read {self.path / name}: {error}") from None

    def add_event(self, event: dict[str, Any]) -> None:
        with open(self.path / "events.jsonl", "a") as file:
            file.write(json.dumps(event) + "\n")

    def events(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), open(self.path / "events.jsonl", "rb") as file:
            for line in file:
                with suppress(ValueError):  # a full disk can cut a line short
                    yield json.loads(line)

    def log(self, rank: int) -> Path:
        return self.path / "logs" / ("launcher.log" if rank < 0 else f"rank-{rank}.log")

    def logged_ranks(self) -> list[int]:
        numbers = (path.stem[5:] for path in self.path.glob("logs/rank-*.log"))
        return sorted(int(number) for number in numbers if number.isdigit())

    def append_log(self, rank: int, data: bytes) -> int:
        """Returns where in the log `data` starts."""
        with open(self.log(rank), "ab") as file:
            start = file.tell()
            file.write(data)
        return start

    def request(self, what: str) -> None:
        """Through a file, not a port or a signal: that works from any host with the directory."""
        (self.path / "requests" / what).touch()

    def take_requests(self) -> list[str]:
        taken = []
        with suppress(OSError):
            for path in (self.path / "requests").iterdir():
                path.unlink()
                taken.append(path.name)
        return taken
