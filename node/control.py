"""The node's end of a control connection, which shows that the node lives and checks the master."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time

from . import tcp_info, wire

_MASTER_SILENCE_SECONDS = 10
# A session that has read nothing for this long is stuck, or else its master is stopped.
_PULSING_SECONDS = 60


class Control(wire.Channel):
    """Carries rpyc's frames. A thread of its own sends pulses, as the session's may be held up.

    Threads may share a TLS socket only by turns, so neither holds the lock to wait for a message.
    """

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        connection.setblocking(False)
        self._lock = threading.Lock()
        self._heard_at = self._sent_at = time.monotonic()
        self._is_over = threading.Event()
        self._pulses = threading.Thread(target=self._keep_watch, daemon=True)
        self._pulses.start()

    def recv(self) -> bytes:
        (length,) = wire.LENGTH.unpack(self._read(wire.LENGTH.size))
        return self._read(wire.checked_length(length, wire.MAX_MESSAGE))

    def send(self, payload: bytes) -> None:
        with self._lock:
            self._write(wire.frame(payload))

    def close(self) -> None:
        """Whoever made the connection closes it."""
        self.closed = True
        self._is_over.set()
        wire.hang_up(self.connection)
        if threading.current_thread() is not self._pulses:  # the garbage collector may call this
            self._pulses.join()

    def _read(self, count: int) -> bytes:
        content = bytearray(count)
        space = memoryview(content)
        while space:
            try:
                with self._lock:
                    received = self.connection.recv_into(space)
            except wire.WOULD_BLOCK:
                self._is_ready(select.POLLIN, wire.HEARTBEAT_SECONDS)
                continue
            if not received:
                raise ConnectionResetError("the connection was closed")
            space, self._heard_at = space[received:], time.monotonic()
        return bytes(content)

    def _write(self, content: bytes) -> None:
        unsent, self._sent_at = memoryview(content), time.monotonic()
        while unsent:
            try:
                unsent = unsent[self.connection.send(unsent) :]
            except wire.WOULD_BLOCK:
                self._is_ready(select.POLLOUT, wire.HEARTBEAT_SECONDS)

    def _is_ready(self, event: int, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self.connection, event)
        return bool(poll.poll(1000 * seconds))

    def _keep_watch(self) -> None:
        # A stopped master says nothing either, but its machine still acknowledges.
        with contextlib.suppress(OSError, ValueError):
            while not self._is_over.wait(self._seconds_to_pulse() or wire.HEARTBEAT_SECONDS):
                if tcp_info.is_unreachable(self.connection, _MASTER_SILENCE_SECONDS):
                    break
                is_alive = time.monotonic() < self._heard_at + _PULSING_SECONDS
                if is_alive and not self._seconds_to_pulse():
                    self._pulse()
        wire.hang_up(self.connection)

    def _seconds_to_pulse(self) -> float:
        """How soon a pulse is due. Any other frame serves as one."""
        return max(self._sent_at + wire.HEARTBEAT_SECONDS - time.monotonic(), 0)

    def _pulse(self) -> None:
        """Sends a pulse, unless other bytes are being sent already."""
        if self._lock.acquire(timeout=wire.HEARTBEAT_SECONDS / 2):
            try:
                if self._is_ready(select.POLLOUT, 0):
                    self._write(wire.PULSE)
            finally:
                self._lock.release()
