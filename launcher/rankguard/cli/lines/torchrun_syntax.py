"""Reads torchrun's flags as its own argparse does, and the PET_ variables for them."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from rankguard.cli.lines.translation import OWN_OPTIONS, Question
from rankguard.job.errors import JobError, quoted, suggestion

_VALUES = (
    "nnodes", "nproc-per-node", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf",
    "max-restarts", "monitor-interval", "start-method", "event-log-handler", "role", "log-dir",
    "redirects", "tee", "log-line-prefix-template", "local-ranks-filter",
    "duplicate-stdout-filters", "duplicate-stderr-filters", "node-rank", "master-addr",
    "master-port", "local-addr", "signals-to-handle", "shutdown-timeout",
)  # fmt: skip
_SWITCHES = ("standalone", "module", "no-python", "run-path", "virtual-local-rank")
# No variable stands in for these. The last two are ours.
_FLAGS_ONLY = ("logs-specs", "numa-binding", "print-completion", "hosts", "hostfile")
_SHORT = {
    "module": ["-m"],
    "redirects": ["-r"],
    "tee": ["-t"],
    "hosts": ["-H", "--host"],
    "hostfile": ["-hostfile"],
}


class Setting(NamedTuple):
    value: str
    origin: str  # This is the flag or the variable.


Flags = dict[str, Setting]  # The names have dashes inside, and none in front.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise JobError("torchrun", f"{message}. See `torchrun --help`.")


class _RecordFlag(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, typed: Any = None) -> None:
        if self.dest == "help":
            raise Question("--help")
        namespace.flags[self.dest] = Setting("1" if self.nargs == 0 else values, typed)


def _parser() -> _Parser:
    parser = _Parser(add_help=False)
    for name in (*_VALUES, *_FLAGS_ONLY, *_SWITCHES):
        count = 0 if name in _SWITCHES else None
        parser.add_argument(
            f"--{name}", *_SHORT.get(name, ()), dest=name, action=_RecordFlag, nargs=count
        )
    parser.add_argument("--help", "-h", action=_RecordFlag, nargs=0)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _unknown(word: str) -> JobError:
    flag = word.partition("=")[0]
    if flag in OWN_OPTIONS:
        return JobError(flag, "this option is rankguard's own. Put it before torchrun's options.")
    if flag == "--use-env":
        return JobError(flag, "this is a flag of torch.distributed.launch. Remove it.")
    known = [f"--{name}" for name in (*_VALUES, *_SWITCHES, *_FLAGS_ONLY)]
    return JobError("", f"torchrun has no option {quoted(flag)}. {suggestion(flag, known)}")


def _from_variables(environ: Mapping[str, str]) -> Flags:
    flags = {}
    for name in (*_VALUES, *_SWITCHES):
        variable = "PET_" + name.upper().replace("-", "_")
        value = environ.get(variable, "").strip()
        if value and name in _SWITCHES and not value.isdecimal():
            raise JobError(variable, f"{quoted(value)} will not do. Write 1 or 0.")
        if value and (name in _VALUES or int(value)):
            flags[name] = Setting(value, variable)
    return flags


def split(words: Sequence[str], environ: Mapping[str, str]) -> tuple[Flags, list[str]]:
    """The flags, and the script with its arguments."""
    parser, spelt = _parser(), list(map(_with_dashes, words))
    # argparse would look for abbreviations among the script's arguments too, so it gets a word
    # more at a time, until one of them is the script.
    ends = [end for end, word in enumerate(words, 1) if not word.startswith("-")]
    for end in (*ends, len(words)):
        parsed, unknown = parser.parse_known_args(spelt[:end], argparse.Namespace(flags={}))
        if unknown:
            raise _unknown(unknown[0])
        if parsed.command:
            break
    command = list(words[end - len(parsed.command) :])
    if "--" in command[:2]:  # torchrun's parser drops it on either side of the script.
        command.remove("--")
    return {**_from_variables(environ), **parsed.flags}, command
