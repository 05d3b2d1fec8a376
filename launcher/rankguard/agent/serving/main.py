"""The agent's loop.

An agent serves one connection. When that is lost, the head starts another agent, which ends this
one and adopts the shims. Until then this one stays, to clean up if the lease runs out.
"""

from __future__ import annotations

import logging
import math
import os
import select
import signal
import threading
import time
from dataclasses import replace
from typing import Any, Callable

from rankguard.agent import hardware, probes
from rankguard.agent.channel import Channel
from rankguard.agent.evidence import gathering, sampler
from rankguard.agent.host import processes, tools
from rankguard.agent.host.lease import Lease
from rankguard.agent.host.scratch import Scratch
from rankguard.agent.launch.environment import workdir
from rankguard.agent.libraries import nccl
from rankguard.agent.serving.attempt import HostAttempt, prepare
from rankguard.wire.conventions import unfinished
from rankguard.wire.encoding import codec
from rankguard.wire.encoding.codec import Handlers, Request
from rankguard.wire.host import control, evidence, launch, shims
from rankguard.wire.host.control import Prepare, Status
from rankguard.wire.host.evidence import HostEvidence, LibraryReports
from rankguard.wire.host.folding import AGE_ERROR_S, Folder
from rankguard.wire.host.hardware import ReadHardware
from rankguard.wire.host.messages import (
    FROM_AGENT,
    FROM_HEAD,
    Acknowledge,
    Answer,
    Ask,
    Hello,
    LineBuffer,
    StartOver,
)
from rankguard.wire.host.nccl import AskNccl, FindNccl
from rankguard.wire.host.probes import WriteFiles
from rankguard.wire.kinds import WarningCode
from rankguard.wire.rank import prompts
from rankguard.wire.rank.fingerprints import ReadKeptBatch
from rankguard.wire.rank.report import Alert
from rankguard.wire.rank.spec import CommandSpec

_IDLE_TICK_S = 0.25
_DIAL_EVERY_S, _DIAL_BACKOFF = 0.02, 1 / 16  # A pause grows to this share of the wait so far.
_RENEW_EVERY_S = 0.4
_SHIMS_START_S, _SUCCESSOR_COMES_S = 60, 6
_MARGIN_S = AGE_ERROR_S + 0.005
_log = logging.getLogger(__name__)


def next_crossing_s(status: Status, order: Prepare) -> float:
    """In how long the head will find an age past one of the order's limits, if nothing moves.

    A status is sent at that moment, since waiting for a tick would delay the verdict.
    """
    waits_s = [wait.age_s for rank in status.ranks for wait in rank.calls.waits]
    # A timeout goes by the oldest wait, and a proof by the newest.
    ends_s = (min(waits_s), max(waits_s)) if waits_s else ()
    left = [limit_s - age_s for limit_s in order.wait_limits_s for age_s in ends_s]
    if order.step_limit_s and status.ranks:
        left.append(order.step_limit_s - min(rank.idle_s for rank in status.ranks))
    return min((each + _MARGIN_S for each in left if each > -AGE_ERROR_S), default=math.inf)


