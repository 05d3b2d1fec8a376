"""A run's report, where it stands and where its time went, as data and as text."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from rankguard.cli.render.text import duration_text, printable, share_text, table, time_text
from rankguard.cli.render.verdicts import stacks_text, verdict_text, wrapped
from rankguard.runs import DamagedFileError, accounts, stored
from rankguard.runs.accounts import Accounts, AttemptFacts, Use
from rankguard.runs.directory import RunDirectory
from rankguard.wire.encoding.frozen import frozen
from rankguard.wire.encoding.ranges import counted

T = TypeVar("T")

_MOST_DAMAGE_SHOWN = 10
_MOST_WARNINGS_SHOWN = 20  # This is for each attempt.
_LABELS = {
    Use.USEFUL: "useful {}s",
    Use.START_UP: "start-up",
    Use.STALLS: "stalls",
    Use.RESTARTS: "restarts",
    Use.SAVES: "saves",
    Use.REDONE: "{}s redone",
    Use.QUEUED: "queued",
    Use.ENDING: "ending",
    Use.UNSEEN: "no steps seen",
}


@frozen
class Warned:
    time: float
    attempt: int
    code: str | None
    message: str
    advice: str


@frozen
class AttemptReport:
    facts: AttemptFacts
    verdict: stored.Verdict | None
    stacks: stored.Stacks | None
    timeline: stored.Timeline | None


@frozen
class RunReport:
    run: str
    state: str
    directory: str
    result: stored.Result | None
    attempts: tuple[AttemptReport, ...]
    accounts: Accounts
    warnings: tuple[Warned, ...]
    # What is wrong with each file, or line of one, that could not be used.
    left_out: tuple[str, ...]


def gather(run: RunDirectory, state: str) -> RunReport:
    """`result.json`, with what else the directory holds. A live run has no last verdict yet."""
    damage: list[DamagedFileError] = []

    def if_whole(read: Callable[[], T]) -> T | None:
        try:
            return read()
        except DamagedFileError as error:
            damage.append(error)
            return None

    events, result = if_whole(partial(run.read_events, damage)) or [], run.read_result()
    about, facts = run.read_about(), accounts.read_attempts(run, events, result, damage)
    books = accounts.settle(about.started, facts, time.time() if state == "running" else None)
    if result is None:
        verdicts = {e.attempt: e.verdict for e in events if isinstance(e, stored.VerdictEvent)}
        if not facts or facts[-1].kind is not None:
            facts.append(AttemptFacts(facts[-1].number + 1 if facts else 1))
    else:
        verdicts = {number: each.verdict for number, each in enumerate(result.attempts, 1)}
    attempts = tuple(
        AttemptReport(
            each,
            verdicts.get(each.number),
            if_whole(partial(run.read_stacks, each.number)),
            if_whole(partial(run.read_timeline, each.number)),
        )
        for each in facts
    )
    warnings = _warnings(events, [each.number for each in facts])
    left_out = tuple(dict.fromkeys(map(str, damage)))[-_MOST_DAMAGE_SHOWN:]
    return RunReport(about.name, state, str(run.path), result, attempts, books, warnings, left_out)


def _warnings(events: Sequence[stored.Event], numbers: Sequence[int]) -> tuple[Warned, ...]:
    """Gives each warning its attempt. A warning between two attempts belongs to the later."""
    found, number = [], numbers[0]
    for event in events:
        if isinstance(event, stored.LaunchEvent) and event.attempt in numbers:
            number = event.attempt
        elif isinstance(event, stored.VerdictEvent):
            number = next((each for each in numbers if each > event.attempt), numbers[-1])
        elif isinstance(event, stored.WarningEvent):
            advice = event.stall.advice if event.stall else ""
            found.append(Warned(event.time, number, event.code, event.message, advice))
    return tuple(found)


def report_json(found: RunReport) -> str:
    attempts: list[dict[str, object]] = [
        {"verdict": attempt.verdict, "stacks": attempt.stacks, "timeline": attempt.timeline}
        for attempt in found.attempts
    ]
    if found.result is not None:
        ended = map(vars, found.result.attempts)
        attempts = [known | more for known, more in zip(ended, attempts, strict=True)]
    return stored.to_json(
        {
            "format": stored.FORMAT,
            "exit_status": found.result.exit_status if found.result else None,
            "attempts": attempts,
            "run": found.run,
            "state": found.state,
            "directory": found.directory,
            "warnings": [warning.message for warning in found.warnings],
            "timed_warnings": found.warnings,
            **spending_json(found.accounts),
        }
    )


def course_text(facts: AttemptFacts) -> str:
    """When an attempt ran, and how far it came."""
    ledger = facts.ledger
    if ledger is None:
        return "not launched"
    text = f"launched {time_text(ledger.launched)}"
    if ledger.elapsed_s:
        text += f", {counted(ledger.ranks, 'rank')} for {duration_text(ledger.elapsed_s)}"
    if ledger.began_s is not None:
        text += f", {ledger.unit}s {ledger.first_step:,} to {ledger.last_step:,}"
    return text


def _attempt_text(attempt: AttemptReport, warnings: Sequence[Warned]) -> str:
    number = attempt.facts.number
    own = [warning for warning in warnings if warning.attempt == number]
    lines = [f"Attempt {number}: {course_text(attempt.facts)}."]
    if len(own) > _MOST_WARNINGS_SHOWN:
        lines.append(f"  {counted(len(own) - _MOST_WARNINGS_SHOWN, 'earlier warning')}: see --json")
    given = {"", attempt.verdict.advice if attempt.verdict else ""}
    for warning in own[-_MOST_WARNINGS_SHOWN:]:
        text = wrapped(f"{time_text(warning.time)} warning: {warning.message}", "    ")
        lines.append(text[2:])
        if warning.advice not in given:  # Whoever ends a stalled job by hand gets no other remedy.
            lines.append(wrapped(warning.advice, "    "))
            given.add(warning.advice)
    lines.append(verdict_text(attempt.verdict) if attempt.verdict else "No verdict yet.")
    return "\n".join(lines)


def report_text(found: RunReport) -> str:
    parts = [f"{found.run}: {found.state}\nLogs: {found.directory}/logs"]
    parts.append(spending_text(found.accounts))
    parts += [_attempt_text(attempt, found.warnings) for attempt in found.attempts]
    taken = [(each.facts.number, each.stacks) for each in found.attempts if each.stacks]
    for number, record in taken[-1:]:
        parts.append(f"Stacks of attempt {number}, innermost frame first:\n\n{stacks_text(record)}")
    return "\n\n".join(parts)


def useful_text(books: Accounts) -> str:
    share = books.useful_share
    if share is None:
        return "not known"
    return share_text(share) if books.knows_steps_redone else f"at most {share_text(share)}"


def label(use: Use, books: Accounts) -> str:
    return _LABELS[use].format(books.unit)


def parts(books: Accounts) -> list[tuple[Use, str, str, str]]:
    """Each use that took any time, with its label, its duration and its share."""
    redone = f" ({books.steps_redone:,})"
    return [
        (
            use,
            label(use, books) + redone * (use is Use.REDONE),
            duration_text(lasted_s),
            share_text(lasted_s / books.duration_s),
        )
        for use, lasted_s in books.seconds.items()
        if lasted_s >= 0.0005
    ]


def _roughly(seconds: float) -> str:
    return duration_text(seconds if seconds < 300 else round(seconds / 60) * 60)


def notes(books: Accounts) -> list[str]:
    found = []
    if not books.knows_steps_redone:
        found.append(
            f"A restart counted from 0, and no save was seen before it, so the {books.unit}s "
            "redone are not known. Resume with `rankguard.latest_checkpoint`, or save inside "
            '`rankguard.phase("save")`.'
        )
    if advice := books.interval:
        found.append(
            f"Suggested checkpoint interval: {_roughly(advice.suggested_s)}; it is now about "
            f"{_roughly(advice.present_s)}. A save takes {duration_text(advice.save_s)}, and "
            f"there {'was' if advice.failures == 1 else 'were'} "
            f"{counted(advice.failures, 'failure')} in "
            f"{duration_text(advice.between_failures_s * advice.failures)} of training"
            f"{', which is little to go by' if advice.failures < 3 else ''}."
        )
    return found


def spending_text(books: Accounts) -> str:
    opening = (
        f"Started {time_text(books.started)}. Duration {duration_text(books.duration_s)}. "
        f"Useful share {useful_text(books)}."
    )
    rows = table([row[1:] for row in parts(books)], "  ")
    return "\n".join(filter(None, [opening, rows, *map(wrapped, notes(books))]))


def spending_json(books: Accounts) -> dict[str, object]:
    share, advice = books.useful_share, books.interval
    return {
        "started": books.started,
        "duration_s": round(books.duration_s, 3),
        "useful_share": None if share is None else round(share, 4),
        "spent_s": {use.value: round(lasted_s, 3) for use, lasted_s in books.seconds.items()},
        "unit": books.unit,
        "steps_redone": books.steps_redone if books.knows_steps_redone else None,
        "checkpoint_interval": advice and {k: round(v, 3) for k, v in vars(advice).items()},
    }


@frozen
class Standing:
    run: str
    live: bool
    state: str
    # This is None until the first launch.
    latest: stored.RunStatus | None
    accounts: accounts.Accounts


def _end_of(run: RunDirectory) -> str:
    result = run.read_result()
    return "abandoned" if result is None else str(result.attempts[-1].verdict.kind)


def state_of(run: RunDirectory) -> str:
    return "running" if run.is_live() else _end_of(run)


def standing(run: RunDirectory) -> Standing:
    live, latest = run.is_live(), run.read_status()
    if latest is not None and not live:
        ended = tuple(replace(row, rate=None, state="ended") for row in latest.ranks)
        latest = replace(latest, ranks=ended)
    state = "running" if live else _end_of(run)
    return Standing(run.read_about().name, live, state, latest, accounts.read(run, live))


def status_json(found: Standing) -> str:
    latest = vars(found.latest) if found.latest else {"attempt": 1, "ranks": []}
    spent = spending_json(found.accounts)
    return stored.to_json({"run": found.run, "state": found.state, **latest, **spent})


def status_text(found: Standing) -> str:
    attempt, ranks = (found.latest.attempt, found.latest.ranks) if found.latest else (1, ())
    rows = [
        (
            row.rank,
            row.host,
            next((count for count in (row.step, row.round) if count is not None), "-"),
            "-" if row.rate is None else f"{row.rate:.1f}/s",
            row.phase or "-",
            row.state,
        )
        for row in ranks
    ]
    units = {"step" if row.round is None else "round" for row in ranks if row.step or row.round}
    heading = ("rank", "host", " or ".join(sorted(units)) or "step", "rate", "phase", "state")
    title, spent = f"{found.run}: {found.state}, attempt {attempt}", spending_text(found.accounts)
    return printable(f"{title}\n{spent}\n\n{table([heading, *rows])}")
