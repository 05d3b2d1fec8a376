"""Asks the job's own Python, with the job's own environment, what is installed."""

from __future__ import annotations

import json
import os
from typing import Any

from rankguard.agent import environment, tools

_PREFIX = "rankguard-probe:"
_INVENTORY = """
import importlib.metadata, platform
found = {"python": platform.python_version()}
for name, distributions in [
    ("mpi4py", ["mpi4py"]),
    ("horovod", ["horovod"]),
    ("tensorflow", ["tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tf-nightly"]),
]:
    for distribution in distributions:
        try:
            found.setdefault(name, importlib.metadata.version(distribution))
        except importlib.metadata.PackageNotFoundError:
            pass
if "mpi4py" in found:
    try:
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        found["mpi4py_library"] = MPI.Get_library_version()
    except Exception as error:
        found["mpi4py_error"] = f"{type(error).__name__}: {error}"
"""
_HOROVOD = """
import ctypes
found = {}
try:
    import horovod.tensorflow as hvd
    found.update(mpi=bool(hvd.mpi_built()), gloo=bool(hvd.gloo_built()))
    if found["mpi"]:
        text, length = ctypes.create_string_buffer(16384), ctypes.c_int()
        hvd.mpi_ops._basics.MPI_LIB_CTYPES.MPI_Get_library_version(text, ctypes.byref(length))
        found["library"] = text.value.decode(errors="replace")
except Exception as error:
    found["error"] = f"{type(error).__name__}: {error}"
"""


def _run(spec: dict[str, Any], words: list[str], timeout_s: float) -> tools.Ran:
    directory = environment.workdir(spec)
    return tools.run(
        environment.command(spec, words),
        timeout_s,
        env=environment.environment(spec, os.environ),
        cwd=directory if os.path.isdir(directory) else "/",
    )


def _ask_python(spec: dict[str, Any], code: str, timeout_s: float) -> dict[str, Any]:
    python = "python" if spec["setup"] else os.path.expanduser(spec["python"])
    code += f"\nimport json; print('\\n{_PREFIX}' + json.dumps(found))"
    ran = _run(spec, [python, "-c", code], timeout_s)
    if ran.status is None:
        raise TimeoutError(f"Python did not answer in {timeout_s:.0f} s")
    answer = ran.out.partition(_PREFIX)[2].partition("\n")[0]
    last_words = ran.err.strip().rpartition("\n")[2] or f"exit status {ran.status}"
    return dict(json.loads(answer)) if answer else {"error": last_words}


def inventory(spec: dict[str, Any], timeout_s: float) -> dict[str, Any]:
    found = _ask_python(spec, _INVENTORY, timeout_s)
    banner = _run(spec, ["mpirun", "--version"], timeout_s)
    return {**found, "mpirun": banner.out if banner.status == 0 else ""}


def horovod(spec: dict[str, Any], timeout_s: float) -> dict[str, Any]:
    return _ask_python(spec, _HOROVOD, timeout_s)
