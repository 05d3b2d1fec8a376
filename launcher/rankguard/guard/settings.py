"""The guard's settings, which the shim passes in the environment."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from rankguard.wire.terms import GUARD_SETTINGS, LAUNCHER_VARIABLES


class Settings(NamedTuple):
    slot: str = ""  # empty without supervision
    files: str = ""  # what the names of the rank's other files start with
    pid: int = 0  # of the command itself
    rank: int = 0
    size: int = 1
    roots: list[str] = []  # noqa: RUF012 (a NamedTuple default, never changed)
    barrier_every: int | None = None  # None is `auto`, and 0 is `off`
    uneven_batches: str = "error"
    non_finite: str = "ignore"
    checkpoint_dir: str = "checkpoints"
    keep: int = 3
    gloo: bool = False


def _load() -> Settings:
    try:
        return Settings(**json.loads(os.environ[GUARD_SETTINGS]))
    except (KeyError, ValueError, TypeError):
        pass
    for rank, size in LAUNCHER_VARIABLES:
        if os.environ.get(rank, "").isdigit() and os.environ.get(size, "").isdigit():
            return Settings(rank=int(os.environ[rank]), size=int(os.environ[size]))
    return Settings()


SETTINGS = _load()
