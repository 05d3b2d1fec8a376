"""Python's stacks: from py-spy where that is allowed, from the guard, or from a crash's dump."""

from __future__ import annotations

import json
import linecache
import logging
import os
import re
import signal
import socket
import struct
import threading
import time
from dataclasses import replace
from itertools import takewhile
from typing import Any, Iterable, NamedTuple, Sequence

from rankguard.agent.host import processes, tools
from rankguard.wire.conventions import tracebacks
from rankguard.wire.conventions.sources import is_user_file, line_of_program, short_path
from rankguard.wire.encoding import codec
from rankguard.wire.encoding.frozen import frozen
from rankguard.wire.host.evidence import Thread
from rankguard.wire.rank import stack_dump
from rankguard.wire.rank.report import Exit, Frame
from rankguard.wire.rank.threads import Threads

_PY_SPY_DEADLINE_S = 0.6
_GUARD_DEADLINE_S = 0.4
_FORCED_DEADLINE_S = 0.3
_MAX_FRAMES = 60
_GUARD = "/rankguard/guard/"  # Its wrappers would only clutter the user's stacks.
_DUMPED_THREAD = re.compile(r"(?:Current t|T)hread 0x[0-9a-f]+(?: <(\d+)> (.*))?")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_DEBUGGER_FRAME = re.compile(r"#\d+\s+(?:0x[0-9a-f]+ (?:in )?)?([^\n]*)")
_PUTS = re.compile(r"\.(put|put_nowait|send)\(")
_MOST_SOURCE_CHARS = 200
_CREDENTIALS = struct.Struct("iII")
_TITLES: dict[int, str] = {
    signal.SIGSEGV: "Segmentation fault",
    signal.SIGABRT: "Aborted",
    signal.SIGBUS: "Bus error",
    signal.SIGFPE: "Floating.point exception",
    signal.SIGILL: "Illegal instruction",
}

_forcing: dict[str, threading.Lock] = {}

_log = logging.getLogger(__name__)


@frozen
class Inspected:
    pid: int
    roots: Sequence[str] = ()  # The user's files are named relative to these.
    path: str = ""  # faulthandler writes to this file.
    is_rank: bool = True  # If no line is the user's, those of the installed program stand in.

    def frame(self, file: str, line: int, function: str, is_own: bool = False) -> Frame:
        if not (is_own or is_user_file(file)):
            return Frame(short_path(file, ()), line, function)
        source = "".join(self._lines(file)[line - 1 : line]).strip()[:_MOST_SOURCE_CHARS]
        return Frame(short_path(file, self.roots), line, function, source, own=True)

    def thread(self, name: str, main: bool, calls: Iterable[tuple[str, int, str]]) -> Thread:
        """`calls` has each frame's file, line and function, innermost first."""
        frames: list[Frame] = []
        feeds, calls, stand_in = False, list(calls), None
        if main and self.is_rank and not any(is_user_file(call[0]) for call in calls):
            stand_in = line_of_program([call[0] for call in calls])
        for at, (file, line, function) in enumerate(calls):
            is_deep = len(frames) >= _MAX_FRAMES
            if is_deep and any(frame.own for frame in frames):
                break
            # However deep a library goes, the user's line is kept.
            if _GUARD not in file and (not is_deep or is_user_file(file) or at == stand_in):
                frames.append(self.frame(file, line, function, at == stand_in))
                feeds = feeds or (frames[-1].own and _feeds(self._lines(file), line))
            if file.endswith("/multiprocessing/process.py") and function.endswith("_bootstrap"):
                break  # The rest is what its parent was doing when it forked.
        return Thread(name, main, frames=tuple(frames), feeds=feeds)

    def _lines(self, file: str) -> list[str]:
        """A process in a container has files of its own. One that has ended leaves only ours."""
        path = f"/proc/{self.pid}/root{file}" if file[:1] == "/" else f"/proc/{self.pid}/cwd/{file}"
        return linecache.getlines(path) or (linecache.getlines(file) if file[:1] == "/" else [])


def is_python(pid: int) -> bool:
    program = os.path.basename(processes.link(f"/proc/{pid}/exe"))
    if not program:
        return True  # It costs little to try.
    return "python" in program or b"/libpython" in processes.read(f"/proc/{pid}/maps")


def frame_at(place: str, roots: Sequence[str]) -> Frame | None:
    """`place` is `file:line`, as the guard writes it. None unless that is a line of the user's."""
    file, _, line = place.rpartition(":")
    if not (line.isdecimal() and is_user_file(file)):
        return None
    sources = (linecache.getline(os.path.join(root, file), int(line)) for root in roots if root)
    source = next(filter(None, sources), "").strip()[:_MOST_SOURCE_CHARS]
    return Frame(file, int(line), source=source, own=True)


