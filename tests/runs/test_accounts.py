"""Where the time went, against jobs whose faults are known."""

import json
import math
from dataclasses import replace

import pytest

from long_runs import STARTED, Plan, write_run
from rankguard.runs.bookkeeping import Bookkeeper
from rankguard.runs.ledger import Ledger
from rankguard.runs.stored import Verdict, WarningEvent
from rankguard.wire.kinds import Kind, WarningCode
from rankguard.wire.rank.prompts import Prompt
from rankguard.wire.rank.report import Exit, Phase, Spent
from scraping import metrics_in
from testbed import reports


@pytest.fixture
def spent(tmp_path, command):
    def of(*plans):
        run = write_run(tmp_path / "run", plans)
        found = json.loads(command("report", run.path, "--json")[1])
        in_status = json.loads(command("status", run.path, "--json")[1])
        assert in_status["spent_s"] == found["spent_s"]
        assert sum(found["spent_s"].values()) == pytest.approx(found["duration_s"], abs=0.01)
        assert found["duration_s"] == pytest.approx(run.read_events()[-1].time - STARTED, abs=0.01)
        return found | {"text": " ".join(command("report", run.path)[1].split())}

    return of


def test_each_fault_is_put_down_to_its_own_part(spent):
    found = spent(
        Plan(0, 250, Kind.HANG, stall=(120, 40), hang_s=60),
        Plan(200, 330, Kind.INTERRUPTED, ranks=2, gap_s=15, step_s=2),
        Plan(300, 400, Kind.OK, gap_s=3600),
    )
    # The first step of each attempt is part of its start.
    assert found["spent_s"] == pytest.approx(
        {
            "useful": 199 + 198 + 99,
            "start_up": 21,
            "stalls": 40 + 60,
            "restarts": 15 + 22 + 21,
            "saves": 4 * 5,
            "redone": 50 + 60,
            "queued": 3600,
            "ending": 0,
            "unseen": 0,
        },
        abs=2,
    )
    assert (found["started"], found["steps_redone"]) == (STARTED, 80)
    assert found["checkpoint_interval"]["failures"] == 1
    assert found["checkpoint_interval"]["suggested_s"] == pytest.approx(math.sqrt(10 * 626), abs=1)
    assert "Suggested checkpoint interval: 1 min 19 s" in found["text"]
    warning, verdict = found["text"].index("warning: Rank 1"), found["text"].index("Stopped:")
    assert warning < verdict < found["text"].index("Attempt 2")
    assert [(w["time"] - STARTED, w["attempt"]) for w in found["timed_warnings"]] == [(170, 1)]


def test_report_of_a_stall_that_was_ended_by_hand_gives_the_remedy_once(tmp_path, command):
    run = write_run(tmp_path / "run", [Plan(0, 50, Kind.INTERRUPTED)])
    stall = Verdict(Kind.HANG, "Rank 1 stalled.", "Look at its input.")
    for at in (STARTED + 30, STARTED + 60):
        run.add_event(WarningEvent(at, run.name, stall.summary, WarningCode.STALL, stall=stall))
    text = command("report", run.path)[1]
    assert (text.count(stall.summary), text.count(stall.advice)) == (2, 1)


def test_going_back_past_an_attempt_loses_all_of_it(spent):
    found = spent(Plan(0, 150), Plan(100, 230), Plan(0, 50, Kind.OK))
    assert found["steps_redone"] == 150 + 130


def test_script_that_resumes_by_itself_loses_what_followed_its_last_save(spent):
    found = spent(Plan(0, 130, resumes=False), Plan(0, 50, Kind.OK, resumes=False))
    assert found["steps_redone"] == 30


def test_steps_redone_are_not_guessed_where_no_save_was_seen(spent):
    found = spent(Plan(0, 70, resumes=False), Plan(0, 50, Kind.OK, resumes=False))
    assert (found["steps_redone"], found["checkpoint_interval"]) == (None, None)
    assert "Useful share at most" in found["text"]


def test_slow_steps_are_no_stall(spent):
    found = spent(Plan(0, 8, Kind.OK, step_s=25, start_s=1))
    assert (found["spent_s"]["stalls"], round(found["spent_s"]["useful"])) == (0, 175)


@pytest.mark.parametrize("change", [{"phases": (Phase("evaluate"),)}, {"waits": (), "quiet_s": 0}])
def test_evaluation_is_no_stall(change):
    books = Bookkeeper(Ledger(launched=0, ranks=3), 0.25)
    for snapshot in Plan(0, 30, stall=(20, 60)).snapshots(0.25):
        books.add(
            replace(snapshot, ranks=tuple(reports.amended(r, **change) for r in snapshot.ranks))
        )
    assert (books.ledger.stalled_s, round(books.ledger.stepping_s)) == (0, 89)


