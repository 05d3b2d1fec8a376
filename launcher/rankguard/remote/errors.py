"""Why a host could not be reached, in the user's terms."""

from __future__ import annotations

import re

# (pattern in what OpenSSH, the system or the agent said, cause, advice)
_CAUSES = [
    (
        r"rankguard-boot: (cannot write.*)",
        "{}",
        "Free some space there, or set RANKGUARD_TMPDIR to a local directory that every host has.",
    ),
    (r"rankguard-boot: (.*)", "{}", "Install Python 3.8 or later there, or set python."),
    (
        r"IDENTIFICATION HAS CHANGED|Host key for .* has changed|REVOKED HOST KEY",
        "the host key has changed",
        "If the host was reinstalled, run `ssh-keygen -R HOST` and log in once. If not, stop: "
        "someone may be intercepting the connection.",
    ),
    (
        r"Host key verification failed",
        "the host key is not known",
        "Log in once with `ssh HOST` and verify the key, or set ssh.accept_new_host_keys: true.",
    ),
    (
        r"Permission denied|Too many authentication failures",
        "the login was denied",
        "Add your key with `ssh-copy-id HOST`, load it with `ssh-add`, or set ssh.user and "
        "ssh.identity_file.",
    ),
    (
        r"Could not resolve hostname",
        "the name does not resolve",
        "Check the spelling, or add the host to DNS, /etc/hosts or ~/.ssh/config.",
    ),
    (
        r"Connection refused",
        "the SSH connection was refused",
        "Start sshd there, or set the right ssh.port.",
    ),
    (
        r"No route to host|Network is unreachable",
        "the host is unreachable",
        "Check that it is up and that its link is.",
    ),
    (
        r"timed out",
        "the SSH connection timed out",
        "Check that the host is up, and that no firewall drops SSH. For a slow network, raise "
        "ssh.connect_timeout.",
    ),
]


class UnreachableError(Exception):
    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause)
        self.advice = advice


def explain(said: str) -> UnreachableError:
    for pattern, cause, advice in _CAUSES:
        match = re.search(pattern, said)
        if match:
            return UnreachableError(cause.format(*match.groups()), advice)
    last_words = said.strip().rpartition("\n")[2][:200] or "it said nothing"
    return UnreachableError(
        f"the agent did not start: {last_words}",
        "Check that `ssh HOST python3 -V` (under Slurm, `srun python3 -V`) works without a prompt.",
    )