def _feeds(lines: Sequence[str], line: int) -> bool:
    """Whether the function around `line` puts into a queue or a pipe."""
    depth = None
    for start in reversed(range(min(line, len(lines)))):
        text = lines[start].lstrip()
        indent = len(lines[start]) - len(text)
        if text and not text.startswith(("#", ")")) and (depth is None or indent < depth):
            depth = indent
            if text.startswith("def "):
                break
    else:
        return False
    outside = re.compile(rf"\s{{0,{depth}}}[^\s#)]")
    body = takewhile(lambda each: not outside.match(each), lines[start + 1 :])
    return any(map(_PUTS.search, body))


def python_stacks(
    target: Inspected, py_spy: str | None, extra_s: float = 0, doomed: bool = False
) -> tuple[str, tuple[Thread, ...]]:
    """How the stacks were taken, and the stacks. Only a doomed process is sent a signal."""
    linecache.clearcache()
    if py_spy is not None:
        threads = from_py_spy(target, py_spy, _PY_SPY_DEADLINE_S + extra_s)
        if threads:
            return "py-spy", threads
    found = processes.stat(target.pid)
    if found is not None and found.state in "Tt":
        return "none: only py-spy can read a stopped process", ()
    threads = from_guard(target, _GUARD_DEADLINE_S)
    if threads:
        return "guard", threads
    if doomed:
        # A rank and its children write to one file.
        with _forcing.setdefault(target.path, threading.Lock()):
            threads = parse_dump(_force(target), target)
    if threads:
        return "faulthandler", threads
    why = "did not answer" if processes.is_alive(target.pid) else "has ended"
    return f"none: the process {why}", ()


class MainThread(NamedTuple):
    place: str  # This is its stack, as text that is only good for comparing.
    handles: Sequence[str]


def main_thread(pid: int, timeout_s: float) -> MainThread | None:
    text = _ask_guard(pid, timeout_s, may_be_gone=True)
    dump, found, handles = text.rpartition(stack_dump.HANDLES)
    lines = f"\n{dump}".rpartition("\nThread 0x")[2].splitlines()
    # The guard's own frames change while it polls for the peers.
    place = "\n".join(line for line in lines if _GUARD not in line)
    return MainThread(place, handles.split()) if found else None


def from_guard(target: Inspected, timeout_s: float) -> tuple[Thread, ...]:
    return parse_dump(_ask_guard(target.pid, timeout_s), target)


def threads_of(pid: int, timeout_s: float) -> Threads | None:
    first = _ask_guard(pid, timeout_s, may_be_gone=True).partition("\n")[0]
    _, found, described = first.partition(stack_dump.THREADS)
    return codec.loads(Threads, described) if found and described.endswith("}") else None


def python_threads(pid: int, timeout_s: float) -> frozenset[int] | None:
    """The kernel's ids of the threads that are in Python code. None if they cannot all be had."""
    headers = map(_DUMPED_THREAD.match, _ask_guard(pid, timeout_s).splitlines())
    ids = frozenset(int(header[1]) for header in headers if header)
    return ids if ids and 0 not in ids else None


def _dump(pid: int, py_spy: str, flag: str, timeout_s: float) -> list[Any]:
    ran = tools.run([py_spy, "dump", "--json", flag, "--pid", str(pid)], timeout_s)
    try:
        return list(json.loads(ran.out))
    except ValueError:
        _log.debug("py-spy read nothing from %d (status %s): %.200s", pid, ran.status, ran.err)
        return []


def from_py_spy(target: Inspected, py_spy: str, timeout_s: float) -> tuple[Thread, ...]:
    # Non-blocking never pauses the rank, and is the only mode that works on a stopped one.
    dumped = [t for t in _dump(target.pid, py_spy, "--nonblocking", timeout_s) if t["frames"]]
    return tuple(
        target.thread(
            thread.get("thread_name") or "",
            len(dumped) == 1
            or thread.get("thread_name") == "MainThread"
            or thread.get("os_thread_id") == target.pid,
            ((frame["filename"], frame["line"], frame["name"]) for frame in thread["frames"]),
        )
        for thread in dumped
    )


def _ask_guard(pid: int, timeout_s: float, may_be_gone: bool = False) -> str:
    """Empty if the process has no guard, or never gives up the GIL."""
    try:
        with socket.socket(socket.AF_UNIX) as guard:
            guard.settimeout(timeout_s)
            guard.connect(stack_dump.address(pid))
            peer = guard.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[0] != pid:  # Anyone can take an abstract name.
                return ""
            return b"".join(iter(lambda: guard.recv(1 << 16), b"")).decode(errors="replace")
    except OSError as error:
        if not may_be_gone:
            _log.debug("the guard in %d did not answer: %r", pid, error)
        return ""


