"""Taking stacks from real processes that have the guard's part installed, and no py-spy."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from rankguard.agent.activity.signs import Activity
from rankguard.agent.evidence import gathering
from rankguard.agent.host import processes, tools
from rankguard.agent.host.processes import ProcessTable
from rankguard.agent.stacks import reading
from rankguard.diagnosis.evidence.inputs import awaited_input
from testbed.hosts import wait_for

INSTALL = "from rankguard.guard.interpreter import stack_access; stack_access.install('stacks')\n"
HOLDS_THE_GIL = (
    "import ctypes, sys; libc = ctypes.PyDLL(None); sys.setswitchinterval(60); "
    "libc.write(1, b'\\n', 1); libc.poll(None, 0, 60000)"
)


@pytest.fixture
def started(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "find", lambda *_: None)
    # An answer that will come is waited for, however loaded the machine is.
    for name in ("_DEADLINE_S", "_GUARD_ANSWERS_S", "_CHILDREN_START_WITHIN_S"):
        monkeypatch.setattr(gathering, name, 30)
    for name in ("_GUARD_DEADLINE_S", "_FORCED_DEADLINE_S"):
        monkeypatch.setattr(reading, name, 30)

    @contextmanager
    def start(code):
        (tmp_path / "job.py").write_text(INSTALL + code)
        argv = [sys.executable, "-u", "job.py"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(argv, cwd=tmp_path, text=True, **pipes) as process:
            try:
                assert process.stdout.readline(), process.stderr.read()
                rank = SimpleNamespace(
                    number=0,
                    pid=process.pid,
                    roots=[str(tmp_path)],
                    stacks_path=str(tmp_path / "stacks"),
                    activity=Activity(),
                    polling_threads=[],
                    places=["job.py:2", "gone.py:1", "<string>:1"],
                    is_unguarded=False,
                    descendants=lambda pid: ProcessTable().below(pid, True),
                )
                yield process, lambda doomed: gathering.gather([rank], "", 0, 0, doomed).ranks[0]
            finally:
                process.send_signal(signal.SIGSTOP)  # Or a pool would replace its workers.
                for pid in ProcessTable().below(process.pid, True):
                    os.kill(pid, signal.SIGKILL)
                process.kill()

    return start


@pytest.fixture
def no_answer_comes(started, monkeypatch):
    monkeypatch.setattr(reading, "_GUARD_DEADLINE_S", 0.05)


def wait_until_asleep(pid):
    def threads():
        tree = [pid, *ProcessTable().below(pid, True)]
        pairs = [(each, t) for each in tree for t in processes.numbered(f"/proc/{each}/task")]
        return {(processes.stat(*pair).state, pair, processes.sleeps(*pair)) for pair in pairs}

    wait_for(lambda: (now := threads()) == threads() and {t[0] for t in now} == {"S"}, "its wait")


def main_line(found):
    (main,) = [thread for thread in found.threads if thread.main]
    return main.frames[0].file, main.frames[0].line


@pytest.mark.slow
def test_native_wait_is_not_interrupted_and_busy_threads_survive(started):
    code = (
        "import ctypes, threading\n"
        "def deep(n): return n and deep(n - 1)\n"
        "def work():\n    while True: deep(50)\n"
        "for _ in range(2): threading.Thread(target=work, name='worker', daemon=True).start()\n"
        "stdin = (ctypes.c_int * 2)(0, 1); print(); print(ctypes.CDLL(None).poll(stdin, 1, 60000))"
    )
    with started(code) as (process, look):
        for _ in range(30):
            reading.python_stacks(reading.Inspected(process.pid), None)
        found = look(doomed=False)
        assert (found.method, main_line(found)) == ("guard", ("job.py", 7))
        assert [thread.name for thread in found.threads] == ["worker", "worker", "MainThread"]
        assert all(thread.runs_python for thread in found.spinning)
        assert [(frame.file, frame.source) for frame in found.sources] == [
            ("gone.py", ""),
            ("job.py", "import ctypes, threading"),
        ]
        assert process.communicate("go\n", timeout=30) == ("1\n", "")
        assert process.returncode == 0


@pytest.mark.parametrize("reaped", [False, True], ids=["file kept", "file deleted"])
@pytest.mark.usefixtures("no_answer_comes")
def test_holder_of_the_gil_is_signalled_only_once_it_is_doomed(started, tmp_path, reaped):
    with started(HOLDS_THE_GIL) as (process, look):
        if reaped:
            (tmp_path / "stacks").unlink()
        assert look(doomed=False).method == "none: the process did not answer"
        assert process.poll() is None
        found = look(doomed=True)
        assert (found.method, main_line(found)) == ("faulthandler", ("job.py", 2))


@pytest.mark.usefixtures("no_answer_comes")
def test_process_that_has_ended_is_not_said_to_keep_silent(started):
    with started(HOLDS_THE_GIL) as (process, look):
        process.kill()
        process.wait()
        assert look(doomed=True).method == "none: the process has ended"


def test_guard_answers_after_its_files_are_deleted(started, tmp_path):
    with started("print(); input()") as (_, look):
        (tmp_path / "stacks").unlink()
        assert main_line(look(doomed=False)) == ("job.py", 2)


def test_script_sees_no_thread_handler_or_warning_and_keeps_its_signals(started):
    code = """
