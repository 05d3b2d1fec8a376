"""Verdicts from snapshots."""

import math
from dataclasses import replace

import pytest

from rankguard.cli.render.verdicts import verdict_text
from rankguard.diagnosis.diagnose import concern
from rankguard.diagnosis.libraries import recognize
from rankguard.diagnosis.rules import batches
from rankguard.diagnosis.rules.deadlines import hosts_holding_back
from rankguard.diagnosis.snapshot import HostState, Limits
from rankguard.guard.frameworks.mpi.traits import traits
from rankguard.runs.records import verdict_record
from rankguard.wire.host.evidence import Evidence, Thread
from rankguard.wire.kinds import CallKind, Kind
from rankguard.wire.rank.report import Call, Count, Exit, Failure, Frame
from snapshots import HOUR, asleep, blamed, crashed, diagnose, rank, snapshot, waiting
from testbed import reports


@pytest.mark.parametrize(
    "late",
    [
        asleep(quiet_s=0),
        asleep(has_stepped=False, quiet_s=0),
        asleep(stage="armed", unguarded=True),
        asleep(idle_s=1),
        asleep(call=Call(kind=CallKind.COMPUTE, first=True), quiet_s=0),
    ],
    ids=["busy", "in its first step", "unguarded", "making progress", "compiling"],
)
def test_auto_only_warns_while_the_awaited_rank_may_be_working(late):
    assert blamed(waiting(), late) is None
    assert concern(snapshot(waiting(), late)).ranks == (1,)
    assert blamed(waiting(), late, limits=Limits(collective=60)) == ("hang", [1])


def test_auto_stops_after_ten_minutes_or_five_times_the_longest_gap():
    assert blamed(waiting(590), asleep(590)) is None
    assert blamed(waiting(610), asleep(610)) == ("hang", [1])
    assert blamed(waiting(610), asleep(610), longest_gap_s=130) is None
    assert blamed(waiting(), asleep(), limits=Limits(collective=math.inf, step=math.inf)) is None


def test_load_inside_a_step_is_no_sign_of_life():
    assert blamed(asleep(quiet_s=0, call=Call(kind=CallKind.COMPUTE))) == ("hang", [0])


def test_no_deadline_passes_during_or_just_after_an_outage():
    limits = Limits(collective=5)
    assert blamed(waiting(), asleep(), limits=limits, silent=["n1"]) is None
    assert blamed(waiting(), asleep(), limits=limits, deadlines_apply_s=4) is None


def test_silent_host_is_worth_a_warning_only_once_the_job_has_stalled():
    assert hosts_holding_back(snapshot(waiting(5), rank(), silent=["n1"])) == []
    assert hosts_holding_back(snapshot(waiting(), asleep())) == []
    lagging = snapshot(waiting(), asleep(), silent=["n1"], deadlines_apply_s=0)
    assert hosts_holding_back(lagging) == ["n1"]


def test_rank_whose_stack_came_too_late_shares_the_row_of_its_peers():
    frame = Frame(file="train.py", line=9, function="step", own=True)
    evidence = {0: Evidence(rank=0, threads=(Thread(main=True, frames=(frame,)),))}
    blocked = waiting(members="0-2", where="train.py:9")
    verdict = diagnose(snapshot(blocked, blocked, asleep(), evidence=evidence))
    assert [(row.ranks, row.function) for row in verdict.positions] == [
        ((2,), ""),
        ((0, 1), "step"),
    ]


@pytest.mark.parametrize(
    "ranks",
    [
        [waiting(5), waiting(5, operation="comm.Barrier")],
        [
            reports.amended(waiting(5), counts=(Count(planned=6),)),
            rank(stage="left", counts=(Count(planned=4, ended=4),)),
        ],
        [rank(), rank(failure=Failure(kind=Kind.UNEVEN_BATCHES, message="Uneven.", ranks=(1,)))],
        [rank(resumed="saves/step-2"), rank(resumed="saves/step-1")],
    ],
    ids=["mismatch", "counts", "proved by the guard", "checkpoints"],
)
def test_summary_that_compares_ranks_names_the_host_at_fault(ranks):
    assert "rank 1 on n1" in diagnose(snapshot(*ranks)).summary


