"""Which of the head's variables go to the ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping

from rankguard.job import allocation
from rankguard.job.allocation.scheduler import Scope

# The head's environment goes to the ranks, as with horovodrun, but for what the launcher sets...
_LAUNCHERS_OWN = re.compile(
    r"_|PWD|OLDPWD|SHLVL|RANKGUARD_(JOB|GUARD)|PMIX?_\w+|OMPI_(?!MCA_)\w+"
    r"|HOROVOD_((LOCAL_|CROSS_)?(RANK|SIZE)|CONTROLLER|GLOO_(IFACE|RENDEZVOUS_\w+))"
)
# ...and what describes one machine or one login.
_HOSTS_OWN = re.compile(
    r"HOME|USER|LOGNAME|SHELL|HOSTNAME|HOST|MAIL|DISPLAY|TMPDIR|TMP|TEMP|KRB5CCNAME"
    r"|(SSH|XDG|DBUS|TMUX|GPG)\w*|\w*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)


def to_ranks(environ: Mapping[str, str], local: bool) -> dict[str, str]:
    schedulers = allocation.scopes(environ)
    others = {
        name: value
        for name, value in environ.items()
        if name not in schedulers
        and not (_LAUNCHERS_OWN.fullmatch(name) or (not local and _HOSTS_OWN.fullmatch(name)))
    }
    return {**others, **scheduler_only(environ, local)}


def scheduler_only(environ: Mapping[str, str], local: bool) -> dict[str, str]:
    """For `defaults: mpirun`: what its ranks would have had from the scheduler that we hide."""
    reach = (Scope.JOB, Scope.HOST) if local else (Scope.JOB,)
    found = {name: environ[name] for name, it in allocation.scopes(environ).items() if it in reach}
    return {**found, **allocation.limits(environ)} if local else found


def to_mpirun(environ: Mapping[str, str]) -> dict[str, str]:
    """Hides the scheduler's variables, or mpirun would use it to find hosts and start daemons."""
    hidden = allocation.scopes(environ)
    return {name: value for name, value in environ.items() if name not in hidden}
