"""What ranks, agents and the head agree on: the slot layout and the agent's messages.

Standard library only, Python 3.8 and later. The head sends this code to the hosts, so both ends
of every format here are always of one version.
"""


class WireError(ValueError):
    """Bytes that are not a slot or a message."""
