"""The two ends of a route: a connection that carries bytes one way, from arena to arena.

Neither end ever blocks. They run in the session's own thread, so a transfer that has been
reported touches its buffer no more.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any

from . import tcp_info, wire
from .ledger import Ledger

# The receiver's ticket, and how many bytes follow: negated for a failure.
_HEADER = struct.Struct("<qq")
_CHUNK_BYTES = 256 << 10  # also the most that one route moves before others get a turn
_RECORD_BYTES = 16 << 10
_REASON_CHARACTERS = 4096
_SILENCE_SECONDS = 3.5  # about as patient as the master is with a node


class PendingTransfer:
    """What is left to move of a `send` or a `receive`."""

    def __init__(
        self,
        ticket: int,
        after: Any,
        view: memoryview,
        spans: list[Any],
        tag: int,
        is_needed: bool,
        note_moved: Callable[[int], None],
    ) -> None:
        self.ticket = ticket
        self.after = after
        self.tag = tag  # the receive's ticket, which marks its chunks
        self.is_needed = is_needed  # whether later work fails with it
        self.spans = [span for span in reversed(spans) if span[0] < span[1]]
        self._view = view
        self._note_moved = note_moved

    def peek(self, limit: int) -> memoryview:
        start, stop = self.spans[-1]
        return self._view[start : min(stop, start + limit)]

    def advance(self, count: int) -> None:
        self._note_moved(count)
        start, stop = self.spans.pop()
        if start + count < stop:
            self.spans.append((start + count, stop))


class End:
    def __init__(
        self, connection: socket.socket, selector: selectors.BaseSelector, ledger: Ledger
    ) -> None:
        self.transfers: dict[int, PendingTransfer] = {}  # by ticket, oldest first
        self.has_more = False  # it could go on at once, whatever the selector says
        self._connection = connection
        self._selector = selector
        self._ledger = ledger
        self._interest = 0
        self._is_signalled = False
        connection.setblocking(False)
        wire.probe_when_idle(connection, 1)
        self._watch(selectors.EVENT_READ)

    def add(self, transfer: PendingTransfer) -> None:
        self.transfers[transfer.ticket] = transfer

    def receive(self) -> None:
        """The selector found the connection ready."""
        self._is_signalled = True

    def tend(self) -> None:
        """Moves what can be moved now. Raises OSError if the connection is broken."""
        raise NotImplementedError

    def check_progress(self) -> None:
        if tcp_info.is_unreachable(self._connection, _SILENCE_SECONDS):
            raise TimeoutError("the other node acknowledges nothing")

    def finish(self, transfer: PendingTransfer, failure: Any = None) -> None:
        del self.transfers[transfer.ticket]
        self._ledger.end(transfer.ticket, failure, is_inherited=transfer.is_needed)

    def close(self) -> None:
        self._watch(0)
        # A reset, or the kernel would go on trying to deliver what nobody wants.
        with contextlib.suppress(OSError):
            no_linger = struct.pack("ii", 1, 0)
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self._connection.close()

    def _watch(self, interest: int) -> None:
        if interest == self._interest:
            return
        if not interest:
            self._selector.unregister(self._connection)
        elif self._interest:
            self._selector.modify(self._connection, interest, self)
        else:
            self._selector.register(self._connection, interest, self)
        self._interest = interest


class Sender(End):
    """Sends in order, and in chunks, so that a send can be given up half way."""

    _unsent = memoryview(b"")

    def tend(self) -> None:
        if self._is_signalled:
            self._expect_silence()
        elif self._unsent or not self._next_send():
            self.has_more = False
            return
        self._is_signalled = self.has_more = False
        self._unsent = self._unsent or memoryview(self._next_chunks())
        if self._unsent:
            self._write()
            self.has_more = not self._unsent and self._next_send() is not None
            self._watch(selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0))

    def _expect_silence(self) -> None:
        try:
            self._connection.recv(1)
        except wire.WOULD_BLOCK:
            return
        raise ConnectionResetError("the other node closed the connection")

    def _next_send(self) -> PendingTransfer | None:
        """The oldest, if its bytes are ready."""
        send = next(iter(self.transfers.values()), None)
        return send if send and self._ledger.have_ended(send.after) else None

    def _next_chunks(self) -> bytes:
        parts: list[Any] = []
        room = _CHUNK_BYTES
        while room and (send := self._next_send()):
            if failure := self._ledger.first_failure(send.after):
                reason = wire.pack(_as_undelivered(*failure))
                parts += _HEADER.pack(send.tag, -len(reason)), reason
            else:
                pieces, before = [], room
                while room and send.spans:
                    pieces.append(send.peek(room))
                    send.advance(len(pieces[-1]))
                    room -= len(pieces[-1])
                parts += _HEADER.pack(send.tag, before - room), *pieces
            if failure or not send.spans:
                self.finish(send, failure)
        return b"".join(parts)

    def _write(self) -> None:
        is_long = len(self._unsent) > _RECORD_BYTES
        if is_long:
            wire.hold_small_packets(self._connection, True)
        try:
            while self._unsent:
                self._unsent = self._unsent[self._connection.send(self._unsent) :]
            del self._unsent  # even an empty view would keep the chunk
        except wire.WOULD_BLOCK:
            pass
        if is_long:
            wire.hold_small_packets(self._connection, False)


class Receiver(End):
    """Leaves early bytes with TCP until their place is free, which also slows their sender."""

    _header = b""
    _ticket = _left = 0  # of the chunk that is arriving
    _failure: bytearray | None = None  # what has come of one that is sent in place of bytes
    _newest = 0  # a chunk for an older ticket that is not listed was given up

    def add(self, transfer: PendingTransfer) -> None:
        super().add(transfer)
        self._newest = max(self._newest, transfer.ticket)

    def tend(self) -> None:
        if self._interest and not (self._is_signalled or self.has_more):
            return
        self._is_signalled = self.has_more = False
        try:
            may_go_on = self._read()
            self.has_more = may_go_on and self._is_buffered()
            self._watch(selectors.EVENT_READ if may_go_on else 0)
        except wire.WOULD_BLOCK:
            self._watch(selectors.EVENT_READ)

    def _read(self) -> bool:
        """Reads for one turn. Returns False if it has come to a chunk that must wait."""
        room = _CHUNK_BYTES
        while room > 0:
            if not self._left:
                self._read_header()
                room -= _HEADER.size
                continue
            receive = self.transfers.get(self._ticket)
            if self._ticket > self._newest or (
                receive and not self._ledger.have_ended(receive.after)
            ):
                return False
            is_data = receive and self._failure is None
            place = receive.peek(self._left) if receive and is_data else bytearray(self._left)
            if not (count := self._connection.recv_into(place)):
                raise ConnectionResetError("the other node closed the connection")
            self._left -= count
            room -= count
            if self._failure is not None:
                self._failure += place[:count]
                if receive and not self._left:
                    self.finish(receive, wire.unpack(bytes(self._failure)))
            elif receive:
                receive.advance(count)
                if not receive.spans:
                    self.finish(receive)
                    if not self._is_buffered():  # a device may be waiting for just this
                        break
        return True

    def _is_buffered(self) -> bool:
        """Whether TLS holds bytes that the selector cannot know of."""
        return isinstance(self._connection, ssl.SSLSocket) and self._connection.pending() > 0

    def _read_header(self) -> None:
        if not (received := self._connection.recv(_HEADER.size - len(self._header))):
            raise ConnectionResetError("the other node closed the connection")
        self._header += received
        if len(self._header) == _HEADER.size:
            self._ticket, length = _HEADER.unpack(self._header)
            self._header, self._left = b"", abs(length)
            self._failure = bytearray() if length < 0 else None
            if not 0 < self._left <= _CHUNK_BYTES:
                raise wire.ProtocolError(f"a chunk of {self._left} bytes is out of range")


def _as_undelivered(kind: str, text: str, origin: int) -> tuple[str, str, int]:
    """The failure that another node gets in place of bytes that could not be made."""
    if kind != wire.UNDELIVERED:
        text = f"work that it needs failed on another device: {text[:_REASON_CHARACTERS]}"
    return wire.UNDELIVERED, text, origin