def test_waits_are_followed_to_the_rank_that_waits_for_no_one():
    middle = waiting(members="1-2", group=2, seq=5)
    assert blamed(waiting(), middle, asleep(issued={2: 4})) == ("hang", [2])


def test_rank_that_has_done_its_part_and_left_is_not_blamed():
    done = rank(stage="left", issued={1: 21})
    assert blamed(waiting(5, members="0-2"), done, asleep(5)) is None


def test_leaver_is_not_blamed_while_a_root_may_be_waiting_for_another():
    root, left = waiting(5, members="0-2", operation="comm.Gather", root=0), rank(stage="left")
    assert blamed(root, left, asleep(5)) is None
    assert blamed(root, left, root) == ("early_exit", [1])
    assert blamed(waiting(5, members="0-2"), left, asleep(5)) == ("early_exit", [1])


def test_joined_rank_is_neither_blamed_nor_timed():
    joined = asleep(call=Call(kind=CallKind.JOIN, age_s=HOUR))
    assert blamed(joined, rank(), limits=Limits(collective=5)) is None


def test_mismatch_is_not_claimed_for_threads_or_for_calls_that_may_yet_match():
    odd = waiting(5, operation="comm.Barrier")
    assert blamed(waiting(5), odd) == ("collective_mismatch", [1])
    assert blamed(waiting(5), reports.amended(odd, threaded=True, has_free_thread=True)) is None
    assert blamed(waiting(5, operation="comm.Gather"), waiting(5, operation="comm.Gatherv")) is None

    def graph(*names, needs_peers=True):
        return waiting(5, kind=CallKind.NAMED, names=names, needs_peers=needs_peers)

    assert blamed(graph("allreduce/a"), graph("allreduce/b")) == ("collective_mismatch", [1])
    assert blamed(graph("allreduce/a"), graph("allreduce/a", "allreduce/b")) is None
    assert blamed(graph("allreduce/a"), graph("allreduce/*")) is None
    assert blamed(graph("allreduce/a"), graph("allreduce/b", needs_peers=False)) is None


def test_mismatch_needs_a_longer_wait_while_a_rank_has_yet_to_come():
    def pair(age_s, members="0-1"):
        return [
            waiting(age_s, operation=o, members=members) for o in ("comm.bcast", "comm.Barrier")
        ]

    assert blamed(*pair(0.4)) is None
    assert blamed(*pair(0.6)) == ("collective_mismatch", [1])
    assert blamed(*pair(0.6, "0-2"), asleep(0.6)) is None
    assert blamed(*pair(0.9, "0-2"), asleep(0.9)) == ("collective_mismatch", [1])


def test_completed_call_is_a_mismatch_only_if_no_unseen_call_explains_it():
    def ahead_after(method):
        blocked = waiting(5, seq=22)
        done = replace(blocked.calls.recent[0], seq=21, open=False, **traits(method))
        return reports.amended(blocked, recent=(done, blocked.calls.recent[0]))

    assert blamed(waiting(5), ahead_after("bcast")) == ("collective_mismatch", [1])
    assert blamed(waiting(5), ahead_after("Barrier")) is None


@pytest.mark.parametrize(
    ("peer", "kind"),
    [
        (
            waiting(1, kind=CallKind.NAMED, names=("allreduce/b",), needs_peers=True),
            "collective_mismatch",
        ),
        (rank(stage="left", stage_s=1), "early_exit"),
    ],
    ids=["has moved on", "has left"],
)
def test_old_report_of_a_wait_proves_nothing_against_a_peer_that(peer, kind):
    both_fresh = snapshot(
        waiting(5, kind=CallKind.NAMED, names=("allreduce/a",), needs_peers=True), peer
    )
    assert diagnose(both_fresh).kind == kind
    one_old = {**both_fresh.hosts, "n0": HostState(report_age_s=2.4)}
    assert diagnose(replace(both_fresh, hosts=one_old)) is None


