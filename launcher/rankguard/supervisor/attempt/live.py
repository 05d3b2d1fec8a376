"""An attempt that has been launched: its agents' news, and the evidence that they can take."""

from __future__ import annotations

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar
from weakref import WeakKeyDictionary

from rankguard.cluster import Cluster
from rankguard.diagnosis import libraries
from rankguard.diagnosis.fingerprints.comparer import Comparer
from rankguard.diagnosis.lag import Lag
from rankguard.diagnosis.rules import launches
from rankguard.diagnosis.snapshot import UNKNOWN_HOST, Limits, Snapshot
from rankguard.remote.link import News, Redialled
from rankguard.remote.unfolding import Unfolder
from rankguard.supervisor.attempt import status_port
from rankguard.supervisor.attempt.daemons import Switchboard
from rankguard.supervisor.attempt.launching import Launched
from rankguard.supervisor.attempt.tracker import Learnt, Tracker, tick_s
from rankguard.supervisor.attempt.worlds import World, of_a_copy
from rankguard.supervisor.clock import Clock
from rankguard.supervisor.decisions.judging import Look
from rankguard.wire.encoding.codec import Request
from rankguard.wire.host import control
from rankguard.wire.host.evidence import Evidence, LibraryReport
from rankguard.wire.host.launch import DaemonEnded, DaemonWanted
from rankguard.wire.host.messages import Acknowledge, Interrupted, Output
from rankguard.wire.kinds import WarningCode
from rankguard.wire.rank.fingerprints import FINGERPRINTS, Fingerprints
from rankguard.wire.rank.report import Alert
from rankguard.wire.rank.terms import LAUNCHER_RANK

R = TypeVar("R")
# It takes the attempt's number, the output, and a function that acknowledges output up to a byte.
OutputSink = Callable[[int, Output, Callable[[int], None]], None]

_EVIDENCE_DEADLINE_S = 1.3
_SECOND_LOOK_EXTRA_S = 2.0  # This is spent only where py-spy is slow.
_ANSWER_S = 0.002  # The head may need this long to read one host's answer.
_QUIET_TURN_S = 0.25
_FEW_HOSTS = 2
_ORDERS_AGAIN_S = 1.0
_ADOPTION_TAKES_S = 5
_LIBRARIES_ANSWER_S, _MOST_LIBRARIES_ASKED = 2.0, 16
_PY_SPY_HINT = os.path.dirname(sys.executable)


class Inbox:
    """Takes the fleet's news from before the launch, so that none is missed."""

    def __init__(self, cluster: Cluster, number: int, clock: Clock, sink: OutputSink) -> None:
        self.arrived: queue.SimpleQueue[tuple[str, News, float]] = queue.SimpleQueue()
        self.is_urgent = threading.Event()
        self.output_ends: dict[int, int] = {}
        self._fleet, self._number, self._clock, self._sink = cluster.fleet, number, clock, sink
        self.switchboard = Switchboard(cluster, f"attempt-{number}")
        cluster.fleet.listener = self._receive

    def _receive(self, host: str, news: News) -> None:
        """This runs in the link's own thread."""
        if isinstance(news, Output):
            rank, name = news.rank, f"attempt-{self._number}"
            self._sink(
                self._number,
                news,
                lambda end: self._fleet.tell(host, Acknowledge(name, rank, end)),
            )
            self.output_ends[rank] = news.end
            return
        if isinstance(news, DaemonWanted | DaemonEnded):
            self.switchboard.take(host, news)
            return
        self.arrived.put((host, news, self._clock.now()))
        if isinstance(news, Fingerprints):
            return
        if (
            not isinstance(news, control.Status)
            or news.is_urgent
            or any(rank.exit or rank.failure for rank in news.ranks)
            or any(command.has_ended for command in news.commands)
        ):
            self.is_urgent.set()


