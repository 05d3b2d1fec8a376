"""The result of one check, on the hosts for which it came out the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from rankguard.remote.fleet import Answers

Status = Literal["fail", "unknown", "warn", "pass", "skipped"]
WORST_FIRST = ("fail", "unknown", "warn", "pass", "skipped")


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    advice: str = ""
    name: str = ""
    hosts: tuple[str, ...] = ()

    @property
    def blocks(self) -> bool:
        return self.status in ("fail", "unknown")


def folded(name: str, by_host: Mapping[str, Finding]) -> list[Finding]:
    alike: dict[Finding, list[str]] = {}
    for host, finding in by_host.items():
        alike.setdefault(finding, []).append(host)
    return [replace(finding, name=name, hosts=tuple(hosts)) for finding, hosts in alike.items()]


def unanswered(name: str, answers: Answers) -> list[Finding]:
    advice = "Run the check again. If it recurs, look for a hung mount or an overloaded host."
    return folded(name, {h: Finding("unknown", why, advice) for h, why in answers.errors.items()})


def judged(name: str, answers: Answers, judge: Callable[[str, Any], Finding]) -> list[Finding]:
    by_host = {host: judge(host, result) for host, result in answers.results.items()}
    return folded(name, by_host) + unanswered(name, answers)


def usual(values: Mapping[str, Any]) -> Any:
    """The commonest value that is not empty. In a tie, that of the host named first."""
    counts = Counter(value for value in values.values() if value)
    return counts.most_common(1)[0][0] if counts else None


def compared(name: str, what: str, values: Mapping[str, str | None], advice: str) -> list[Finding]:
    """Fails the hosts whose value is not the usual one."""
    norm = usual(values)

    def judge(value: str | None) -> Finding:
        if norm is None:
            return Finding("skipped", f"no {what} on any host")
        if value == norm:
            return Finding("pass", f"{what} {norm}")
        own = f"{what} {value}" if value else f"no {what}"
        return Finding("fail", f"{own}, where other hosts have {norm}", advice)

    return folded(name, {host: judge(value) for host, value in values.items()})