def test_first_real_error_is_named_and_not_its_victims():
    victim = crashed("Horovod has been shut down.", age_s=9)
    assert blamed(victim, crashed("KeyError", 1), crashed("OSError", 2)) == ("crash", [2])
    assert blamed(victim, rank(shut_down=True)) == ("early_exit", [1])
    assert blamed(replace(victim, failure=replace(victim.failure, age_s=0.1)), rank()) is None
    assert "singles none out" in diagnose(snapshot(victim, rank())).summary
    aborted = rank(exit=Exit(signal=15, by_launcher=True, age_s=5))
    assert blamed(aborted, rank(exit=Exit(signal=11))) == ("killed", [1])


def test_rank_that_mpi_ends_is_not_blamed_for_a_peers_death():
    ended_by_mpi = rank(exit=Exit(code=14, age_s=0.4))
    assert blamed(ended_by_mpi, rank()) is None
    assert blamed(ended_by_mpi, rank(exit=Exit(signal=9, age_s=0.3))) == ("killed", [1])
    assert blamed(rank(exit=Exit(code=14, age_s=1.1)), rank()) == ("crash", [0])


def test_rank_killed_by_a_launcher_that_could_not_start_another_is_not_blamed():
    killed, launcher = rank(exit=Exit(signal=9, with_shim=True, age_s=2)), Exit(code=1, age_s=2)
    assert blamed(killed, rank(stage="not started"), launcher=launcher) == ("crash", [])
    assert blamed(killed, rank(), launcher=launcher) == ("killed", [0])


def test_program_that_has_not_joined_is_stopped_only_once_none_of_several_ranks_works():
    idle, working = asleep(stage="armed"), asleep(stage="armed", quiet_s=0)
    assert blamed(idle, elapsed_s=HOUR) is None
    assert blamed(idle, working, elapsed_s=HOUR) is None
    assert blamed(idle, idle, elapsed_s=HOUR) == ("start_timeout", [0, 1])


@pytest.mark.parametrize(
    ("unhindered_s", "start", "is_stopped"), [(1, None, False), (HOUR, None, True), (1, 60, True)]
)
def test_launch_that_is_short_of_cpu_meets_only_a_hard_deadline(unhindered_s, start, is_stopped):
    job = snapshot(rank(stage="not started"), elapsed_s=HOUR, limits=Limits(start=start))
    job = replace(job, hosts={"n0": HostState(unhindered_s=unhindered_s)})
    assert (diagnose(job) is not None) == is_stopped


@pytest.mark.parametrize(("quiet_s", "words"), [(1, "work is seen"), (HOUR, "is asleep")])
def test_warning_says_whether_a_sleepers_helpers_work(quiet_s, words):
    late = asleep(quiet_s=quiet_s, quiet_aside_s=quiet_s)
    job = snapshot(waiting(), late, evidence={1: Evidence(1, state="S")})
    assert words in concern(job).advice


def test_before_the_first_step_work_on_any_rank_spares_the_job():
    def judged(has_stepped, quiet_s):
        third = asleep(issued={1: 21}, has_stepped=has_stepped, quiet_s=quiet_s)
        return blamed(waiting(members="0-2"), asleep(has_stepped=has_stepped), third)

    assert judged(has_stepped=False, quiet_s=0) is None
    assert judged(has_stepped=False, quiet_s=HOUR) == ("hang", [1])
    assert judged(has_stepped=True, quiet_s=0) == ("hang", [1])


def test_rank_that_has_shut_its_library_down_may_work_on_before_it_exits():
    def ending(quiet_s):
        return asleep(stage="exiting", stage_s=HOUR, quiet_s=quiet_s)

    assert blamed(rank(stage="exiting", exit=Exit(age_s=HOUR)), ending(0)) is None
    assert blamed(rank(stage="exiting", exit=Exit(age_s=HOUR)), ending(HOUR)) == ("exit_hang", [1])


