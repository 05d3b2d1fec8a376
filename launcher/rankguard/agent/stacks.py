"""Takes a process's stacks: with py-spy where that is allowed, else by asking the guard."""

from __future__ import annotations

import json
import linecache
import os
import re
import time
from typing import Any, Dict, List

from rankguard.agent import processes, tools
from rankguard.wire import terms
from rankguard.wire.sources import is_user_file, short_path

Threads = List[Dict[str, Any]]

_PY_SPY_DEADLINE_S = 0.6
_ANSWER_DEADLINES_S = ((terms.GENTLE_SIGNAL, 0.12), (terms.FORCEFUL_SIGNAL, 0.3))
_MAX_FRAMES = 60
_GUARD = "/rankguard/guard/"  # its wrappers would only clutter the user's stacks
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_DEBUGGER_FRAME = re.compile(r"#\d+\s+(?:0x[0-9a-f]+ (?:in )?)?([^\n]*)")


def _frame(pid: int, file: str, line: int, function: str, roots: list[str]) -> dict[str, Any]:
    own = is_user_file(file)
    source = ""
    if own:
        source = linecache.getline(os.path.join(f"/proc/{pid}/cwd", file), line).strip()[:200]
    shown = short_path(file, roots) if own else file.rpartition("-packages/")[2]
    return {"file": shown, "line": line, "function": function, "source": source, "own": own}


def python_stacks(
    pid: int, py_spy: str | None, path: str, roots: list[str], extra_s: float = 0
) -> tuple[str, Threads]:
    """How the stacks were taken, and the stacks."""
    linecache.clearcache()
    if py_spy is not None:
        threads = _from_py_spy(pid, py_spy, roots, _PY_SPY_DEADLINE_S + extra_s)
        if threads:
            return "py-spy", threads
    found = processes.stat(pid)
    if found is not None and found.state in "Tt":
        return "none: only py-spy can read a stopped process", []
    threads = _from_guard(pid, path, roots)
    return ("faulthandler", threads) if threads else ("none: the process did not answer", [])


def _dump(pid: int, py_spy: str, flag: str, timeout_s: float) -> list[Any]:
    ran = tools.run([py_spy, "dump", "--json", flag, "--pid", str(pid)], timeout_s)
    try:
        return list(json.loads(ran.out))
    except ValueError:
        return []


def _from_py_spy(pid: int, py_spy: str, roots: list[str], timeout_s: float) -> Threads:
    # Non-blocking never pauses the rank, and is the only mode that works on a stopped one.
    dumped = _dump(pid, py_spy, "--nonblocking", timeout_s)
    threads = [
        {
            "name": thread.get("thread_name") or "",
            "main": thread.get("thread_name") == "MainThread" or thread.get("os_thread_id") == pid,
            "frames": [
                _frame(pid, frame["filename"], frame["line"], frame["name"], roots)
                for frame in thread["frames"][:_MAX_FRAMES]
                if not frame["filename"].startswith(_GUARD)
            ],
        }
        for thread in dumped
    ]
    if len(threads) == 1:
        threads[0]["main"] = True
    return threads if any(thread["frames"] for thread in threads) else []


def _from_guard(pid: int, path: str, roots: list[str]) -> Threads:
    for number, deadline_s in _ANSWER_DEADLINES_S:
        # Without a handler, the signal would kill the process.
        if not processes.handles(pid, number):
            return []
        os.truncate(path, 0)
        processes.send(pid, number)
        deadline, text = time.monotonic() + deadline_s, b""
        while time.monotonic() < deadline:
            time.sleep(0.02)
            earlier, text = text, processes.read(path)
            if text and text == earlier:
                break
        if text:
            return parse_dump(text.decode(errors="replace"), pid, roots)
    return []


def parse_dump(text: str, pid: int, roots: list[str]) -> Threads:
    """Reads faulthandler's format, in which the main thread comes last."""
    threads: dict[str, dict[str, Any]] = {}
    frames: list[dict[str, Any]] = []
    for line in text.splitlines():
        header, match = re.search(r"hread (0x[0-9a-f]+)", line), _DUMPED_FRAME.match(line)
        if match and len(frames) < _MAX_FRAMES and not match[1].startswith(_GUARD):
            frames.append(_frame(pid, match[1], int(match[2]), match[3], roots))
        elif header and not match:
            # The gentle signal may be answered late, which gives each thread twice.
            frames = []
            threads[header[1]] = {"frames": frames}
    result = list(threads.values())
    if result:
        result[-1]["main"] = True
    return result


def native_frames(pid: int, thread: int, py_spy: str | None, timeout_s: float) -> Threads:
    """One thread's C frames. This pauses it, so it is only for a job that is being stopped."""
    deadline = time.monotonic() + timeout_s
    if py_spy is not None and thread == pid:
        for dumped in _dump(pid, py_spy, "--native", timeout_s):
            if dumped.get("os_thread_id") == thread:
                return [
                    {"file": os.path.basename(frame["filename"]), "function": frame["name"]}
                    for frame in dumped["frames"][:12]
                ]
    # py-spy shows only threads that run Python.
    gdb = tools.find("gdb")
    if gdb is None or time.monotonic() >= deadline:
        return []
    argv = [
        gdb,
        "-nx",
        "-batch",
        "-readnever",
        "-iex",
        "set auto-load off",
        "-iex",
        "set libthread-db-search-path /dev/null",
        "-p",
        str(thread),
        "-ex",
        "bt 12",
    ]
    ran = tools.run(argv, deadline - time.monotonic(), env={"DEBUGINFOD_URLS": ""})
    return [{"function": text[:160]} for text in _DEBUGGER_FRAME.findall(ran.out)]
