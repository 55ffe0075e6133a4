"""The master's end of one program's socket: whole messages in and out, within the event loop."""

from __future__ import annotations

import array
import asyncio
import os
import select
import socket
from collections import deque
from collections.abc import Callable

from .protocol import HEADER, Message, words_format

Received = tuple[int, tuple[int, ...], bytes]  # a message's kind, words and payload

_READ_BYTES = 128 << 10


class DriverChannel:
    """Never blocks, so a program that is stopped holds up no other."""

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Received], object],
        on_hangup: Callable[[], object],
    ) -> None:
        connection.setblocking(False)
        self.descriptors: deque[int] = deque()  # that came with messages; the taker closes them
        self.is_closed = False
        self._socket, self._on_message, self._on_hangup = connection, on_message, on_hangup
        self._loop = asyncio.get_running_loop()
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._incoming, self._outgoing = bytearray(), bytearray()
        # One read never brings the descriptors of more than one send.
        self._descriptor_space = socket.CMSG_SPACE(array.array("i").itemsize)
        self._is_reading = self._is_flush_due = self._is_full = False
        # Tells that the program has gone even while its last messages lie unread.
        self._hangups = select.epoll()
        self._hangups.register(connection, select.EPOLLRDHUP)
        self._loop.add_reader(self._hangups, on_hangup)
        self.set_reading(True)

    def set_reading(self, is_reading: bool) -> None:
        """Stops or resumes reading. Once the socket is full, the program's calls wait."""
        if is_reading != self._is_reading and not self.is_closed:
            self._is_reading = is_reading
            if is_reading:
                self._loop.add_reader(self._socket, self._read)
            else:
                self._loop.remove_reader(self._socket)

    def send(self, kind: Message, *words: int, payload: bytes = b"") -> None:
        """Queues a message, which leaves at `flush` or at the end of this turn of the loop."""
        if not self.is_closed:
            count = len(words)
            self._outgoing += HEADER.pack(kind, count, len(payload))
            self._outgoing += words_format(count).pack(*words)
            self._outgoing += payload
            if not self._is_flush_due:
                self._is_flush_due = True
                self._loop.call_soon(self._flush_when_due)

    def flush(self) -> None:
        """Sends as much as the socket takes now, and the rest when it has room."""
        if self.is_closed or not self._outgoing:
            return
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # `on_hangup` follows
            self._outgoing.clear()
        if self._is_full != bool(self._outgoing):
            self._is_full = not self._is_full
            if self._is_full:
                self._loop.add_writer(self._socket, self.flush)
            else:
                self._loop.remove_writer(self._socket)

    def close(self) -> None:
        self.flush()
        self.set_reading(False)
        self.is_closed = True
        self._loop.remove_writer(self._socket)
        self._loop.remove_reader(self._hangups)
        self._hangups.close()
        self._socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _flush_when_due(self) -> None:
        self._is_flush_due = False
        self.flush()

    def _read(self) -> None:
        try:
            count, extras, _, _ = self._socket.recvmsg_into(
                [self._scratch], self._descriptor_space, socket.MSG_CMSG_CLOEXEC
            )
        except OSError:  # if it is more than a false alarm, `on_hangup` follows
            return
        for _, _, descriptors in extras:
            self.descriptors += array.array("i", descriptors)
        incoming, start = self._incoming, 0
        incoming += self._scratch[:count]
        while start + HEADER.size <= len(incoming):
            kind, count, nbytes = HEADER.unpack_from(incoming, start)
            middle = start + HEADER.size + 8 * count
            if (end := middle + nbytes) > len(incoming):
                break
            words = words_format(count).unpack_from(incoming, start + HEADER.size)
            self._on_message((kind, words, bytes(incoming[middle:end])))
            start = end
        del incoming[:start]