import gc, os, signal, sys, threading, warnings
warnings.simplefilter("error")
print(); input()
while len(sys._current_frames()) > 1:  # Its thread has a frame until it has finished answering.
    os.sched_yield()
assert threading.active_count() == len(sys._current_frames()) == 1 and gc.isenabled()
assert [n for n in signal.valid_signals() if callable(signal.getsignal(n))] == [signal.SIGINT]
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1)
assert signal.sigtimedwait([signal.SIGUSR1], 30)
if os.fork() == 0:
    sys.exit()
print(os.wait()[1])
"""
    with started(code) as (process, look):
        assert look(doomed=False).method == "guard"
        assert process.communicate("\n", timeout=30) == ("0\n", "")


@pytest.mark.usefixtures("no_answer_comes")
def test_script_that_reuses_our_descriptors_keeps_its_files(started, tmp_path):
    code = (
        "import os; os.closerange(3, 99); mine = [open(f'own-{n}', 'w') for n in range(4)]\n"
        "print(); input(); [(file.write('mine'), file.close()) for file in mine]"
    )
    with started(code) as (process, look):
        look(doomed=True)
        assert process.communicate("\n", timeout=30) == ("", "")
    assert [path.read_text() for path in tmp_path.glob("own-*")] == ["mine"] * 4


def test_process_that_has_gone_gives_no_stacks_and_no_error(started):
    with started("print()") as (process, look):
        process.wait(30)
        assert (look(doomed=True).threads, os.path.exists(f"/proc/{process.pid}")) == ((), False)


IDLE = (
    "import queue, threading, time, multiprocessing as m, concurrent.futures as f\n"
    "def upload():\n    time.sleep(60)\n"
    "threading.Thread(target=upload, daemon=True).start()\n"
    "def load(_=0):\n    print(flush=True); time.sleep(60)\n"
    "def feed(batches):\n    while True:\n        batches.put(load())\n"
)


@pytest.mark.parametrize(
    ("step", "in_child"),
    [
        ("m.get_context('fork').Pool(2).apply(load)", True),
        ("f.ThreadPoolExecutor().submit(load).result()", False),
        ("q = queue.Queue(); threading.Thread(target=feed, args=[q]).start(); q.get()", False),
        (
            "q = m.Queue(); m.get_context('fork').Process(None, feed, '', [q]).start(); q.get()",
            True,
        ),
    ],
    ids=["pool", "executor", "queue", "process"],
)
def test_step_is_followed_to_its_loader_past_an_idle_thread(started, step, in_child):
    with started(IDLE + step) as (process, look):
        wait_until_asleep(process.pid)
        awaited = awaited_input(look(doomed=True))
        assert (awaited.frame.line, awaited.child is not None) == (7, in_child)


def test_idle_thread_is_not_taken_for_the_feeder_of_a_queue(started):
    with started(IDLE + "print(); queue.Queue().get()") as (process, look):
        wait_until_asleep(process.pid)
        awaited = awaited_input(look(doomed=False))
        assert (awaited.frame.line, awaited.has_maker) == (11, False)


def test_users_line_is_kept_under_any_depth_of_library_frames():
    calls = [("/env/site-packages/deep.py", 1, "f")] * 150 + [("job.py", 7, "main")] * 2
    frames = reading.Inspected(0).thread("", True, calls).frames
    assert (len(frames), frames[-1].line, frames[-1].own) == (61, 7, True)
