"""A host's resources, clock, leftovers and storage."""

from __future__ import annotations

import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from rankguard.agent import environment, processes, tools


def _free_mb(path: str) -> float | None:
    try:
        return shutil.disk_usage(path).free / 2**20
    except OSError:
        return None


def _memory_mb(name: bytes) -> float:
    return int(processes.read("/proc/meminfo").partition(name)[2].split()[0]) / 1024


def resources(spec: dict[str, Any], scratch: str) -> dict[str, Any]:
    places = {"workdir": environment.workdir(spec), "tmp": scratch, "shm": "/dev/shm"}
    return {
        "free_mb": {name: _free_mb(path) for name, path in places.items()},
        "memory_mb": _memory_mb(b"MemTotal:"),
        "available_mb": _memory_mb(b"MemAvailable:"),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "locked_bytes": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "load": float(processes.read("/proc/loadavg").split()[0]),
        "proxies": {
            name: value if name.lower().startswith("no_") else "set"  # a URL may hold a password
            for name, value in environment.environment(spec, os.environ).items()
            if name.lower()
            in ("http_proxy", "https_proxy", "grpc_proxy", "no_proxy", "no_grpc_proxy")
            and value
        },
    }


def clock() -> float:
    return time.time()


def leftovers() -> list[dict[str, Any]]:
    """Processes of rankguard jobs whose agent is gone."""
    pids = processes.numbered("/proc")
    commands = [processes.read(f"/proc/{pid}/cmdline").split(b"\0") for pid in pids]
    supervised = {words[-2].decode() for words in commands if b"rankguard-agent" in words[:-2]}
    found = []
    for pid in pids:
        job, stat = processes.job_of(pid), processes.stat(pid)
        if job and job not in supervised and stat is not None:
            found.append({"pid": pid, "name": stat.name})
    return found


def stack_method(py_spy: str) -> str:
    program = tools.find("py-spy", py_spy)
    if program is None:
        return "absent"
    # py-spy is a sibling of this process, as it is of a rank: ptrace rules treat them alike.
    argv = [sys.executable, "-I", "-S", "-c", "print(flush=True); input()"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        assert target.stdout is not None
        target.stdout.readline()
        ran = tools.run([program, "dump", "--nonblocking", "--pid", str(target.pid)], 5)
        target.kill()
    return "py-spy" if ran.status == 0 else "denied"


def _nearest_existing(directory: str) -> str:
    """Checking must not create the checkpoint directory."""
    path = os.path.abspath(os.path.expanduser(directory))
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def leave_mark(directory: str, mark: str) -> str:
    """Empty if the directory can be written, else why not."""
    try:
        with open(os.path.join(_nearest_existing(directory), mark), "x") as file:
            file.write(mark)
    except OSError as error:
        return str(error.strerror)
    return ""


def find_marks(directory: str, prefix: str) -> list[str]:
    with suppress(OSError):
        return [
            name for name in os.listdir(_nearest_existing(directory)) if name.startswith(prefix)
        ]
    return []


def remove_mark(directory: str, mark: str) -> None:
    with suppress(OSError):
        os.unlink(os.path.join(_nearest_existing(directory), mark))
