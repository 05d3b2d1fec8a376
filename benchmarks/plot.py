"""Draws the fault table's times for the docs."""

from __future__ import annotations

import json
from typing import Any

from benchmarks.common import RESULTS
from benchmarks.faults import LIMIT_S, TOOLS, WATCHED_S
from testbed.hosts import CHECKOUT

_COLOURS = ("#1b7f5a", "#9aa5b1", "#e0a030", "#4a6fb5")


def draw() -> dict[str, Any]:
    from matplotlib.figure import Figure

    table = json.loads((RESULTS / "faults.json").read_text())
    del table["kill_launcher"]
    figure = Figure((8, 5.4), layout="constrained")
    axes = figure.subplots()
    for row, cells in enumerate(table.values()):
        for index, (tool, colour) in enumerate(zip(TOOLS, _COLOURS, strict=True)):
            took_s, y = cells[tool]["exit_s"], row + (index - 1.5) * 0.2
            style = {"alpha": 1 if took_s else 0.3, "label": None if row else tool}
            axes.barh(y, took_s or WATCHED_S, 0.18, color=colour, **style)
            if took_s is None:
                axes.plot(WATCHED_S + 0.5, y, ">", color=colour, markersize=4)
    axes.set_yticks(range(len(table)), [name.replace("_", " ") for name in table])
    axes.invert_yaxis()
    axes.set_xlabel(f"seconds from the fault to exit (limits of {LIMIT_S} s; pale: still running)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(CHECKOUT / "docs/faults.png", dpi=100)
    return {}
