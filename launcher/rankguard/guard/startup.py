"""Arms the guard in a new Python process."""

from __future__ import annotations

import atexit
import os
import struct
import sys

from rankguard.guard import stack_signals
from rankguard.guard.hooks import HOOKS
from rankguard.guard.lifecycle import divert_fatal_traceback, note_left
from rankguard.guard.patching import HookFinder, wrap
from rankguard.guard.settings import SETTINGS
from rankguard.wire import slot


def arm() -> None:
    if not os.path.exists(SETTINGS.slot):
        return
    with open(SETTINGS.slot, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), struct.pack("q", 1), 8 * slot.ARMED)
    stack_signals.install(f"{SETTINGS.files}.stacks")
    wrap(sys, "excepthook", divert_fatal_traceback)
    # Registered first, so it runs last: the script's own handlers may still issue collectives.
    atexit.register(note_left)
    sys.meta_path.insert(0, HookFinder(HOOKS))
