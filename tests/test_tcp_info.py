"""Judging a silent peer from what the system says of its connection."""

import errno
import socket
import struct

import pytest

from node.tcp_info import is_unreachable

# Retransmitted five times, with nothing heard for a minute.
SILENT = struct.pack("=2xBB48xII", 5, 0, 60_000, 60_000)


class Answering(socket.socket):
    def getsockopt(self, *_):
        if isinstance(self.answer, OSError):
            raise self.answer
        return self.answer


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (SILENT, True),
        (SILENT[:4], False),  # as under qemu-user
        (b"", False),
        (OSError(errno.ENOPROTOOPT, "Protocol not available"), False),
    ],
)
def test_a_peer_is_given_up_only_on_a_whole_answer(answer, expected):
    with Answering() as connection:
        connection.answer = answer
        assert is_unreachable(connection, 10) is expected


def test_a_live_peer_is_reachable():
    listener = socket.create_server(("127.0.0.1", 0))
    with listener, socket.create_connection(listener.getsockname()) as connection:
        assert not is_unreachable(connection, 0)
