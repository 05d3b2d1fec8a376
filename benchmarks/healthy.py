"""Many healthy jobs on loaded CPUs, none of which may be stopped."""

from __future__ import annotations

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.common import lab_with

SEED = int(os.environ.get("SOAK_SEED", "1"))
COUNT = int(os.environ.get("SOAK_COUNT", "100"))


def _healthy_job(seed: int) -> str:
    with lab_with(3) as lab:
        # `auto` is sped up tenfold, to make a false stop the likelier.
        outcome = lab.run(
            f"python jittery.py {seed}", timeouts={"warn_after": "3s", "stop_after": "1m"}
        )
        return f"seed {seed}: {outcome}" if outcome.status else ""


def soak() -> dict[str, Any]:
    """Three jobs at a time, beside a process that spins."""
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        with ThreadPoolExecutor(3) as pool:
            outcomes = list(pool.map(_healthy_job, range(SEED, SEED + COUNT)))
    finally:
        spinner.kill()
    return {"jobs": len(outcomes), "problems": list(filter(None, outcomes))}