def booked(plan, last=None, **change):
    """The ledger, if the rank that the others wait for is changed so, and all end as in `last`."""
    books = Bookkeeper(Ledger(launched=0, ranks=3), 0.25)
    for snapshot in plan.snapshots(0.25):
        ranks = tuple(reports.amended(r, **change) if r.rank == 1 else r for r in snapshot.ranks)
        books.add(replace(snapshot, ranks=ranks))
    books.add(replace(snapshot, ranks=tuple(replace(r, exit=last) for r in ranks)), final=True)
    return books.ledger


@pytest.mark.parametrize(("prompt", "stalled_s"), [(None, 0), (Prompt(), 60)])
def test_wait_for_a_rank_that_works_is_no_stall_unless_it_is_at_a_prompt(prompt, stalled_s):
    ledger = booked(Plan(0, 30, stall=(20, 60)), quiet_s=0, prompt=prompt)
    assert ledger.stalled_s == pytest.approx(stalled_s, abs=2)


@pytest.mark.parametrize(("last", "stepping_s"), [(Exit(), 89), (Exit(signal=9), 29), (None, 29)])
def test_work_after_the_last_step_is_useful_only_if_the_job_ends_well(last, stepping_s):
    ledger = booked(Plan(0, 30, hang_s=60), last, quiet_s=0)
    assert ledger.stepping_s == pytest.approx(stepping_s, abs=1)


def test_time_inside_a_graph_is_not_shaded_as_a_wait():
    books = Bookkeeper(Ledger(launched=0, ranks=3), 5)
    for snapshot in Plan(0, 90).snapshots(5):
        ranks = tuple(replace(rank, spent=Spent(runnable_s=1)) for rank in snapshot.ranks)
        books.add(replace(snapshot, ranks=ranks))
    assert (books.ledger.columns[-1].cells, books.ledger.busiest) == ("u9u", ())


def test_new_supervisor_goes_on_with_the_ledger():
    whole, passed = (Bookkeeper(Ledger(launched=0, ranks=3), 0.25) for _ in range(2))
    for index, snapshot in enumerate(Plan(0, 250, stall=(120, 40)).snapshots(0.25)):
        passed = passed if index % 150 else Bookkeeper(passed.ledger, 0.25)
        whole.add(snapshot)
        passed.add(snapshot)
    left_out = {"columns": (), "busiest": (), "usual_share": None}
    assert replace(passed.ledger, **left_out) == replace(whole.ledger, **left_out)
    assert len(passed.ledger.columns) <= 240


def test_wait_for_the_last_rank_to_exit_is_no_stall():
    books = Bookkeeper(Ledger(launched=0, ranks=3), 0.25)
    for snapshot in Plan(0, 10, hang_s=30).snapshots(0.25):
        first, *others = snapshot.ranks
        first = reports.amended(first, gone=first.training.step == 10 and first.idle_s > 0.5)
        books.add(replace(snapshot, ranks=(first, *others)))
    left = tuple(reports.amended(rank, gone=True, idle_s=0) for rank in snapshot.ranks)
    books.add(replace(snapshot, ranks=left, elapsed_s=61), final=True)
    assert (books.ledger.stalled_s, round(books.ledger.moved_s)) == (0, 30)


def test_run_of_the_first_release_gets_its_times_from_its_timeline(old_run, command):
    found = json.loads(command("status", old_run.path, "--json")[1])
    assert found["duration_s"] == pytest.approx(4.477, abs=0.01)
    assert found["spent_s"]["stalls"] > 2
    assert found["spent_s"]["start_up"] > 0.2


@pytest.mark.soak
def test_real_job_with_known_faults_adds_up(local):
    outcome = local.run(
        "python known_faults.py",
        checkpoint={"dir": "saves"},
        restart={"max": 1},
        metrics={"file": "new/job.prom"},
    )
    found = json.loads(local.rankguard("report", str(outcome.run_dir), "--json").out)
    parts = found["spent_s"]
    assert (outcome.status, found["steps_redone"]) == (0, 15)
    # A loaded machine can only make each of them longer.
    least = {"useful": 4.2, "stalls": 3.5, "saves": 2.0, "redone": 0.6, "restarts": 0.1}
    assert all(parts[key] >= least[key] for key in least), parts
    assert sum(parts.values()) == pytest.approx(found["duration_s"], abs=0.01)
    metrics = metrics_in(local.work / "new/job.prom")
    counts = ("running", "exit_status", "restarts_total", "saves_total")
    assert [metrics[name,] for name in counts] == [0, 0, 1, 5]
    assert (metrics["step", "step"], metrics["steps_total", "step"]) == (100, 115)
    assert metrics["useful_ratio",] == pytest.approx(found["useful_share"], abs=0.001)
    lines = local.rankguard("logs", str(outcome.run_dir)).out.splitlines()
    steps = [int(line.split()[-1]) for line in lines if "saves after" in line]
    assert steps == [step for step in (19, 39, 59, 79, 99) for _ in range(3)]