class Agent:
    def __init__(self, scratch: Scratch, token: str, lease_s: float) -> None:
        self._scratch, self._token = scratch, token
        self._channel = Channel(1)
        self._incoming = LineBuffer()
        self._attempt: HostAttempt | None = None
        self._spec = CommandSpec()  # This is the latest attempt's.
        self._lease = Lease(control.LeaseTerms(lease_s))
        self._status_due = self._renewal_due = self._taken_on = 0.0
        self._crossing_due = math.inf
        self._terminated = self._hung_up = False
        self._signals: list[str] = []
        # These change the attempt, and so run in the loop. All else may block, and gets a thread.
        self._in_loop = handlers = Handlers()
        handlers.add(WriteFiles, lambda request: scratch.write(request.files))
        handlers.add(launch.FindScratch, lambda _: scratch.path)
        handlers.add(control.Prepare, self._prepare)
        handlers.add(control.Adopt, self._adopt)
        handlers.add(control.StartLauncher, lambda start: self._current().start_launcher(start))
        handlers.add(control.StartRanks, lambda _: self._current().start_ranks())
        handlers.add(launch.StartDaemon, lambda ask: self._current().start_daemon(ask.wanted))
        handlers.add(launch.AnswerLauncher, lambda ask: self._current().answer_launcher(ask.ended))
        handlers.add(launch.PrepareLogin, lambda request: self._current().prepare_login(request))
        handlers.add(launch.HangUp, lambda request: self._current().hang_up(request.host))
        handlers.add(launch.ListArrivals, lambda _: self._current().arrivals())
        handlers.add(control.Assign, lambda ask: self._current().assign(ask.order))
        handlers.add(launch.FeedInput, lambda request: self._current().feed(request))
        handlers.add(control.ReportNow, lambda _: Folder().fold(self._status(detailed=True), 0))
        handlers.add(control.Terminate, lambda ask: self._current().terminate(ask))
        handlers.add(control.WouldDieOfSigterm, lambda _: self._current().would_die_of_sigterm())
        handlers.add(control.Follow, self._follow)
        handlers.add(control.Dismiss, lambda ask: self._current().dismiss(ask))
        handlers.add(control.PassSignal, lambda ask: self._current().pass_signal(ask.signal))
        handlers.add(control.Nudge, lambda request: self._current().nudge(request.ranks))
        handlers.add(control.Release, lambda _: self._current().release())
        handlers.add(control.Halt, lambda ask: self._current().halt(ask.lets_go))
        handlers.add(ReadKeptBatch, lambda request: self._current().read_kept_batch(request))
        handlers.add(control.End, self._end)
        handlers.add(prompts.Reply, lambda reply: self._current().answer_prompt(reply))
        self._in_threads = Handlers()
        self._in_threads.add(
            evidence.Sample, lambda ask: sampler.sample(self._current().ranks, ask)
        )
        self._in_threads.add(control.Examine, self._examine)
        self._in_threads.add(control.AskLibraries, self._ask_libraries)
        self._in_threads.add(
            ReadHardware, lambda ask: hardware.answer(ask, scratch.path, self._spec)
        )
        self._in_threads.add(FindNccl, lambda ask: nccl.find(self._trees(ask.pids), ask.settles_s))
        self._in_threads.add(AskNccl, lambda ask: nccl.ask(self._trees(ask.pids)))

    def run(self) -> None:
        # A host that shuts down, or Slurm, signals every process. The ranks are owed their grace.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda got, _: self._signals.append(signal.Signals(got).name))
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)  # The children would inherit SIG_IGN.
        os.write(1, b"\n")  # This ends whatever a shell start-up file has printed.
        self._channel.send(Hello())
        while not self._is_over():
            try:
                self._turn()
            except Exception:
                self._channel.confess("an agent met an error, and carries on.")
                time.sleep(_DIAL_EVERY_S)
        tools.kill_running()
        if self._attempt is not None:
            self._end(control.End())

    def _is_over(self) -> bool:
        attempt, cut_off = self._attempt, self._hung_up or self._channel.broken
        if attempt is None:
            return cut_off or self._lease.is_overdue
        if cut_off and not attempt.connected():
            awaited = any(link.is_awaited for link in attempt.links.values())
            awaited |= attempt.order.service is not None  # Other hosts' ranks may be using it.
            # Leaving would remove the shims' last words, which a new agent may be coming for.
            exits = filter(None, (link.exit for link in attempt.links.values()))
            has_failure = any((each.code or each.signal) and not each.by_launcher for each in exits)
            stays_s = _SHIMS_START_S if awaited else _SUCCESSOR_COMES_S if has_failure else 0
            if self._lease.age_s >= stays_s:
                return True
        return self._lease.has_run_out(launcher_is_there=bool(attempt.connected()))

    def _turn(self) -> None:
        attempt, head = self._attempt, [] if self._hung_up else [0]
        if time.monotonic() >= self._status_due:
            self._report()
        wait_s = max(0, self._status_due - time.monotonic())
        if attempt is None:
            ready = set(select.select(head, [], [], wait_s)[0])
        else:
            # On a host that is slow to start its shims, haste would only slow it more.
            dial_s = max(_DIAL_EVERY_S, (time.monotonic() - self._taken_on) * _DIAL_BACKOFF)
            news, ready = attempt.read(min(wait_s, dial_s) if attempt.dial() else wait_s, head)
            if news:
                self._status_due = 0
        if 0 in ready:
            self._listen()

    def _report(self) -> None:
        attempt, now = self._attempt, time.monotonic()
        self._status_due = now + (attempt.order.tick_s if attempt else _IDLE_TICK_S)
        self._scratch.restore()
        status = self._status()
        self._channel.send_status(replace(status, is_urgent=now >= self._crossing_due))
        left_s = next_crossing_s(status, attempt.order) if attempt else math.inf
        self._crossing_due = now + left_s
        self._status_due = min(self._status_due, self._crossing_due)

    def _status(self, detailed: bool = False) -> control.Status:
        status = self._attempt.status(detailed) if self._attempt else control.Status()
        return replace(status, sigterm=self._terminated, user_signals=tuple(self._signals))

    def _listen(self) -> None:
        try:
            data = os.read(0, 1 << 16)
        except OSError:
            data = b""
        if not data:
            self._hung_up = True
            return
        for message in map(FROM_HEAD.decode, self._incoming.feed(data)):
            if isinstance(message, Ask):
                self._dispatch(message)
            elif isinstance(message, StartOver):
                self._channel.start_over()
            elif isinstance(message, Acknowledge) and self._attempt is not None:
                link = self._attempt.links.get(message.rank)
                if link is not None and message.attempt == self._attempt.order.attempt:
                    link.tell(message)
        self._lease.renew()
        if self._attempt is not None and time.monotonic() >= self._renewal_due:
            self._renewal_due = time.monotonic() + _RENEW_EVERY_S
            for link in self._attempt.connected():
                link.tell(shims.Renew())

    def _dispatch(self, ask: Ask) -> None:
        self._scratch.restore()
        request = codec.load(Request.by_name[ask.name], ask.fields)
        if handler := self._in_loop.find(request):
            self._answer(ask.id, request, handler)
        else:
            handler = self._in_threads.find(request) or probes.HANDLERS.find(request)
            arguments = (ask.id, request, handler)
            threading.Thread(target=self._answer, args=arguments, daemon=True).start()

    def _answer(self, number: int, request: Request[Any], handler: Callable[[Any], Any]) -> None:
        try:
            answer = Answer(number, codec.plain(handler(request)))
        except Exception as error:  # The head decides what a failed request means.
            _log.exception("%s failed", type(request).__name__)
            answer = Answer(number, error=f"{type(error).__name__}: {error}")
        if isinstance(request, control.End):
            self._channel.send_in_order(FROM_AGENT.encode(answer))
        else:
            self._channel.send(answer)

    def _current(self) -> HostAttempt:
        if self._attempt is None:
            raise LookupError("no attempt is running")
        return self._attempt

    def _take_on(self, order: control.Prepare) -> HostAttempt:
        self._attempt = HostAttempt(self._scratch, self._token, self._channel, order)
        self._lease, self._status_due = Lease(order.lease), 0
        self._spec, self._taken_on = order.common, time.monotonic()
        self._signals.clear()  # They were for an earlier attempt.
        return self._attempt

    def _prepare(self, order: control.Prepare) -> None:
        if order.is_restart:
            processes.sweep(self._token)
        prepare(self._scratch, self._token, order)
        if order.notes_hardware:
            hardware.note_the_start(self._scratch.path, order.common)
        self._take_on(order)
        # A shell may look for the last save before any guard has loaded.
        places = workdir(order.common), order.checkpoint_dir
        for said in unfinished.set_aside(*places, f"{self._token}/{order.attempt}"):
            self._channel.send(Alert(WarningCode.CHECKPOINT, said))

    def _adopt(self, request: control.Adopt) -> None:
        if self._attempt is None:
            self._take_on(request.order).adopt(request.running)

    def _follow(self, request: control.Follow) -> None:
        self._current().follow(request)
        self._status_due = self._crossing_due = 0

    def _examine(self, request: control.Examine) -> HostEvidence:
        wanted = request.ranks
        ranks = [rank for rank in self._current().ranks if wanted is None or rank.number in wanted]
        return gathering.gather(
            ranks, request.py_spy, request.native_s, request.extra_s, request.doomed
        )

    def _ask_libraries(self, request: control.AskLibraries) -> LibraryReports:
        from rankguard.agent.libraries import reports

        ranks = self._current().ranks
        wanted = (rank for rank in ranks if rank.number in request.ranks)
        files = {rank.number: os.path.splitext(rank.stacks_path)[0] for rank in wanted}
        return LibraryReports(tuple(reports.flight_records(files)))

    def _trees(self, pids: tuple[int, ...]) -> nccl.Trees:
        if pids:
            return {pid: [pid] for pid in pids}
        return {rank.number: rank.tree(fresh=True) for rank in self._current().ranks}

    def _end(self, request: control.End) -> tuple[int, ...]:
        attempt, self._attempt = self._attempt, None
        survivors = attempt.end(request.patience_s) if attempt else processes.sweep(self._token)
        self._scratch.remove_attempts()
        return tuple(survivors)


def _end_earlier_agents() -> None:
    """Their command line is ours, but for the time of the login.

    An agent from an abandoned login may start after its successor, and must leave that alone.
    """

    def login_of(pid: int) -> tuple[list[str], list[str]]:
        words = processes.arguments(pid)
        return words[:-4] + words[-3:], words[-4:-3]

    our_words, our_time = login_of(os.getpid())
    for pid in processes.numbered("/proc"):
        words, when = login_of(pid)
        if when and words == our_words and int(when[0]) < int(our_time[0]):
            _log.info("replacing the agent with pid %d", pid)
            processes.send(pid, signal.SIGKILL)


def serve(directory: str, held: int, token: str, lease_s: float | None) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")  # The head logs our stderr.
    logging.raiseExceptions = False
    scratch = Scratch(directory, held)
    _end_earlier_agents()
    Agent(scratch, token, lease_s or math.inf).run()
    if not processes.any_of_job(token):  # An agent that never adopted the job leaves it alone.
        scratch.remove_unless_held()
    os._exit(0)  # A probe's thread may be stuck on a dead file system.
