"""Job keys as a file that a person would be glad to edit."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from functools import reduce
from typing import Any

import yaml

from rankguard.job import document
from rankguard.job.errors import JobError
from rankguard.job.load import Override, load
from rankguard.job.schema import Job

# Relative paths would be read from the file's folder, wherever that will be.
_PATHS = (
    "workdir", "hostfile", "python", "ssh.identity_file", "ssh.config_file", "checkpoint.dir",
    "metrics.file",
)  # fmt: skip
_WORDS = ("command", "host_discovery", "mpi_args", "remote_shell", "options")


def _tidy(value: Any, key: str = "") -> Any:
    if key == "env":
        return value
    if isinstance(value, dict):
        return {name: _tidy(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return shlex.join(value) if key in _WORDS else [_tidy(item) for item in value]
    if re.fullmatch(r"0|[1-9][0-9]{0,9}", value):
        return int(value)
    return {"true": True, "false": False}.get(value, value)


def text_of(overrides: Sequence[Override]) -> str:
    job, written = load(None, overrides).job, document.Document()
    for each in overrides:
        written.set(tuple(each.key.split(".")), each.value, each.origin)
    for key in _PATHS:
        if path := reduce(getattr, key.split("."), job):
            written.set(tuple(key.split(".")), path, "")
    data = {key: written.data[key] for key in Job.model_fields if key in written.data}
    if any("\udc80" <= char <= "\udcff" for char in json.dumps(data, ensure_ascii=False)):
        raise JobError("", "the line has bytes that are not UTF-8, which a job file cannot hold.")
    return "".join(
        yaml.safe_dump(
            {key: value},
            default_flow_style=None if isinstance(value, list) and key != "programs" else False,
            sort_keys=False,
            allow_unicode=True,
            width=float("inf"),
        )
        for key, value in _tidy(data).items()
    )
