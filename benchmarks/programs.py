"""Generated healthy programs, each run bare and guarded.

SOAK_SEEDS=100-199 runs some, and SOAK_SEEDS=parts the few that call each part of each family.
SOAK_AT_ONCE=1 runs one at a time.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.soaking import seeds_in, side_by_side
from testbed.programs.compare import Comparison, compare
from testbed.programs.generate import generate

# From 1000 on they use PyTorch, from 2000 on NCCL, from 3000 on trainers, and from 4000 on JAX.
SEEDS = "0-299,1000-1149,2000-2119,3000-3044,4000-4023"
EACH_PART = (
    "1,2,22,28,67,129,148,153,264,5,11,29,41,47,59,65,263,17,35,53,"
    "1000-1004,1006,1007,1009,1014,1015,1019,1028,1043,2000-2007,3000-3011,4000,4001"
)


@dataclass
class Tally:
    programs: int = 0
    differences: int = 0  # This and the next two count programs.
    generator_faults: int = 0
    false_warnings: int = 0
    stall_warnings: int = 0  # This and the next count warnings, which load can make true.
    straggler_warnings: int = 0
    bare_s: float = 0.0
    guarded_s: float = 0.0

    def add(self, result: Comparison) -> None:
        codes = Counter(warning.code for warning in result.load_warnings)
        self.programs += 1
        self.differences += bool(result.differences)
        self.generator_faults += bool(result.generator_faults)
        self.false_warnings += bool(result.false_warnings)
        self.stall_warnings += codes["stall"]
        self.straggler_warnings += codes["straggler"]
        self.bare_s = round(self.bare_s + result.bare.seconds, 1)
        if result.guarded:
            self.guarded_s = round(self.guarded_s + result.guarded.seconds, 1)


def summarize(results: Iterable[Comparison]) -> dict[str, Any]:
    """Prints each finding as it comes."""
    start = time.monotonic()
    tallies: dict[str, Tally] = {}
    problems = []
    for count, result in enumerate(results, 1):
        tallies.setdefault(result.program.family, Tally()).add(result)
        if result.problems or result.load_warnings:
            print(result, flush=True)
        if result.problems:
            problems.append(f"seed {result.program.seed}: {result.problems[0].splitlines()[0]}")
        if count % 25 == 0:
            print(f"{count} programs in {time.monotonic() - start:.0f} s", flush=True)
    return {
        "problems": problems,
        "seconds": round(time.monotonic() - start),
        "families": {family: asdict(tally) for family, tally in sorted(tallies.items())},
    }


def soak() -> dict[str, Any]:
    seeds = os.environ.get("SOAK_SEEDS", SEEDS)
    seeds = EACH_PART if seeds == "parts" else seeds
    programs = [generate(seed) for seed in seeds_in(seeds)]
    return {"seeds": seeds, **summarize(side_by_side(compare, programs, at_once=2))}