def test_rank_in_one_wait_for_its_gpu_is_not_called_busy_nor_blamed_beside_a_sleeper():
    stuck = asleep(idle_gpu_s=HOUR)
    assert "GPU" in diagnose(snapshot(waiting(), stuck)).advice
    assert blamed(stuck, asleep(), stuck) == ("hang", [1])


def polling(group, age_s=HOUR, **fields):
    """It has issued one collective more in `group` than in the other of two, and polls for it."""
    call = replace(waiting(age_s, "0-2", group=group).calls.awaited[0], is_request=True)
    fields = {"quiet_aside_s": age_s, **fields}
    return asleep(age_s, issued={1: 20, 2: 20, group: 21}, polls=True, posted=(call,), **fields)


def test_cycle_that_a_free_thread_left_unproved_is_named_at_the_deadline():
    def crossed(age_s):
        ranks = (waiting(age_s, "0-2", group=group) for group in (1, 2, 1))
        return [reports.amended(each, has_free_thread=True) for each in ranks]

    assert (blamed(*crossed(60)), blamed(*crossed(HOUR))) == (None, ("deadlock", [1]))


def test_work_after_an_unfinished_call_spares_the_job_unless_the_rank_polls_for_its_peers():
    working = polling(1, quiet_aside_s=0)
    assert blamed(working, asleep(), working) == ("hang", [1])
    overlapping = reports.amended(working, polls=False)
    assert blamed(overlapping, asleep(), waiting(members="0-2")) is None


def test_ranks_that_only_poll_wait_but_prove_nothing_before_the_deadline():
    assert blamed(polling(1, 60), polling(2, 60), polling(1, 60)) is None
    assert blamed(polling(1), polling(2), polling(1)) == ("deadlock", [1])
    assert blamed(polling(1), polling(2, quiet_aside_s=0), polling(1)) is None
    ranks = polling(1, 9), asleep(9, quiet_s=0), polling(1, 9)
    assert blamed(*ranks, limits=Limits(collective=5)) == ("hang", [1])


def test_second_library_or_program_gets_a_start_timeout_of_its_own():
    ranks, limits = (rank(stage="joining", stage_s=1), rank()), Limits(start=60)
    assert blamed(*ranks, limits=limits, elapsed_s=HOUR) == ("start_timeout", [0])
    assert blamed(*ranks, limits=limits, elapsed_s=HOUR, has_started=True) is None


def test_long_idle_rank_is_not_a_hang_the_moment_that_the_working_one_ends():
    limits = Limits(step=60)
    assert blamed(rank(stage="left", idle_s=HOUR, stage_s=1), asleep(), limits=limits) is None
    chief = asleep(stage="returned", stage_s=100)
    assert blamed(chief, asleep(stage="serving"), limits=limits, has_servers=True) is None
    assert blamed(chief, asleep(), limits=limits) == ("hang", [1])


def test_server_fails_at_the_step_of_its_chief():
    frozen = asleep(stage="serving", step=0, state="T")
    verdict = diagnose(snapshot(asleep(step=70), frozen, limits=Limits(step=9), has_servers=True))
    assert (verdict.ranks, verdict.step, "at step 70" in verdict.summary) == ((1,), 70, True)


def test_ranks_that_all_fall_short_of_the_plan_are_not_uneven():
    ended, running = (
        rank(counts=(Count("0-1", planned=10, ended=9),)),
        rank(counts=(Count("0-1", planned=10),), batches_seen=9),
    )
    assert batches.uneven(snapshot(ended, running)) is None
    assert batches.uneven(snapshot(ended, reports.amended(running, batches_seen=10))).ranks == (0,)


