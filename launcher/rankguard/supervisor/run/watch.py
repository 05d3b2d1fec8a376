"""Watches an attempt until its verdict: feeds `decisions.judging`, and carries out its actions."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace

from rankguard.diagnosis.diagnose import BrokenRule, diagnose
from rankguard.diagnosis.evidence import hardware
from rankguard.diagnosis.lag import lag_of
from rankguard.diagnosis.snapshot import Snapshot
from rankguard.diagnosis.verdict import Verdict, who
from rankguard.runs import stored
from rankguard.supervisor.attempt.live import Attempt
from rankguard.supervisor.decisions import judging as d
from rankguard.supervisor.decisions.judging import Look
from rankguard.supervisor.handover import Handover
from rankguard.supervisor.observers import fingerprints
from rankguard.supervisor.observers.base import Observers
from rankguard.supervisor.observers.files import save_stacks
from rankguard.supervisor.output.journal import Journal
from rankguard.supervisor.restarts import inspection
from rankguard.supervisor.run.recovery import Recovery
from rankguard.supervisor.run.wind_down import cut_short
from rankguard.wire.host import control
from rankguard.wire.kinds import Kind, WarningCode

_LARGE_FROM_RANKS = 1000
_SLOW_TURN_S = 0.3
_REPORTS_SHOW_IT_S = 0.3
_TURNS_REMEMBERED = 16  # The slowest observers run only now and then.
_TURNS_BETWEEN_PAUSES = 4
_PAUSE_STEP_S = 0.05
_AGENT_TELLS_S = 1.0
_ONE_SIGNAL_S = 2.0  # Word of it comes from every host within this time.


def next_deadline_s(snapshot: Snapshot) -> float:
    """In how long the oldest wait, or the time without progress, will reach its limit."""
    limits, ranks = snapshot.limits, snapshot.ranks
    waited_s = max((wait.age_s for rank in ranks for wait in rank.calls.waits), default=0)
    idle_s = min(rank.idle_s for rank in ranks)
    left = (
        (limit or limits.stop_after) - age_s
        for limit, age_s in ((limits.collective, waited_s), (limits.step, idle_s))
        if age_s
    )
    return min((left_s for left_s in left if left_s > -_REPORTS_SHOW_IT_S), default=math.inf)


class Lookahead:
    """Keeps a large job's supervisor free for a deadline that is about to pass.

    Judging 100,000 ranks takes a second or more, and so do the observers. Work that is begun just
    before a deadline would delay the verdict by that much. This only picks the moment of the next
    snapshot: the rules alone say whether a deadline has passed.
    """

    def __init__(self) -> None:
        self._turns_s: deque[float] = deque(maxlen=_TURNS_REMEMBERED)
        self._turns_since_pause = _TURNS_BETWEEN_PAUSES

    def note_turn(self, took_s: float) -> None:
        self._turns_s.append(took_s)
        self._turns_since_pause += 1

    def pause_s(self, snapshot: Snapshot, age_s: float) -> float | None:
        """How long to do nothing, now that `snapshot` is `age_s` old. None is to go on as usual."""
        if len(snapshot.ranks) < _LARGE_FROM_RANKS:  # Its slow turns are spent in taking stacks.
            return None
        turn_s = max(age_s, *self._turns_s, 0)
        if turn_s < _SLOW_TURN_S or self._turns_since_pause < _TURNS_BETWEEN_PAUSES:
            return None
        left_s = next_deadline_s(snapshot) + _REPORTS_SHOW_IT_S - age_s
        if left_s > turn_s + age_s:
            return None
        self._turns_since_pause = 0
        return max(0, left_s)


class Watch:
    def __init__(
        self,
        attempt: Attempt,
        policy: d.Policy,
        journal: Journal,
        handover: Handover,
        observers: Observers,
    ) -> None:
        self._attempt, self._journal, self._stop = attempt, journal, handover.state.stop
        self._state, self._observers = d.State(policy), observers
        self._failed_at = handover.state.carried.failed_at
        self._recovery = Recovery(attempt, journal, handover, observers, self._complete)
        self._lookahead = Lookahead()
        self._passed_at: dict[str, float] = {}
        self._held_since: dict[str, float] = {}
        self.latest = attempt.snapshot()

    def take_news(self) -> None:
        """Waits for the next snapshot, and passes signals on."""
        self.latest = self._attempt.next_snapshot()
        if self._attempt.sigterm:
            self._stop.ask("SIGTERM", graceful=True)
        with self._journal.guarding("passing signals on"):
            self._pass_signals_on()
        self._journal.tend()

    def _complete(self, verdict: Verdict) -> Verdict:
        """Takes what is to be had only while the ranks are there."""
        attempt, journal = self._attempt, self._journal
        if verdict.kind is Kind.HANG:
            with journal.guarding("asking the ranks' libraries"):
                attempt.ask_libraries(self.latest, verdict.ranks)
        if verdict.kind in (Kind.HANG, Kind.START_TIMEOUT):
            with journal.guarding("asking NCCL"):
                verdict = self._with_nccl(verdict)
        if hardware.may_be_at_fault(verdict):
            with journal.guarding("reading the state of the GPUs and links"):
                verdict = inspection.explain(verdict, attempt, self.latest)
        if self.latest.evidence and verdict.kind is not Kind.OK:
            with journal.guarding("saving the stacks"):
                save_stacks(attempt, journal, self.latest)
        has_failed_here = verdict.step is not None and verdict.step == self._failed_at
        if attempt.cluster.job.restart.keep_batch_mb and verdict.ranks and has_failed_here:
            with journal.guarding("keeping the batch"):
                verdict = fingerprints.keep_batch(attempt, journal, verdict)
        if self.latest.world:
            with journal.guarding("carrying the fingerprints over"):
                verdict = fingerprints.amend(verdict, attempt)
        return verdict

    def _with_nccl(self, verdict: Verdict) -> Verdict:
        """The job is being stopped, and its stacks are taken, so a crash can no longer hide any."""
        found = self._attempt.consult_nccl(self.latest, is_doomed=True)
        if found is None:
            return verdict
        self._attempt.library_reports.append(found.report)
        if not found.is_still:
            return verdict
        self.latest = replace(self.latest, lag=lag_of(found.status, found.users, 0))
        closer = diagnose(self.latest).verdict
        return closer if closer and set(closer.ranks) < set(verdict.ranks) else verdict

    def forgo_the_rehearsal(self) -> None:
        self._state = replace(self._state, policy=replace(self._state.policy, rehearses=False))

    def judge(self) -> Verdict | None:
        """Acts on the latest snapshot. Returns the attempt's verdict, once it has one."""
        attempt = self._attempt
        if attempt.is_turning:
            return None
        absent_s, attempt.absent_s = attempt.absent_s, 0
        verdict = None
        if self._stop.cause or not self._recovery.has_verdict(self.latest):
            verdict = self._judge(absent_s)
        if verdict is None and not absent_s:  # After an absence, every host looks silent.
            self._observe()
        with self._journal.guarding("following the command's worlds"):
            verdict = self._recovery.take(verdict, self.latest)
        if attempt.tracker.worlds.followed.number != self.latest.world:
            self._state = replace(self._state, verdict=None, nudge_ends=None)
        return verdict

    def _judge(self, absent_s: float) -> Verdict | None:
        with self._journal.guarding("judging the job"):
            is_due = self._state.policy.rehearses and self._attempt.comparer.has_steps_to_replay
            return self._follow(d.Seen(self.latest, replace(self._stop), absent_s, is_due))
        # These are what is left to end the job if the decisions should raise.
        return self._stop.verdict() if self._stop.cause else d.plain_ending(self.latest)

    def _pass_signals_on(self) -> None:
        attempt, waiting = self._attempt, self._stop.to_pass_on
        if attempt.cluster.job.profile.is_bare and "SLURM_JOB_ID" in attempt.cluster.environ:
            waiting = self._not_sent_to_all(waiting)
        while waiting:
            self._passed_at[name := waiting.pop(0)] = attempt.clock.now()
            self._journal.notice(f"Passing {name} on to the ranks.")
            attempt.ask(control.PassSignal(name), hosts=attempt.launched.orders)
        # Slurm signals every process of its steps, but the ranks beside us are in none.
        cluster = attempt.cluster
        for name in attempt.take_agents_signals() if cluster.job.launcher != "srun" else ():
            if attempt.clock.now() - self._passed_at.get(name, -math.inf) > _ONE_SIGNAL_S:
                self._passed_at[name] = attempt.clock.now()
                beside = [
                    host for host in attempt.launched.orders if cluster.target(host).is_direct
                ]
                attempt.ask(control.PassSignal(name), hosts=beside)

    def _not_sent_to_all(self, waiting: list[str]) -> list[str]:
        """Slurm signals every process of a step. If our agent has had it, so has the command."""
        now = self._attempt.clock.now()
        self._passed_at.update(dict.fromkeys(self._attempt.take_agents_signals(), now))
        while waiting:
            self._held_since.setdefault(waiting.pop(), now)
        due = [name for name, since in self._held_since.items() if now - since > _AGENT_TELLS_S]
        return [
            name
            for name in due
            if self._held_since.pop(name) - self._passed_at.get(name, -math.inf) > _AGENT_TELLS_S
        ]

    def _observe(self) -> None:
        attempt, clock, pause_s = self._attempt, self._attempt.clock, None
        began = attempt.launched.started + self.latest.elapsed_s
        with self._journal.guarding("looking ahead"):
            pause_s = self._lookahead.pause_s(self.latest, clock.now() - began)
        if pause_s is not None:
            until = clock.now() + pause_s
            while clock.now() < until and not attempt.inbox.is_urgent.is_set():
                clock.wait(_PAUSE_STEP_S)  # One long wait would pass for our absence.
                attempt.read_inbox()
            attempt.inbox.is_urgent.set()  # The next snapshot is due now.
            return
        self._observers.observe(self.latest)
        self._lookahead.note_turn(clock.now() - began)

    def _follow(self, event: d.Event | None) -> Verdict | None:
        while event is not None:
            self.latest = event.snapshot
            self._state, actions = d.decide(self._state, event, self._attempt.clock.now())
            event = None
            for action in actions:
                if isinstance(action, d.Conclude):
                    return action.verdict
                event = self._carry_out(action) or event
        return None

    def _carry_out(self, action: d.Action) -> d.Event | None:
        attempt, journal = self._attempt, self._journal
        match action:
            case Look():
                return d.Examined(self._look_closer(action), action)
            case d.Dissect():
                return d.Dissected(self._dissect(action))
            case control.Nudge() | control.Release():
                attempt.ask(action)
            case d.TellOfNudge(ranks, worked):
                outcome = "the job moved on" if worked else "that did not help"
                message = f"nudged {who(self.latest, ranks)} with SIGSTOP and SIGCONT; {outcome}."
                journal.warn(WarningCode.NUDGE, message, nudge=stored.NudgeOutcome(ranks, worked))
            case d.AskToEnd(grace_s):
                sent = attempt.ask(control.Terminate(self._stop.for_the_ranks.name)).values()
                journal.notice(self._stop.announcement(set().union(*sent), grace_s))
            case d.TellOfCut(ranks):
                journal.notice(cut_short(self.latest, ranks))
            case d.Overrule(verdict):
                journal.warn(WarningCode.WOULD_STOP, verdict.summary, verdict.ranks, verdict)
                save_stacks(attempt, journal, self.latest)
            case BrokenRule(name, traceback):
                message = f"the rule {name} failed, and is skipped."
                journal.warn_once(WarningCode.INTERNAL, message, detail=traceback)
        return None

    def _look_closer(self, look: Look) -> Snapshot:
        with self._journal.guarding("taking stacks"):
            return self._attempt.look_closer(look)
        return self._attempt.snapshot()

    def _dissect(self, action: d.Dissect) -> Snapshot:
        snapshot, attempt = action.snapshot, self._attempt
        with self._journal.guarding("taking stacks"):
            if action.stacks_of:
                snapshot = attempt.with_stacks_of(snapshot, action.stacks_of)
            if action.native_frames_of:
                ranks = action.native_frames_of
                snapshot = attempt.with_native_frames(snapshot, ranks, action.native_s)
        return snapshot
