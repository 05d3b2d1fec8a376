"""A run's private files on one host. Several agents may share them, where hosts share /tmp."""

from __future__ import annotations

import fcntl
import os
import shutil
from contextlib import suppress


def slot_directory(scratch: str) -> str:
    """In memory, where a write to a mapped page never waits for a disk."""
    return os.path.join("/dev/shm", os.path.basename(scratch))


def hold(scratch: str) -> int:
    """Marks the directory as in use, for other agents and for systemd's cleaner of old files."""
    descriptor = os.open(scratch, os.O_RDONLY)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


def remove_unless_held(scratch: str) -> None:
    try:
        fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    except OSError:
        pass
    for directory in (slot_directory(scratch), scratch):
        shutil.rmtree(directory, ignore_errors=True)
