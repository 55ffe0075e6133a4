"""What master and node say to each other. docs/protocol.md describes the conversation."""

from __future__ import annotations

import socket
import ssl
import struct
from collections import deque
from collections.abc import Container, Iterable
from typing import Any

import msgpack

PROTOCOL = 8
DEFAULT_PORT = 18861
SERVICE_TYPE = "_clspan._tcp.local."

MAX_GREETING = 1 << 20
MAX_MESSAGE = 64 << 20
MAX_SOURCE = 8 << 20
MAX_SPANS = 1 << 14  # in one transfer
ANSWER_KERNEL = "clspan_answer"  # is run when it is described, and what it writes is sent too
# With this option a program is only compiled. As a macro, it also keeps PoCL's cache from returning
# the unlinked code to a real build.
UNLINKED = "-DCLSPAN_UNLINKED"
MAX_ANSWER = 1 << 18
MAX_PRINTED = 16 << 20  # of what one launch prints, the bytes that are kept
HEARTBEAT_SECONDS = 0.5

# Messages of `exchange`.
LEASE = "lease"  # ticket, nbytes, how many of them will be used, device -> the buffer's id
RELEASE = "release"  # ticket, device, buffer ids
DEFINE = "define"  # device, program id, text, options, known-answer check
FORGET = "forget"  # ticket, device, program id
KEEP = "keep"  # device, a graph's number, its steps, the numbers of graphs to forget
RUN = "run"  # ticket, scalars, limit, each device's part -> seconds, values, failures, printed
CANCEL = "cancel"  # tickets
INTRODUCE = "introduce"  # ticket, route, addresses, the other node's instance and session
ATTACH = "attach"  # route, the kinds of transfer that this node makes on it
PART = "part"  # route, reason
STATUS = "status"  # ticket -> the machine's load and health, and what each device is doing
LABEL = "label"  # the name of the runs that follow, for the status

# What a Raspberry Pi reports in a status, in the order of the bits of `vcgencmd get_throttled`.
PI_CONDITIONS = "under-voltage", "frequency capped", "throttled", "soft temperature limit"

# Steps of a command graph. Each begins with its ticket's offset from the run's, and its kind.
STAGE = "stage"  # whether it only moves data, whether it computes, slots, written slots, commands
EXCHANGE = "exchange"  # whether a device waits for it; (offset, kind, route, slot, spans) for each
WAIT = "wait"  # a buffer's slot, the offsets of its sends, and (offset, spans) for each receive
SEND, RECEIVE = "send", "receive"
TRANSFER_TICKETS = 3  # from its offset on: storing the bytes, the send, the receive
RUN_TICKETS = 1 << 24  # the tickets of two runs are at least this far apart
BUFFERS, SCALARS, PROGRAMS = range(3)  # a slot in a command is one of these tables, and an index

NO_TICKET = 0  # in the event that tells of a broken route; its value is (route, reason)

# From a supervisor to its worker. There, a `RUN` is one stage: ticket, tables, the tickets that it
# waits for, those of them that bring its bytes, the stages that it needs, time limit, commands.
DISMISS = "dismiss"  # failed tickets that no stage will name again
SET_UP = "set up"  # the device and the session's state; it comes first
SKIP = "skip"  # ticket, failure, transfers; in place of a run that must fail without running
# From a worker to its supervisor, in place of an answer's ticket.
COMPILING = "compiling"  # what it now begins to compile, or nil when that has ended

# Requests of a data connection.
UPLOAD = "upload"  # buffer, spans, whether to acknowledge; the bytes follow
DOWNLOAD = "download"  # buffer, spans; the bytes come back

# Kinds of failure. A failure is (kind, text, the ticket where it began).
BUILD_FAILED = "build"
REFUSED = "refused"  # the driver rejected a command that moves data
NO_LAUNCH = "no launch"  # it could not compile or launch a kernel, though later it may
BAD_GROUP = "bad group"  # the driver will never run the kernel with that local size
BAD_VALUE = "bad value"  # a number in a buffer does not fit the parameter that it is passed for
CRASHED = "crashed"
TIMED_OUT = "timed out"
CANCELLED = "cancelled"
LOST = "lost"  # device memory written before the given ticket went with a dead worker
UNDELIVERED = "undelivered"  # bytes from another node did not arrive

# The number of rpyc's request for `exchange`. It encodes less than a call by reference.
EXCHANGE_REQUEST = 64

RPYC_CONFIG = {
    "allow_safe_attrs": False,
    "allow_pickle": False,
    "close_catchall": True,
    "sync_request_timeout": None,
}

LENGTH = struct.Struct("!I")
SPAN = struct.Struct("<qq")
PULSE = LENGTH.pack(0)  # an empty frame, from a node on its control connection
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

