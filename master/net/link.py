"""The control connection to one node: tickets out, outcomes back, and heartbeats."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import rpyc

from node import wire

from ..errors import ClusterError
from .dial import SessionSockets
from .failures import Failures
from .identity import encodable
from .outcome import Outcome, call_guarded
from .pipes import SharedPipe

# Counted in beats rather than seconds, so that a pause of the master does not condemn its nodes.
_SILENT_BEATS = 6
_STATUS_SECONDS = 2
_EXCHANGE_BYTES = 1 << 20
# Repeated runs for a node with this many in hand wait for its next reply, which comes by the time
# that half are done. A call costs far more than a run does.
_BACKLOG = 32

# The nodes of a graph's run share its ticket, so tickets are unique across links.
next_ticket = itertools.count(wire.RUN_TICKETS, wire.RUN_TICKETS).__next__


class NodeLost(ClusterError):
    """The node is gone, and with it everything that it held."""


class Call(Outcome):
    """The outcome of a message with a ticket."""

    __slots__ = ()

    def answer(self, link: Link, value: Any, error: ClusterError | None, when: float) -> None:
        """Takes a node's event, or the loss of the node."""
        self.settle(value, error)


class LoopChannel(wire.Channel):
    """Carries rpyc's frames. After `attach` the event loop feeds it, and it never blocks."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.silent_beats = 0  # any byte ends a silence, since a long frame may take a while
        self._loop: asyncio.AbstractEventLoop | None = None
        self._incoming = bytearray()
        self._outgoing = bytearray()

    def attach(self, on_frame: Callable[[], object], on_error: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_frame, self._on_error = on_frame, on_error
        self._waiting_to_send = False
        self.connection.setblocking(False)
        self._loop.add_reader(self.connection, self._read)

    def recv(self) -> bytes:
        end = self._frame_end()
        payload = bytes(self._incoming[wire.LENGTH.size : end])
        del self._incoming[:end]
        return payload

    def send(self, payload: bytes) -> None:
        if self.closed or not self._loop:
            raise EOFError
        self._outgoing += wire.frame(payload)
        if not self._waiting_to_send:
            self._write()

    def close(self) -> None:
        if self._loop and not self.closed:
            self._loop.remove_reader(self.connection)
            self._loop.remove_writer(self.connection)
            wire.hang_up(self.connection)  # a forked child may hold it open too
        self.closed = True
        self.connection.close()

    def _frame_end(self) -> int:
        """Zero until a whole frame has come."""
        if len(self._incoming) < wire.LENGTH.size:
            return 0
        length = wire.checked_length(wire.LENGTH.unpack_from(self._incoming)[0], wire.MAX_MESSAGE)
        return wire.LENGTH.size + length if wire.LENGTH.size + length <= len(self._incoming) else 0

    def _read(self) -> None:
        try:
            received = self.connection.recv(1 << 16)  # more than a TLS record, so none is left over
            if not received:
                raise ConnectionResetError("it closed the connection")
            self._incoming += received
            self.silent_beats = 0
            while not self.closed and (end := self._frame_end()):
                if end == len(wire.PULSE):
                    del self._incoming[:end]
                else:
                    self._on_frame()
        except wire.WOULD_BLOCK:
            pass
        except Exception as error:  # the node's doing, since all that a frame sets off is guarded
            self._on_error(str(error))

    def _write(self) -> None:
        assert self._loop
        try:
            while self._outgoing:
                del self._outgoing[: self.connection.send(self._outgoing[: 1 << 14])]
        except wire.WOULD_BLOCK:
            pass
        except OSError as error:
            self._loop.call_soon(self._on_error, str(error))
            self._outgoing.clear()
        if self._waiting_to_send != bool(self._outgoing):
            self._waiting_to_send = bool(self._outgoing)
            if self._outgoing:
                self._loop.add_writer(self.connection, self._write)
            else:
                self._loop.remove_writer(self.connection)


def _receive_handover(control: socket.socket) -> socket.socket:
    _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    if not descriptors:
        raise ConnectionResetError("it closed the connection")
    handover = socket.socket(fileno=descriptors[0])
    handover.set_inheritable(False)
    handover.setblocking(False)
    return handover


@functools.lru_cache(maxsize=256)
def _label_message(label: str) -> bytes:
    return wire.pack((wire.LABEL, encodable(label)))


class Link:
    """The connection to one node. After `start`, it is used only in the event loop."""

    def __init__(self, session: SessionSockets) -> None:
        self.address, self.description, control, self.pipe = session
        self.name: str = self.description["name"]
        self.identity: tuple[str, str] = self.name, self.description["tag"]  # outlives a restart
        self.memory: int = self.description["memory"]
        self.free_memory = self.memory
        self.on_pressure: Callable[[], object] = bool
        self.ended = Outcome()  # its error is a NodeLost
        self.routes: dict[Link, Any] = {}  # the latest route to each node that this one has sent to
        self.route_closers: dict[int, Callable[[str], None]] = {}  # of live routes, to or from it
        self.relays = 0  # chunks that it is passing on to other nodes now
        self.handover: socket.socket | None = None  # takes a private node's ends of routes
        self._channel = LoopChannel(control)
        self._rpyc = rpyc.connect_channel(self._channel, config=wire.RPYC_CONFIG)
        self._pending: dict[int, Call] = {}
        self.failures = Failures()
        self._outbox: list[bytes] = []
        self._takes_labels = not isinstance(self.pipe, SharedPipe)  # nobody watches a private node
        self._label = ""  # the last that the node was told
        self._unanswered = 0
        self._refusals: int | None = None
        self._flush_is_due = False
        try:
            if isinstance(self.pipe, SharedPipe):
                self.handover = _receive_handover(control)
        except Exception:
            self.close("it did not answer")
            raise

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel.attach(lambda: self._rpyc.serve(None), self.close)
        self._beat()

    @property
    def has_missed_a_beat(self) -> bool:
        return self._channel.silent_beats > 1

    def tell(self, *message: Any) -> None:
        """Sends a message that has no answer."""
        if not self.ended.done:
            self._outbox.append(wire.pack(message))
            self._flush_soon()

    def ask(self, kind: str, *fields: Any, label: str = "") -> Outcome:
        """Sends a message with a new ticket, and returns its outcome."""
        request = Call(next_ticket(), label)
        self.submit(request, wire.pack((kind, request.ticket, *fields)))
        return request

    async def status(self) -> dict[str, Any]:
        """The node's load, health and activity. It is empty if the node does not tell in time."""
        if wire.STATUS not in self.description.get("extras", ()):
            return {}
        answer = self.ask(wire.STATUS)
        await answer.settled(_STATUS_SECONDS)
        return answer.value or {}

    def submit(self, request: Call, message: bytes, can_wait: bool = False) -> None:
        """Sends a packed message. One that `can_wait` does, if the node has plenty to do."""
        if self.ended.done:
            self._answer_lost(request)
            return
        if request.label != self._label and request.label and self._takes_labels:
            self._label = request.label
            message = _label_message(request.label) + message
        self._pending[request.ticket] = request
        self._outbox.append(message)
        if not (can_wait and len(self._pending) - len(self._outbox) >= _BACKLOG):
            self._flush_soon()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Guards a use of `pipe`: if that breaks, so does the link."""
        try:
            yield
        except OSError as error:
            self.close(str(error))
        if self.ended.error:
            raise self.ended.error

    def close(self, reason: str) -> None:
        if self.ended.done:
            return
        error = NodeLost(f"lost node {self.name}: {reason}")
        self._channel.close()
        self._rpyc.close()
        self.pipe.close()
        if self.handover:
            self.handover.close()
        self._outbox.clear()
        self.ended.settle(error=error)
        self.routes.clear()
        for close_route in list(self.route_closers.values()):
            call_guarded(close_route, str(error))
        pending, self._pending = self._pending, {}
        for request in pending.values():
            self._answer_lost(request)

    def _answer_lost(self, request: Call) -> None:
        assert isinstance(self.ended.error, NodeLost)
        request.answer(self, None, self.ended.error, time.perf_counter())

    def _flush_soon(self) -> None:
        """Sends all that is said in this turn of the loop in one call."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        while self._outbox:
            size = count = 0
            while count < len(self._outbox) and size < _EXCHANGE_BYTES:
                size += len(self._outbox[count])
                count += 1
            messages, self._outbox = self._outbox[:count], self._outbox[count:]
            self._call(messages)
        if self._pending and not self._unanswered:
            self._call([])  # for the node to answer when something ends

    def _call(self, messages: list[bytes]) -> None:
        self._unanswered += 1
        with contextlib.suppress(EOFError):
            reply = self._rpyc.async_request(wire.EXCHANGE_REQUEST, b"".join(messages))
            reply.add_callback(self._receive)

    def _receive(self, reply: Any) -> None:
        self._unanswered -= 1
        events, self.free_memory, refusals = wire.unpack(reply.value)
        now, pending = time.perf_counter(), self._pending
        for ticket, failure, value, age in events:
            if ticket != wire.NO_TICKET:
                request = pending.pop(ticket)
                error = failure and self.failures.error(ticket, request.label, *failure)
                request.answer(self, value, error, now - age)
            elif close_route := self.route_closers.get(value[0]):
                call_guarded(close_route, value[1])
        if self._refusals not in (None, refusals):
            call_guarded(self.on_pressure)
        self._refusals = refusals
        if not pending:
            self.failures.forget_recent()
        elif not self._unanswered or (self._outbox and len(pending) - len(self._outbox) < _BACKLOG):
            self._flush_soon()

    def _beat(self) -> None:
        if self.ended.done:
            return
        self._channel.silent_beats += 1
        if self._channel.silent_beats > _SILENT_BEATS:
            self.close(f"it was silent for {_SILENT_BEATS * wire.HEARTBEAT_SECONDS:g} s")
            return
        if not self._unanswered:
            self._call([])
        self._loop.call_later(wire.HEARTBEAT_SECONDS, self._beat)
