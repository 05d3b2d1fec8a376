"""The code that is sent to hosts, so that they need no rankguard installed."""

from __future__ import annotations

import hashlib
import json
import time
from functools import cache
from glob import glob
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
_START = "import sys; exec(eval(sys.stdin.buffer.readline()))"
_SERVE = "arguments = boot()\nfrom rankguard.agent.serving.main import serve\nserve(*arguments)\n"
# If the job's Python is missing, another can still run the agent that reports it.
_CHOOSE_PYTHON = (
    'p=$1; shift; case $p in "~/"*) p=$HOME/${p#??};; esac; for p in "$p" python3 python; do '
    'if command -v "$p" >/dev/null; then exec "$p" "$@"; fi; done; '
    "echo rankguard-boot: no Python was found >&2"
)
CALL = "RANKGUARD_CALL"  # It has the code that makes a task's `line` to the head.
# A scheduler kills all that a task has started once the task ends. This program is the task, and
# stays for as long as any of its descendants, so that the ranks outlive an agent that is replaced.
_TASK = f"""\
import os, signal, subprocess, sys
try:
    import ctypes
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
except (ImportError, OSError):
    pass
if sys.version_info < (3, 8):
    sys.exit("rankguard-boot: Python 3.8 or later is needed, not " + sys.version.split()[0])
try:
    exec(os.environ.pop("{CALL}"))
except ImportError as error:
    sys.exit("rankguard-boot: its Python has no ssl module to encrypt the link: " + str(error))
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda *_: None)
agent = subprocess.Popen([sys.executable] + sys.argv[1:], stdin=line, stdout=line)
line.close()
try:
    while True:
        os.wait()
except ChildProcessError:
    pass
"""


@cache
def load() -> tuple[str, dict[str, str]]:
    """The code's digest, and its files by name."""
    names = ["__init__.py", "memory_file.py"]
    for package in ("wire", "guard", "agent"):
        names += glob(f"{package}/**/*.py", root_dir=_PACKAGE, recursive=True)
    sources, digest = {}, hashlib.sha256()
    for name in sorted(names):
        with open(f"{_PACKAGE}/{name}", "rb", buffering=0) as file:
            data = file.read()
        sources[f"rankguard/{name}"] = data.decode()
        digest.update(b"%s\0%s\0" % (name.encode(), data))
    sources["site/sitecustomize.py"] = sources.pop("rankguard/guard/sitecustomize.py")
    return digest.hexdigest()[:20], sources


@cache
def sources_line() -> bytes:
    """For a host that has not had this code before."""
    return f"{json.dumps(load()[1])}\n".encode()


def agent_argv(python: str, host: str, token: str, is_task: bool = False) -> list[str]:
    """`is_task` is for an agent that a scheduler starts."""
    # Agents go by the head's clock to tell which of them is the newest.
    words = ["-I", "-S", "-c", _START, str(time.monotonic_ns()), "rankguard-agent", host, token]
    task = ["-I", "-S", "-c", _TASK] if is_task else []
    return ["/bin/sh", "-c", _CHOOSE_PYTHON, "sh", python, *task, *words]


@cache
def greeting(scratch: str, token: str, lease_s: float | None) -> bytes:
    """What the agent's Python reads first: the boot code, then its order."""
    digest, sources = load()
    order = json.dumps({"scratch": scratch, "token": token, "lease_s": lease_s, "digest": digest})
    return f"{sources['rankguard/agent/boot.py'] + _SERVE!a}\n{order}\n".encode()
