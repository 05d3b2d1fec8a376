"""A run's report, as data and as text."""

from __future__ import annotations

from typing import Any

from rankguard.cli.verdicts import stacks_text, verdict_text, wrapped
from rankguard.runs.directory import FORMAT, RunDirectory


def gather(run: RunDirectory, state: str) -> dict[str, Any]:
    """`result.json`, with what else the directory holds. A live run has no last verdict yet."""
    events = list(run.events())
    result = run.read("result.json") or {"format": FORMAT, "exit_status": None, "attempts": []}
    attempts = result["attempts"]
    if not attempts:
        attempts += [
            {"verdict": event["verdict"]} for event in events if event["type"] == "verdict"
        ]
        attempts.append({"verdict": None})
    for number, attempt in enumerate(attempts, 1):
        attempt["stacks"] = run.read(f"attempt-{number}/stacks.json")
        attempt["timeline"] = run.read(f"attempt-{number}/timeline.json")
    warnings = [event["message"] for event in events if event["type"] == "warning"]
    about = {"run": run.read("run.json")["name"], "state": state, "directory": str(run.path)}
    return {**result, **about, "warnings": warnings}


def report_text(found: dict[str, Any]) -> str:
    parts = [f"{found['run']}: {found['state']}\nLogs: {found['directory']}/logs"]
    for number, attempt in enumerate(found["attempts"], 1):
        verdict = verdict_text(attempt["verdict"]) if attempt["verdict"] else "No verdict yet."
        parts.append(f"Attempt {number}. {verdict}")
    if found["warnings"]:
        parts.append("\n".join(["Warnings:", *(wrapped(w, "  ") for w in found["warnings"][-20:])]))
    taken = [
        (n, attempt["stacks"])
        for n, attempt in enumerate(found["attempts"], 1)
        if attempt["stacks"]
    ]
    for number, record in taken[-1:]:
        parts.append(f"Stacks of attempt {number}, innermost frame first:\n\n{stacks_text(record)}")
    return "\n\n".join(parts)