def _open_in(target: Inspected) -> str | None:
    """A path to the file that faulthandler writes to, even if that has been deleted."""
    real, files = os.path.realpath(target.path), processes.open_files(target.pid)
    found = (link for link, path in files.items() if path in (real, f"{real} (deleted)"))
    # If the script has closed it, the stacks could land in a file of the script's own.
    return next(found, None if files else target.path)


def _force(target: Inspected) -> str:
    path = _open_in(target)
    # Without a handler, the signal would kill the process.
    if path is None or not processes.handles(target.pid, stack_dump.FORCEFUL_SIGNAL):
        return ""
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(0, os.SEEK_END)
            processes.send(target.pid, stack_dump.FORCEFUL_SIGNAL)
            deadline, text, is_whole = time.monotonic() + _FORCED_DEADLINE_S, b"", False
            while not is_whole and time.monotonic() < deadline:
                time.sleep(0.02)
                # Its handler blocks the signal. On a crowded host it may pause in mid-dump.
                is_writing = processes.blocks(target.pid, stack_dump.FORCEFUL_SIGNAL)
                text += (more := file.read())
                is_whole = bool(text) and not (more or is_writing)
    except OSError as error:
        _log.debug("cannot read the stacks of %d: %r", target.pid, error)
        return ""
    return text.decode(errors="replace")


def parse_dump(text: str, target: Inspected) -> tuple[Thread, ...]:
    """Reads faulthandler's layout, in which the main thread comes last."""
    dumped: list[tuple[str, list[tuple[str, int, str]]]] = []
    for line in text.splitlines():
        header, frame = _DUMPED_THREAD.match(line), _DUMPED_FRAME.match(line)
        if header:
            dumped.append((header[2] or "", []))
        elif frame and dumped:
            dumped[-1][1].append((frame[1], int(frame[2]), frame[3]))
    threads = [target.thread(name, False, calls) for name, calls in dumped]
    if threads:
        threads[-1] = replace(threads[-1], main=True)
    return tuple(thread for thread in threads if thread.frames)


def native_frames(pid: int, thread: int, py_spy: str | None, timeout_s: float) -> tuple[Frame, ...]:
    """One thread's C frames. This pauses it, so it is only for a job that is being stopped."""
    deadline = time.monotonic() + timeout_s
    if py_spy is not None and thread == pid:
        for dumped in _dump(pid, py_spy, "--native", timeout_s):
            if dumped.get("os_thread_id") == thread:
                return tuple(
                    Frame(os.path.basename(frame["filename"]), function=frame["name"])
                    for frame in dumped["frames"][:12]
                )
    # py-spy shows only threads that run Python.
    gdb = tools.find("gdb")
    if gdb is None or time.monotonic() >= deadline:
        return ()
    argv = [gdb, "-nx", "-batch", "-readnever", "-iex", "set auto-load off"]
    argv += ["-iex", "set libthread-db-search-path /dev/null", "-p", str(thread), "-ex", "bt 12"]
    ran = tools.run(argv, deadline - time.monotonic(), env={"DEBUGINFOD_URLS": ""})
    return tuple(Frame(function=text[:160]) for text in _DEBUGGER_FRAME.findall(ran.out))


def _raised_at(stderr: str, roots: Sequence[str]) -> tuple[Frame, ...]:
    """The guard does not report an exception that comes before the rank joins the world."""
    found = tracebacks.origin(stderr)
    frame = frame_at(f"{short_path(found.file, roots)}:{found.line}", roots)
    return (frame,) if found.error and found.file and frame else ()


def fatal_signal(path: str) -> int:
    """The signal on which faulthandler has written to `path`, or 0."""
    text = processes.text(path)
    return next((int(n) for n, title in _TITLES.items() if re.search(f"error: {title}", text)), 0)


def last_frames(ended: Exit, path: str, roots: Sequence[str]) -> tuple[Frame, ...]:
    """The stack of the thread at fault, or the main thread's if that one ran no Python."""
    title = _TITLES.get(ended.signal or ended.code - 128)  # A shell adds 128.
    if title is None:
        return () if ended.signal else _raised_at(ended.stderr, roots)
    # A script that turns faulthandler on for itself has it write to stderr.
    for text in (ended.stderr, processes.text(path)):
        _, *dumps = re.split(f"Fatal Python error: {title}\n", text)
        if dumps:
            target = Inspected(0, roots)
            current = "".join(dumps[-1].partition("Current thread ")[1:]).partition("\n\n")[0]
            threads = parse_dump(current, target) or parse_dump(dumps[-1], target)
            return threads[-1].frames if threads else ()
    return ()