@pytest.mark.parametrize(
    "counts",
    [(Count("0-1", planned=11),), (Count("0-1", ended=11), Count("0-1", serial=11))],
    ids=["known length", "stream"],
)
def test_uneven_fit_is_a_fault_only_once_a_rank_is_stuck(counts):
    short = rank(counts=(Count("0-1", planned=10, ended=10),))
    assert blamed(rank(counts=counts), short) is None
    stuck = reports.amended(waiting(5), counts=counts)
    assert blamed(stuck, reports.amended(short, stage="left")) == ("uneven_batches", [1])


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ("CancelledError: RecvAsync is cancelled.", "Pad the last batch"),
        ("CUDNN_STATUS_BAD_PARAM in tensorflow/stream_executor", "at least one example"),
        ("InternalError: Failed to call ThenRnnBackward", "TF_CUDNN_RESET_RND_GEN_STATE"),
        ("ncclAllReduce failed: unhandled system error", "NCCL_DEBUG"),
        ("OOM when allocating tensor with shape[9]", "batch size"),
    ],
)
def test_known_errors_come_with_a_remedy(message, remedy):
    assert remedy in recognize(message).remedy
    assert remedy in diagnose(snapshot(crashed(message, 1))).advice


def test_report_on_10000_ranks_names_the_one_and_fits_a_screen():
    ranks = [waiting(members="0-9999")] * 10_000
    ranks[7777] = asleep()
    verdict = diagnose(snapshot(*ranks))
    lines = verdict_text(verdict_record(verdict)).splitlines()
    assert verdict.ranks == (7777,)
    assert len(lines) < 12
    assert max(map(len, lines)) < 160


def test_rank_that_also_uses_an_unhooked_library_is_never_stopped_by_auto():
    mixed = asleep(unguarded=True, unhooked="horovod.torch")
    assert blamed(mixed, mixed) is None
    assert concern(snapshot(mixed, mixed)).kind == "hang"
    assert blamed(mixed, mixed, limits=Limits(step=60)) == ("hang", [0, 1])


def test_work_beside_a_listener_keeps_the_job_alive_and_the_listeners_spinning_does_not():
    def listening(**fields):
        return asleep(call=Call(kind=CallKind.RECEIVE), quiet_s=0, **fields)

    root, idle = waiting(members="0-2"), asleep(issued={1: 21})
    assert blamed(root, listening(quiet_aside_s=1), idle) is None
    assert blamed(root, listening(quiet_aside_s=HOUR), idle)[0] == "hang"


def test_rank_without_stacks_is_placed_by_its_last_call():
    last = Call("comm.Bcast", where="train.py:7", open=False)
    verdict = diagnose(snapshot(waiting(), asleep(recent=(last,))))
    assert ("last seen at train.py:7" in verdict.advice, verdict.where) == (True, None)


def test_only_a_ranks_own_exception_counts_as_raised():
    assert diagnose(snapshot(crashed("KeyError", 2))).raised
    assert not diagnose(snapshot(crashed("Horovod has been shut down.", 9), rank())).raised
    assert not diagnose(
        snapshot(rank(failure=Failure(message="exited with: it raised hell")))
    ).raised


def test_ranks_that_are_killed_alike_share_a_sentence():
    killed = rank(exit=Exit(signal=9))
    assert diagnose(snapshot(killed, killed)).summary.endswith("n0, n1 were killed by SIGKILL.")


@pytest.mark.parametrize(("warn_s", "stop_s"), [(30, 600), (5, 20), (30, 10)])
def test_warn_after_and_stop_after_each_hold_whichever_is_smaller(warn_s, stop_s):
    def after(age_s, **fields):
        limits = Limits(warn_after=warn_s, stop_after=stop_s)
        return snapshot(waiting(age_s), asleep(age_s, **fields), limits=limits)

    assert (diagnose(after(stop_s - 1)), diagnose(after(stop_s + 1)).kind) == (None, "hang")
    assert diagnose(after(HOUR, quiet_s=0)) is None
    assert concern(after(warn_s - 1, quiet_s=0)) is None
    assert concern(after(warn_s + 1, quiet_s=0)).ranks == (1,)
