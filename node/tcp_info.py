"""Asks Linux whether the other end of a TCP connection still answers."""

from __future__ import annotations

import contextlib
import socket
import struct
import sys

from . import wire

# Of Linux's tcp_info: retransmissions, probes, and milliseconds since data and an acknowledgement.
_TCP_INFO = struct.Struct("=2xBB48xII")


def is_unreachable(connection: socket.socket, seconds: float) -> bool:
    """Whether the other machine, though asked again, has sent nothing for this long.

    Keepalives stop while bytes are in flight, and TCP_USER_TIMEOUT would also condemn a peer
    that only leaves its bytes unread. Where the system does not tell, the answer is False.
    """
    info = b""
    if sys.platform == "linux" and wire.is_tcp(connection):
        with contextlib.suppress(OSError):  # sandboxes may lack the option
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    if len(info) < _TCP_INFO.size:  # qemu-user passes on only the first four bytes
        return False
    retransmissions, probes, *silences = _TCP_INFO.unpack(info)
    return bool(retransmissions + probes > 1 and min(silences) > 1000 * seconds)
