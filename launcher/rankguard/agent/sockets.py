"""Tells data that a rank moves over TCP from the polling and heartbeats of its libraries.

/proc/PID/io leaves out `send` and `recv`, so the bytes come from the kernel's socket diagnostics,
as those of `ss` do. Any user may ask for them.
"""

from __future__ import annotations

import logging
import os
import socket
import struct
import time
from contextlib import suppress
from functools import lru_cache
from typing import Iterator, NamedTuple

from rankguard.agent import processes

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO = 2
_CARRYING_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # ESTABLISHED, FIN_WAIT1 and 2, CLOSE_WAIT
_HEADER = struct.Struct("IHH8x")  # nlmsghdr: length, type, flags
_REQUEST = struct.Struct("BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions, states
_SOCKET = struct.Struct("56xII4xI")  # inet_diag_msg: bytes unread, bytes unacknowledged, inode
_ATTRIBUTE = struct.Struct("HH")
_TCP_INFO = struct.Struct(
    "120xQQ16xII"
)  # tcp_info: bytes acknowledged and received, data segments in and out

_SHARED_FOR_S = 0.1
_QUEUES_SHARED_FOR_S = 0.5  # These are sampled all through a job, and not only in a stall.
_BULK_SEGMENT_BYTES = 512
_SEGMENTS_A_WAKE = 4
_LOPSIDED = 4
_QUEUE_BYTES = 20_000  # A delayed acknowledgement leaves less, even with jumbo frames.

_log = logging.getLogger(__name__)


class Traffic(NamedTuple):
    """One connection's counters."""

    written: int = 0
    delivered: int = 0
    read: int = 0
    segments: int = 0

    def since(self, earlier: Traffic) -> Traffic:
        return Traffic(*(max(0, new - old) for new, old in zip(self, earlier)))

    @property
    def sent(self) -> int:
        return max(self.written, self.delivered)


class Wakes(NamedTuple):
    """Which of a process's threads ran while some traffic passed."""

    own: int  # This counts the wake-ups of threads that are neither a library's nor in a call.
    main: bool  # True if the main thread is one of those, and woke.
    library: bool


def is_work(lately: Traffic, in_this_stall: Traffic, wakes: Wakes) -> bool:
    """The kernel does not say which thread used a socket, so this goes by who was awake."""
    moved = lately.sent + lately.read
    if not moved:
        return False
    if moved >= _BULK_SEGMENT_BYTES * lately.segments:
        return bool(wakes.own) or not wakes.library
    # Horovod exchanges small messages every millisecond or so, even while the job hangs.
    if not wakes.own or (wakes.library and lately.segments > _SEGMENTS_A_WAKE * wakes.own):
        return False
    # Small questions and answers in the background are heartbeats, such as gRPC's.
    less, more = sorted((in_this_stall.sent, in_this_stall.read))
    return wakes.main or more > _LOPSIDED * less


def inodes_of(pid: int) -> list[int]:
    inodes = []
    for descriptor in processes.numbered(f"/proc/{pid}/fd"):
        with suppress(OSError):  # It has been closed since.
            target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
            if target.startswith("socket:["):
                inodes.append(int(target[8:-1]))
    return inodes


def congested() -> frozenset[int]:
    """The inodes of the connections on which much data waits to reach another host."""
    return _congested(int(time.monotonic() / _QUEUES_SHARED_FOR_S))


@lru_cache(maxsize=1)
def _congested(_moment: int) -> frozenset[int]:
    found = set()
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, struct.error):
            for message in _dump(family):
                _, unacknowledged, inode = _SOCKET.unpack_from(message)
                if unacknowledged > _QUEUE_BYTES and message[8:24] != message[24:40]:
                    found.add(inode)
    return frozenset(found)


def held_by(pid: int) -> dict[int, Traffic]:
    """The process's TCP connections, by inode."""
    inodes = inodes_of(pid)
    every = _connections(int(time.monotonic() / _SHARED_FOR_S)) if inodes else {}
    return {inode: every[inode] for inode in inodes if inode in every}


@lru_cache(maxsize=1)
def _connections(_moment: int) -> dict[int, Traffic]:
    """A host's ranks share one answer."""
    found: dict[int, Traffic] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            found.update(map(_parse, _dump(family)))
        except (OSError, struct.error) as error:
            _log_once(f"the kernel gave no socket diagnostics: {error!r}")
    return found


@lru_cache(maxsize=16)
def _log_once(message: str) -> None:
    _log.warning(message)


def _aligned(length: int) -> int:
    return max(4, (length + 3) & ~3)


def _dump(family: int) -> Iterator[bytes]:
    body = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _CARRYING_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(0.2)
        kernel.send(
            _HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + body
        )
        while True:
            data, at = kernel.recv(1 << 16), 0
            while at < len(data):
                length, kind, _ = _HEADER.unpack_from(data, at)
                if kind != _SOCK_DIAG_BY_FAMILY:  # The end and an error both carry a status.
                    (status,) = struct.unpack_from("i", data, at + _HEADER.size)
                    if status < 0:
                        raise OSError(-status, os.strerror(-status))
                    return
                yield data[at + _HEADER.size : at + length]
                at += _aligned(length)


def _parse(message: bytes) -> tuple[int, Traffic]:
    unread, unacknowledged, inode = _SOCKET.unpack_from(message)
    at = _SOCKET.size
    while at < len(message):
        length, kind = _ATTRIBUTE.unpack_from(message, at)
        if kind == _INET_DIAG_INFO:
            # An old kernel sends fewer fields.
            info = message[at + _ATTRIBUTE.size : at + length].ljust(_TCP_INFO.size, b"\0")
            delivered, received, *segments = _TCP_INFO.unpack_from(info)
            written = delivered + unacknowledged
            return inode, Traffic(written, delivered, received - unread, sum(segments))
        at += _aligned(length)
    return inode, Traffic()
