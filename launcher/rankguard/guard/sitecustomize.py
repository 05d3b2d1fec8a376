"""Python imports this at start-up: the shim puts a copy of it first on PYTHONPATH."""

import os
import sys


def _run_the_one_we_hide() -> None:
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize" and sys.version_info >= (3, 8):
    try:
        from rankguard.guard.startup import arm

        arm()
    except Exception as error:
        sys.stderr.write("rankguard: this process runs unguarded: " + repr(error) + "\n")
    _run_the_one_we_hide()
