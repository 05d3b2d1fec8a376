"""Probes gather facts and judge nothing: `health`, on the head, does that."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Callable


def find(name: str) -> Callable[..., Any]:
    """`network.dial` is the function `dial` in the module `network`."""
    module, _, function = name.partition(".")
    return lambda **args: getattr(import_module(f"{__name__}.{module}"), function)(**args)
