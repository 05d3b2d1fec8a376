"""Faults and healthy oddities in mpi4py jobs, on real ranks."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from rankguard.agent.stacks.reading import native_frames
from support import blamed, line, need, python_of, soak, system_mpi, was_fully_guarded
from testbed.hosts import wait_for
from testbed.lab import BIN

SCRIPT = "mpi_faults.py"
QUICK = {"warn_after": "0.24s", "stop_after": "4.8s"}
SPIN_NATIVELY = """
import ctypes, time
libc, lock, thread = ctypes.CDLL(None), ctypes.pointer(ctypes.c_int()), ctypes.c_ulong()
libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)
libc.pthread_create(ctypes.byref(thread), None, libc.pthread_spin_lock, lock)
print("spinning"), time.sleep(99)
"""
WAITS = {"collective": "2s"}


@pytest.mark.parametrize(
    ("lab", "fault", "timeouts", "status", "kind", "mark", "words"),
    [
        ("remote", "raise", {}, 1, "crash", "raise", "raised ValueError: bad record"),
        ("remote", "SIGKILL", {}, 1, "killed", None, "SIGKILL"),
        ("remote", "exit_0", {}, 4, "early_exit", "exit_0", "waited for it in comm.allreduce"),
        ("remote", "sleep", WAITS, 4, "hang", "sleep", "asleep"),
        ("local", "exit_7", {}, 1, "crash", "exit_7", "status 7"),
        ("local", "raise_exit", {}, 1, "crash", None, "status 7"),
        ("local", "abort", {}, 1, "crash", "abort", "Abort(5)"),
        ("local", "barrier", {}, 4, "collective_mismatch", "barrier", "called comm.Barrier"),
        ("local", "SIGSTOP", WAITS, 4, "frozen", "signal", "stopped"),
        # On one host MPI lets this broadcast through, and nothing blocks.
        soak("remote", "broadcast", {}, 4, "collective_mismatch", "broadcast", "bcast with root 1"),
        soak("remote", "SIGSEGV", {}, 1, "killed", None, "SIGSEGV"),
        soak("remote", "gil", WAITS, 4, "hang", "gil", "busy"),
    ],
)
@pytest.mark.slow
def test_fault_is_pinned_on_its_rank_host_step_and_line(
    request, lab, fault, timeouts, status, kind, mark, words
):
    outcome = request.getfixturevalue(lab).run(f"python {SCRIPT} {fault}", timeouts=timeouts)
    verdict, host = outcome.verdict, "n2" if lab == "remote" else "localhost"
    assert (*blamed(outcome), verdict["hosts"]) == (status, kind, [1], [host]), outcome
    assert (verdict["step"], verdict["round"]) == (None, 10)
    assert mark is None or verdict["where"] == line(SCRIPT, mark)
    assert words in outcome.err
    assert verdict["advice"]
    assert "out of memory" not in outcome.err


@pytest.mark.parametrize("mpi", ["Open MPI 4", "MPICH"])
@pytest.mark.parametrize(("fault", "kind"), [("SIGKILL", "killed"), ("exit_0", "early_exit")])
@pytest.mark.soak
def test_other_mpis_give_the_same_verdicts(remote, mpi, fault, kind):
    keys = {"python": python_of("mpich")} if mpi == "MPICH" else system_mpi()
    assert blamed(remote.run(f"python {SCRIPT} {fault}", **keys))[1:] == (kind, [1])


@pytest.mark.parametrize(
    ("fault", "timeouts", "kind", "ranks"),
    [
        ("late", {"start": "12s"}, "start_timeout", [1]),
        ("import_error", {}, "crash", [1]),
        ("exit_hang", {"exit": "3s"}, "exit_hang", [1]),
        ("all_block", {"step": "2s"}, "hang", [0, 1]),
    ],
)
def test_fault_outside_the_collectives_is_found(local, fault, timeouts, kind, ranks):
    outcome = local.run(f"python {SCRIPT} {fault}", ranks=2, timeouts=timeouts)
    assert (*blamed(outcome)[1:], outcome.verdict["where"]) == (kind, ranks, line(SCRIPT, fault))
    assert ("singles no rank out" in outcome.err) == (len(ranks) == 2)


def test_thread_that_has_ended_does_not_hide_a_mismatch(local):
    code = (
        "import threading; from mpi4py import MPI; comm = MPI.COMM_WORLD\n"
        "side = threading.Thread(target=comm.Dup().Barrier); side.start(); side.join()\n"
        "comm.allgather(1) if comm.rank == 1 else comm.allreduce(1)"
    )
    assert blamed(local.run(["python", "-c", code])) == (4, "collective_mismatch", [1])


def test_rank_that_exits_before_joining_is_blamed(local):
    assert blamed(local.run(f"python {SCRIPT} never_joins", ranks=2)) == (4, "early_exit", [1])


def test_exception_that_cannot_be_printed_is_still_a_crash(local):
    code = (
        "from mpi4py import MPI\nclass Odd(Exception): __str__ = None\n"
        "if MPI.COMM_WORLD.rank == 1: raise Odd\nMPI.COMM_WORLD.Barrier()"
    )
    assert blamed(local.run(["python", "-c", code], ranks=2)) == (1, "crash", [1])


def test_traceback_is_shown_once_and_logged_for_each_rank(local):
    outcome = local.run(f"python {SCRIPT} all_raise")
    assert blamed(outcome) == (1, "crash", [0, 1, 2])
    assert (outcome.out + outcome.err).count("Traceback") == 1
    assert all("KeyError" in log.read_text() for log in outcome.run_dir.glob("logs/rank-*"))


def test_unusual_but_correct_mpi_is_left_alone(local):
    outcome = local.run("python mpi_healthy.py")
    assert (outcome.status, outcome.out.count("total at exit 3")) == (0, 3), outcome
    assert was_fully_guarded(outcome), outcome


def test_final_export_is_not_an_exit_hang(local):
    assert local.run(f"python {SCRIPT} export", ranks=2, timeouts={"exit": "5s"}).status == 0


@pytest.mark.soak
def test_auto_only_warns_while_a_rank_works(local):
    outcome = local.run(f"python {SCRIPT} long_work", ranks=2, timeouts=QUICK)
    assert outcome.status == 0, outcome
    assert re.search(r"warning: Rank 1 .* stalled at round 10", outcome.err)


def test_auto_waits_out_a_slow_first_step_and_the_loss_is_not_read(local):
    outcome = local.run("python loops.py slow_start", ranks=2, timeouts=QUICK)
    assert (outcome.status, "stalled at step 0" in outcome.err) == (0, True), outcome


def test_auto_warns_with_stacks_then_stops_a_job_with_no_sign_of_life(local):
    outcome = local.run(f"python {SCRIPT} sleep", ranks=2, timeouts=QUICK)
    assert blamed(outcome) == (4, "hang", [1])
    assert "time.sleep(3600)" in outcome.err.rpartition("The job keeps running")[0]


@pytest.mark.soak
def test_straggler_is_named_and_the_job_goes_on(local):
    job = local.start(f"python {SCRIPT} straggle", timeouts={"warn_after": "6s"})
    job.wait_to_print("straggler: rank 1 on")
    (local.work / "finish").touch()
    assert job.finish().status == 0


def test_evidence_holds_merged_stacks_spinning_threads_collectives_and_gpus(local):
    (local.work / "nvidia-smi").write_text("#!/bin/sh\necho '0, NVIDIA A100, 100 %, 9 MiB'\n")
    (local.work / "nvidia-smi").chmod(0o755)
    local.env["PATH"] = f"{local.work}:{local.env['PATH']}"
    outcome = local.run(f"python {SCRIPT} gil", timeouts=WAITS)
    assert (*blamed(outcome), outcome.verdict["where"]) == (4, "hang", [1], line(SCRIPT, "gil"))
    assert "busy" in outcome.err
    record = json.loads((outcome.run_dir / "attempt-1/stacks.json").read_text())
    assert [stack["ranks"] for stack in record["stacks"]] == [[1], [0, 2]]
    culprit = record["processes"][1]
    assert (culprit["state"], culprit["memory_mb"] > 5) == ("R", True)
    assert culprit["collectives"][-1]["where"] == line(SCRIPT, "allreduce")
    assert culprit["spinning"][0]["main"]
    assert record["gpus"] == {"localhost": ["0, NVIDIA A100, 100 %, 9 MiB"]}


def test_rank_that_spins_on_a_crowded_core_is_not_called_asleep(local):
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    # Each has an eighth of the core. The deadline counts from the step, however slow the start.
    code = (
        "import os, rankguard\nif all([os.fork() for _ in range(3)]): rankguard.step()\n"
        "while True: pass"
    )
    outcome = local.run([*one_core, "python", "-c", code], ranks=1, timeouts={"step": "2s"})
    (process,) = json.loads((outcome.run_dir / "attempt-1/stacks.json").read_text())["processes"]
    assert [thread["main"] for thread in process["spinning"]] == [True]
    assert "Rank 0 is busy" in outcome.err, outcome


def test_ranks_that_far_outnumber_the_cores_sleep_while_they_wait(local):
    code = (
        "import resource, time; from mpi4py import MPI\n"
        "sleeps = lambda: resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw\n"
        "before = sleeps(); time.sleep(2 * (MPI.COMM_WORLD.rank == 0)); MPI.COMM_WORLD.Barrier()\n"
        "print('slept', sleeps() - before)"
    )
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    outcome = local.spawn(
        [*one_core, "rankguard", "run", "-np", "5", "python", "-c", code]
    ).finish()
    assert max(map(int, re.findall(r"slept (\d+)", outcome.out))) > 20, outcome


def test_culprit_is_asked_again_when_its_stacks_did_not_come(local):
    need(os.geteuid() == 0, "this needs the right to trace")
    (local.work / "python").symlink_to(os.path.realpath(sys.executable))
    too_slow_at_first = local.work / "py-spy"
    too_slow_at_first.write_text(f'#!/bin/sh\nsleep 0.7\nexec {BIN}/py-spy "$@"\n')
    too_slow_at_first.chmod(0o755)
    (local.work / "deaf.py").write_text(
        "import signal, time, rankguard\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "rankguard.step(), time.sleep(3600)\n"
    )
    keys = {"python": str(local.work / "python"), "timeouts": {"step": "2s"}}
    assert local.run("python deaf.py", ranks=1, **keys).verdict["where"] == "deaf.py:3"


def test_native_frames_of_a_thread_that_runs_no_python_are_taken(local):
    need(shutil.which("gdb") and os.geteuid() == 0, "this needs gdb, and the right to trace")
    spinner = local.spawn(["python", "-uc", SPIN_NATIVELY])
    spinner.wait_to_print("spinning")
    (thread,) = set(map(int, os.listdir(f"/proc/{spinner.pid}/task"))) - {spinner.pid}
    stat = Path(f"/proc/{spinner.pid}/task/{thread}/stat")
    wait_for(lambda: int(stat.read_text().split()[13]) > 1, "the thread to use CPU")
    frames = native_frames(spinner.pid, thread, None, timeout_s=60)
    spinner.process.kill()
    assert "pthread_spin_lock" in frames[0].function


@pytest.mark.parametrize("data", [soak("sized"), "stream"])
def test_short_rank_is_padded(local, data):
    outcome = local.run(f"python loops.py {data}", ranks=2, sync={"uneven_batches": "pad"})
    assert (outcome.status, outcome.out.count("rank 1 took [0, 1, 2, 3, 0, 1]")) == (0, 2), outcome
    assert "pad: repeated 2 batches" in outcome.err


@pytest.mark.parametrize(("data", "steps"), [soak("sized", 0), ("stream", 4)])
def test_uneven_batches_stop_the_job_with_no_restart(local, data, steps):
    outcome = local.run(f"python loops.py {data}", ranks=2, restart={"max": 1})
    assert (*blamed(outcome), len(outcome.verdicts)) == (4, "uneven_batches", [1], 1)
    assert outcome.out.count("[0] took") == outcome.verdict["step"] == steps
    assert outcome.verdict["where"] == line("loops.py", "uneven")


@pytest.mark.parametrize(
    ("variant", "rank"), [("skips_collective", 1), soak("breaks", 1), ("numbers", 2)]
)
def test_barrier_notices_a_rank_on_another_path(local, variant, rank):
    assert blamed(local.run(f"python loops.py {variant}")) == (4, "collective_mismatch", [rank])


def test_nothing_is_compared_or_read_unless_asked_and_a_barrier_spans_its_communicator(local):
    outcome = local.run("python loops.py numbers nan subgroups", sync={"barrier_every": "off"})
    assert outcome.status == 0, outcome
    assert sorted(outcome.out.splitlines()) == ["[0] steps 3", "[1] steps 3", "[2] steps 4"]


def test_first_non_finite_loss_is_named(local):
    outcome = local.run("python loops.py nan", sync={"non_finite": "stop"})
    assert (*blamed(outcome), outcome.verdict["step"]) == (4, "non_finite", [2], 5)


def test_phase_has_its_own_deadline(local):
    limits = {"collective": "5s", "phases": {"validate": "1m"}}
    patient = local.run("python loops.py phase", ranks=2, timeouts=limits)
    assert patient.status == 0, patient
    strict = local.run("python loops.py phase", ranks=2, timeouts={"phases": {"validate": "1s"}})
    assert (*blamed(strict), strict.verdict["where"]) == (4, "hang", [0], line("loops.py", "phase"))


def bare(local, *words, env=None):
    mpirun = [str(BIN / "mpirun"), "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    return local.spawn([*mpirun, "python", *words], env).finish()


def test_barrier_sleeps_while_it_waits(local):
    naps = re.search(r"rank 0 slept (\d+)", bare(local, "loops.py", "waits").out)
    assert int(naps[1]) > 20  # A wait that spins never gives up its core by itself.


def test_api_works_without_supervision(local):
    assert "GuardError: The ranks have different numbers" in bare(local, "loops.py", "sized").err
    timed_out = bare(local, "loops.py", "never_comes", env={"RANKGUARD_BARRIER_TIMEOUT_S": "1"})
    assert (timed_out.status, "waited 1 s in the step barrier" in timed_out.err) == (4, True)
    code = "import rankguard, sys; print(list(rankguard.batches('ab')), 'mpi4py' in sys.modules)"
    assert local.spawn(["python", "-c", code]).finish().out == "['a', 'b'] False\n"


@pytest.mark.parametrize(
    ("version", "words"),
    [("3.0.3", "mpi4py 3.0.3 is not watched"), ("9.0", "cannot find mpi4py.MPI._handleof")],
)
def test_rank_runs_unguarded_beside_a_version_that_the_guard_cannot_watch(local, version, words):
    for folder in ("mpi4py", f"mpi4py-{version}.dist-info"):
        (local.work / folder).mkdir()
    (local.work / "mpi4py/__init__.py").write_text("class rc: initialize = False")
    (local.work / "mpi4py/MPI.py").touch()
    code = "import mpi4py.MPI, os, time\nwhile not os.path.exists('finish'): time.sleep(0.05)"
    job = local.start(["python", "-c", code], ranks=1)
    job.wait_to_print("unguarded:")
    (local.work / "finish").touch()
    outcome = job.finish()
    assert (outcome.status, words in " ".join(outcome.err.split())) == (0, True), outcome