# Spans shorter than this are gathered, since each send costs a system call and a TLS record.
_SEND_BYTES = 256 << 10


class ProtocolError(ConnectionError):
    """The peer broke the protocol or one of its limits."""


def pack(message: object) -> bytes:
    return bytes(msgpack.packb(message))


def unpack(payload: bytes) -> Any:
    return msgpack.unpackb(payload, use_list=False, strict_map_key=False)


def unpacker() -> Any:
    """Parses messages that arrive back to back on a stream."""
    return msgpack.Unpacker(use_list=False, strict_map_key=False, max_buffer_size=2 * MAX_MESSAGE)


def cancellation(ticket: int) -> tuple[str, str, int]:
    """The failure of a stage that was cancelled."""
    return CANCELLED, "cancelled by an interrupted call; what it wrote must be set again", ticket


def skipping(messages: Iterable[Any], cancelled: Container[int]) -> deque[Any]:
    """The same messages, with a `SKIP` in place of each run that was cancelled."""
    return deque(
        (SKIP, message[1], cancellation(message[1]), message[3])
        if message[0] == RUN and message[1] in cancelled
        else message
        for message in messages
    )


def frame(payload: bytes) -> bytes:
    return LENGTH.pack(checked_length(len(payload), MAX_MESSAGE)) + payload


def checked_length(length: int, limit: int) -> int:
    if length > limit:
        raise ProtocolError(f"a message of {length} bytes is over the limit of {limit}")
    return length


def receive_into(connection: socket.socket, view: memoryview) -> None:
    done, total = 0, len(view)
    while done < total:
        count = connection.recv_into(view[done:])
        if not count:
            raise ConnectionResetError("the connection was closed")
        done += count


def receive_frame(connection: socket.socket, limit: int = MAX_MESSAGE) -> bytes:
    header = bytearray(LENGTH.size)
    receive_into(connection, memoryview(header))
    payload = bytearray(checked_length(LENGTH.unpack(header)[0], limit))
    receive_into(connection, memoryview(payload))
    return bytes(payload)


def send_message(connection: socket.socket, message: object) -> None:
    connection.sendall(frame(pack(message)))


def receive_message(connection: socket.socket, limit: int = MAX_GREETING) -> Any:
    return unpack(receive_frame(connection, limit))


def spans_in(view: memoryview, packed: bytes) -> list[Any]:
    spans = list(SPAN.iter_unpack(packed))
    if not all(0 <= start <= stop <= len(view) for start, stop in spans):
        raise ProtocolError("a transfer reaches outside its buffer")
    return spans


def send_spans(connection: socket.socket, view: memoryview, spans: Iterable[Any]) -> None:
    gathered: list[memoryview] = []
    size = 0
    hold_small_packets(connection, True)
    for start, stop in spans:
        gathered.append(view[start:stop])
        size += stop - start
        if size >= _SEND_BYTES:
            connection.sendall(gathered[0] if len(gathered) == 1 else b"".join(gathered))
            gathered, size = [], 0
    if gathered:
        connection.sendall(b"".join(gathered))
    hold_small_packets(connection, False)


def is_tcp(connection: socket.socket) -> bool:
    return connection.family in (socket.AF_INET, socket.AF_INET6)


def hold_small_packets(connection: socket.socket, hold: bool) -> None:
    """Otherwise each TLS record of 16 KiB passes through the network stack by itself."""
    if hasattr(socket, "TCP_CORK") and is_tcp(connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, hold)


def receive_spans(connection: socket.socket, view: memoryview, spans: Iterable[Any]) -> None:
    for start, stop in spans:
        receive_into(connection, view[start:stop])


def tune(connection: socket.socket) -> None:
    """Sends small messages at once, and lets the kernel notice a peer that vanished."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    probe_when_idle(connection, 3)


def probe_when_idle(connection: socket.socket, seconds: int) -> None:
    """Sends a keepalive this often. The fourth in a row without an answer ends the connection."""
    if is_tcp(connection):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (
            ("TCP_KEEPIDLE", seconds),
            ("TCP_KEEPINTVL", seconds),
            ("TCP_KEEPCNT", 4),
        ):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def hang_up(connection: socket.socket) -> None:
    """Wakes whichever thread is blocked on the connection. That thread closes it."""
    try:
        # Not SSLSocket.shutdown, which would let its owner's next send go out unencrypted.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
    except OSError:
        return


class Channel:
    """Each side adds `recv`, `send` and `close`, without rpyc's compression and copying."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.closed = False

    def poll(self, timeout: object) -> bool:
        return True  # recv blocks instead
