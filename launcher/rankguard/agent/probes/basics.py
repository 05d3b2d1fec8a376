"""What every launch needs to know of a host."""

from __future__ import annotations

import hashlib
import os
import shutil
import socket
import sys
from typing import Any

from rankguard.agent import environment, processes
from rankguard.agent.probes import gpu, network

_LARGEST_HASHED_BYTES = 16 * 1024 * 1024


def _digest(path: str) -> str | None:
    """None if the file is missing or unreadable."""
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read(_LARGEST_HASHED_BYTES)).hexdigest()[:12]
    except IsADirectoryError:
        return "directory"
    except OSError:
        return None


def facts(
    spec: dict[str, Any], script: str | None, programs: list[str], path: str, count_gpus: bool
) -> dict[str, Any]:
    """`programs` are looked for on the PATH that a launcher's daemon would be started with."""
    directory = environment.workdir(spec)
    env = environment.environment(spec, os.environ)
    command = None
    if spec["command"]:
        word = environment.command({**spec, "setup": []}, spec["command"])[0]
        word = os.path.join(directory, word) if "/" in word else word
        command = shutil.which(word, path=env["PATH"])
    boot_id = processes.read("/proc/sys/kernel/random/boot_id").decode().strip()
    daemon_path = f"{path}:{os.environ.get('PATH', os.defpath)}"
    return {
        "hostname": socket.gethostname(),
        "kernel_id": boot_id,  # containers share their kernel's cores
        "network_id": f"{boot_id}/{os.stat('/proc/self/ns/net').st_ino}",
        "python": shutil.which(os.path.expanduser(spec["python"]), path=env["PATH"]),
        "agent_python": sys.executable,
        "workdir": os.path.isdir(directory) and os.access(directory, os.X_OK),
        "command": command,
        "script": _digest(os.path.join(directory, script)) if script else None,
        "programs": {name: shutil.which(name, path=daemon_path) for name in programs},
        "cores": len(os.sched_getaffinity(0)),
        "gpus": gpu.visible(env) if count_gpus else [],
        "rdma_ports": [p["port"] for p in gpu.infiniband() if p["state"].endswith("ACTIVE")],
        "interfaces": network.interfaces(),
        "reached_at": [*os.environ.get("SSH_CONNECTION", "").split()[2:3], ""][0],
    }


def free_ports(address: str, count: int) -> list[int]:
    sockets = [socket.socket() for _ in range(count)]
    try:
        for each in sockets:
            each.bind((address, 0))
        return [each.getsockname()[1] for each in sockets]
    finally:
        for each in sockets:
            each.close()