class Attempt:
    def __init__(
        self, cluster: Cluster, launched: Launched, limits: Limits, inbox: Inbox, clock: Clock
    ) -> None:
        self.cluster, self.launched, self.inbox, self.clock = cluster, launched, inbox, clock
        inbox.switchboard.ranks_are_placed = True
        self.gpus: dict[str, tuple[str, ...]] = {}
        self.library_reports: list[LibraryReport] = []
        self.lag: Lag | None = None
        self.comparer = Comparer()  # Between two worlds, this is still the earlier one's.
        self.program = ""  # So is this, which names what a found world runs.
        self.longest_world_s = 0.0
        self.is_inherited = False  # If true, another supervisor launched it.
        # Whoever reads one of these three empties it.
        self.alerts: list[Alert] = []
        self.redialled: list[str] = []
        self.absent_s = 0.0
        self.given_up: dict[str, str] = {}  # The command may do without these. Each has the reason.
        for name, options in launched.logins.items():
            cluster.add_login(name, options)
        self.sigterm = False  # An agent has had it, as under scancel.
        self._new_signals: set[str] = set()
        self._signal_counts: dict[str, int] = {}
        job, self._fleet = cluster.job, cluster.fleet
        self.tracker = Tracker(
            launched.host_of,
            list(launched.orders),
            limits,
            job.timeouts.host_s,
            launched.has_servers,
            launched.started,
        )
        self._comparers = WeakKeyDictionary({self.tracker.worlds.commands: self.comparer})
        self._ordered: dict[str, tuple[control.Follow, float]] = {}
        # Between two worlds, this is the last snapshot that had ranks.
        self.of_ranks = self.tracker.snapshot(launched.started)
        self.is_led = False  # If true, copy 0 tells our agent what to report on.
        # The other copies count attempts from their own start, and we from before any requeue.
        self.copies_attempt = ""
        self.absent: set[str] = set()  # These copies have fallen silent, and are out of sight.
        self._interruptions: list[Interrupted] = []
        if cluster.loaded.copy is not None:
            self.tracker.worlds.has_found_any = True  # A copy's command is never a world.
        for name, number in list(self._fleet.callers.items()):
            self.tracker.add(name, number, clock.now())
        self._turn_s = tick_s(len(launched.host_of)) / 5
        self._turn_began = clock.now()
        self._adopting_until: dict[str, float] = {}
        clock.take_absence()

    def inherit(self, learnt: Learnt) -> None:
        self.is_inherited = True
        self.tracker.resume(learnt, self.clock.now())

    @property
    def host_of(self) -> tuple[str, ...]:
        """For each rank of the world that is followed. `launched` has the commands' hosts."""
        return self.tracker.host_of

    @property
    def agents(self) -> list[str]:
        return [*self.launched.orders, *self._fleet.callers]

    def take_in(self, name: str, order: control.Prepare) -> None:
        """Adds a host that the command has logged in to."""
        orders, logins = self.launched.orders, self.launched.logins
        self.launched = replace(
            self.launched,
            orders={**orders, name: order},
            logins={**logins, name: self.cluster.logins[name]},
        )
        self.tracker.add(name, None, self.clock.now())

    def _give_up_on_lost_logins(self, snapshot: Snapshot, now: float) -> bool:
        """An elastic job goes on without a host, and so does one that had no more use for it."""
        launched, worlds = self.launched, self.tracker.worlds
        lost = {name: why for name in launched.logins if (why := snapshot.hosts[name].lost)}
        lost = {name: why for name, why in lost.items() if not worlds.needs(name)}
        if lost:
            orders = {name: each for name, each in launched.orders.items() if name not in lost}
            logins = {name: each for name, each in launched.logins.items() if name not in lost}
            self.launched = replace(launched, orders=orders, logins=logins)
            self.given_up.update(lost)
            self._fleet.drop(*lost)
        for name in lost:
            self.tracker.remove(name, now)
        return bool(lost)

    def follow(self, world: World) -> None:
        """From now on, snapshots and requests are about this world's ranks."""
        worlds = self.tracker.worlds
        if world is not worlds.followed:
            self.tracker.follow(world, self.clock.now())
            self._ordered.clear()
            self.lag = None
            if world.number:
                self.library_reports = []
            if world.number or worlds.commands_are_ranks:
                self.comparer = self._comparers.setdefault(world, Comparer())
        self.program = world.program or self.program
        self._tell_whom_to_follow()

    def _tell_whom_to_follow(self) -> None:
        now, due = self.clock.now(), {}
        for name, order in self.tracker.orders_due(now).items():
            last, sent_at = self._ordered.get(name, (None, 0))
            if order != last or now - sent_at > _ORDERS_AGAIN_S:
                due[name], self._ordered[name] = order, (order, now)
        if due and not self.is_led:
            self._fleet.ask(due, 0)

    @property
    def is_turning(self) -> bool:
        """For a moment after `follow`, snapshots are not to be relied on."""
        return self.tracker.is_turning(self.clock.now())

    def read_inbox(self) -> None:
        """Where no snapshot is needed, this spares the work of one."""
        arrived = [self.inbox.arrived.get() for _ in range(self.inbox.arrived.qsize())]
        newest = {host: news for host, news, _ in arrived if isinstance(news, control.Status)}
        for host, news, when in arrived:
            is_caller = host in self._fleet.callers
            order = self.launched.orders.get(self.cluster.head if is_caller else host)
            if order is None:
                continue
            attempt = self.copies_attempt if is_caller else order.attempt
            if isinstance(news, Alert):
                self.alerts.append(news)
            elif isinstance(news, Fingerprints) and news.attempt == attempt:
                self._take_fingerprints(host, news)
            elif isinstance(news, Interrupted):
                self._interruptions.append(news)
            elif isinstance(news, Redialled):
                self._hand_over(host, order)
            elif isinstance(news, control.Status) and news.attempt == attempt:
                if is_caller:
                    if not self.tracker.knows(host):
                        self.tracker.add(host, self._fleet.callers[host], when)
                        self.absent.discard(host)
                    if news is newest[host]:
                        self._take_status(host, news, when)
                    continue  # It tells of its signals in its own way.
                self.sigterm |= news.sigterm
                self._new_signals.update(news.user_signals[self._signal_counts.get(host, 0) :])
                self._signal_counts[host] = len(news.user_signals)
                if news is newest[host]:
                    self.tracker.take(host, news, when)
                else:  # An outdated status only shows life, so that we never fall behind.
                    self.tracker.hear(host, when)

    def _take_status(self, host: str, status: control.Status, now: float) -> None:
        if (copy := self.cluster.loaded.copy) and host in self._fleet.callers:
            status = of_a_copy(status, self._fleet.callers[host], copy.is_elastic)
        self.tracker.take(host, status, now)

    def take_interruptions(self) -> list[Interrupted]:
        taken, self._interruptions = self._interruptions, []
        return taken

    def take_agents_signals(self) -> set[str]:
        """The SIGUSR1 and SIGUSR2 that agents have had since the last call."""
        taken, self._new_signals = self._new_signals, set()
        return taken

    def _take_fingerprints(self, host: str, news: Fingerprints) -> None:
        world = self.tracker.worlds.world_of(host, news.member)
        try:
            if world is not None and (comparer := self._comparers.get(world)):
                comparer.take(news.rank, news.process, map(FINGERPRINTS.decode, news.lines))
        except Exception:
            message = "some fingerprints could not be compared, and are left out."
            self.alerts.append(Alert(WarningCode.INTERNAL, message, traceback.format_exc()))

    def _hand_over(self, host: str, order: control.Prepare) -> None:
        running = self.tracker.running([own.guard.rank for own in order.ranks])
        running += [LAUNCHER_RANK] * (host == self.launched.launch_host)
        self._fleet.ask({host: control.Adopt(order, tuple(running))}, 0)
        self.inbox.switchboard.remind(host)
        self.redialled.append(host)
        self._adopting_until[host] = self.clock.now() + _ADOPTION_TAKES_S

    def snapshot(self) -> Snapshot:
        absent_s, now = self.clock.take_absence(), self.clock.now()
        if absent_s:
            self.absent_s += absent_s
            self.tracker.excuse(absent_s)
        self.read_inbox()  # This follows `now`, so that no message looks older than it is.
        self.absent.update(self.tracker.remove_absent_copies(now))
        closed = {name for name in self.launched.orders if not self._fleet.is_connected(name)}
        snapshot = self.tracker.snapshot(now, closed, self._fleet.logged_in_at)
        if self._give_up_on_lost_logins(snapshot, now):
            return self.snapshot()
        if all(rank.exit and not (rank.exit.code or rank.exit.signal) for rank in snapshot.ranks):
            self.comparer.close()
        if self.comparer.diverged and self.cluster.job.sync.replicas == "stop":
            snapshot = replace(snapshot, diverged=self.comparer.diverged)
        if self.lag:
            snapshot = replace(snapshot, lag=self.lag)
        if not snapshot.is_between_worlds:
            unlike, differing = self.comparer.calls.unlike, self.comparer.arguments.differing
            if unlike or differing:
                snapshot = replace(snapshot, unlike=unlike, differing=differing)
            self.of_ranks = snapshot
        self._tell_whom_to_follow()
        if self.tracker.learnt.all_began:
            self.inbox.switchboard.hang_up()
        late = [
            name
            for name, host in snapshot.hosts.items()
            if host.report_age_s - absent_s > 2 * self.tracker.silent_after_s
            and now > self._adopting_until.get(name, 0)
        ]
        if len(late) > _FEW_HOSTS:  # The cause may be load, to which logins would only add.
            patience_s = min(self.cluster.job.timeouts.host_s / 4, 15)
            late = [name for name in late if snapshot.hosts[name].report_age_s > patience_s]
        for name in {*closed, *late} - self._fleet.callers.keys():
            self._fleet.redial(self.cluster.target(name))
        return snapshot

    def next_snapshot(self) -> Snapshot:
        """Hurries only when there is news: the head may share its cores with ranks."""
        self.clock.wait(_QUIET_TURN_S, unless=self.inbox.is_urgent)
        self.clock.wait(max(0, self._turn_began + self._turn_s - self.clock.now()))
        self._turn_began = self.clock.now()
        self.inbox.is_urgent.clear()
        return self.snapshot()

    def ask(
        self, request: Request[R], deadline_s: float = 2, hosts: Iterable[str] | None = None
    ) -> dict[str, R]:
        """Asks those of `hosts`, or of all, that are answering. One that fails to is left out."""
        names = self.answering(self.agents if hosts is None else hosts)
        return self._fleet.ask_each(request, names, deadline_s + len(names) * _ANSWER_S).results

    def answering(self, hosts: Iterable[str]) -> list[str]:
        self.read_inbox()
        now, connected = self.clock.now(), filter(self._fleet.is_connected, hosts)
        return [name for name in connected if not self.tracker.is_silent(name, now)]

    def _examine(
        self, request: control.Examine, deadline_s: float, hosts: Iterable[str]
    ) -> list[Evidence]:
        found = self.ask(request, deadline_s, hosts)
        self.gpus.update({host: each.gpus for host, each in found.items() if each.gpus})
        self.tracker.has_gpus = bool(self.gpus)
        return [evidence for each in found.values() for evidence in each.ranks]

    def hosts_of(self, ranks: Sequence[int]) -> set[str]:
        return {self.host_of[rank] for rank in ranks}

    def look_closer(self, look: Look) -> Snapshot:
        """A snapshot with stacks, and with reports that are newer than the stacks."""
        request = control.Examine(_PY_SPY_HINT)
        found = self._examine(request, _EVIDENCE_DEADLINE_S + self._turn_s, look.stacks)
        updates = self.ask(control.ReportNow(), 0.3 + self._turn_s, look.reports)
        self.read_inbox()
        for host, update in updates.items():
            if update.host.attempt:
                self._take_status(host, Unfolder().unfold(update, []), self.clock.now())
        return replace(self.snapshot(), evidence={each.rank: each for each in found})

    def ask_libraries(self, snapshot: Snapshot, blamed: Sequence[int]) -> None:
        """Asks the blamed ranks and a few others, where there is a library that may answer."""
        some = range(min(len(snapshot.ranks), _MOST_LIBRARIES_ASKED))
        ranks = dict.fromkeys([*blamed[:_MOST_LIBRARIES_ASKED], *some])
        recorded = tuple(
            rank
            for rank in ranks
            if any(each.keeps_record for each in libraries.joined_by(snapshot.ranks[rank]))
        )
        if recorded:
            request, hosts = control.AskLibraries(recorded), self.hosts_of(list(ranks))
            answers = self.ask(request, _LIBRARIES_ANSWER_S, hosts).values()
            self.library_reports += [report for answer in answers for report in answer.reports]

    def consult_nccl(self, snapshot: Snapshot, is_doomed: bool) -> status_port.Consulted | None:
        if not launches.is_steady(snapshot):
            return None
        known = (host for host in dict.fromkeys(snapshot.host_of) if host != UNKNOWN_HOST)
        hosts = [host for host in known if not snapshot.hosts[host].silent]
        return status_port.consult(self._fleet, hosts, is_doomed, self.clock.wait)

    def with_stacks_of(self, snapshot: Snapshot, ranks: Sequence[int]) -> Snapshot:
        """Asks again for a few doomed ranks. Where cores are scarce, all at once is too slow."""
        extra_s = _SECOND_LOOK_EXTRA_S
        request = control.Examine(_PY_SPY_HINT, tuple(ranks), extra_s=extra_s, doomed=True)
        again = self._examine(request, _EVIDENCE_DEADLINE_S + extra_s, self.hosts_of(ranks))
        found = {each.rank: each for each in again if each.threads or each.native}
        return replace(snapshot, evidence={**snapshot.evidence, **found})

    def with_native_frames(
        self, snapshot: Snapshot, ranks: Sequence[int], budget_s: float
    ) -> Snapshot:
        evidence = dict(snapshot.evidence)
        request = control.Examine(_PY_SPY_HINT, tuple(ranks), native_s=budget_s, doomed=True)
        for each in self._examine(request, budget_s + 0.5, self.hosts_of(ranks)):
            evidence[each.rank] = replace(evidence[each.rank], spinning=each.spinning)
        return replace(snapshot, evidence=evidence)
