"""A session's routes to and from other nodes: opens them, gives them work, and closes them."""

from __future__ import annotations

import contextlib
import functools
import logging
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

from . import wire
from .ledger import Ledger
from .routes import End, PendingTransfer, Receiver, Sender

log = logging.getLogger("clspan")

_CONNECT_SECONDS = 2  # for each address
_GREETING_SECONDS = 5


class Peers:
    """Holds the ends of routes. Only `adopt` may be called from outside the session's thread.

    A service dials other nodes with `tls`. A private node is handed connections through `handover`.
    """

    def __init__(
        self,
        tls: ssl.SSLContext | None,
        handover: socket.socket | None,
        selector: selectors.BaseSelector,
        ledger: Ledger,
    ) -> None:
        self._tls = tls
        self._handover = handover
        self._selector = selector
        self._ledger = ledger
        # By route and kind of transfer. A route between two devices of this node has both ends.
        self._ends: dict[tuple[int, str], End] = {}
        self._next_check = 0.0
        self._lock = threading.Lock()
        self._posted: list[tuple[Callable[[], None], socket.socket | None]] = []
        self._is_closed = False
        self._wakeups, self._waker = socket.socketpair()
        selector.register(self._wakeups, selectors.EVENT_READ, self)

    @property
    def has_more(self) -> bool:
        return bool(self._ends) and any(end.has_more for end in self._ends.values())

    @property
    def is_busy(self) -> bool:
        return any(end.transfers for end in self._ends.values())

    def accept(self, message: Any) -> None:
        kind, *fields = message
        if kind == wire.INTRODUCE:
            threading.Thread(target=self._introduce, args=fields, daemon=True).start()
        elif kind == wire.ATTACH:
            self._attach(*fields)
        else:
            self._part(*fields)

    def start(self, route: int, kind: str, transfer: PendingTransfer) -> None:
        if end := self._ends.get((route, kind)):
            end.add(transfer)
        else:
            failure = wire.UNDELIVERED, "the connection between the nodes broke", transfer.ticket
            self._ledger.end(transfer.ticket, failure, is_inherited=transfer.is_needed)

    def abort(self, tickets: set[int]) -> None:
        for end in self._ends.values():
            for ticket in tickets & end.transfers.keys():
                end.finish(end.transfers[ticket], wire.cancellation(ticket))

    def adopt(self, route: int, connection: socket.socket) -> None:
        """Takes over a connection that another node made, and answers its greeting."""
        self._post(functools.partial(self._welcome, route, connection), connection)

    def receive(self) -> None:
        """Runs the actions that other threads have posted."""
        self._wakeups.recv(1 << 12)
        with self._lock:
            posted, self._posted = self._posted, []
        for action, _ in posted:
            action()

    def tend(self) -> None:
        if not self._ends:
            return
        if is_check_due := time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + wire.HEARTBEAT_SECONDS / 2
        broken = {}
        for (route, _), end in self._ends.items():
            try:
                end.tend()
                if is_check_due:
                    end.check_progress()
            except OSError as error:
                if isinstance(error, wire.ProtocolError):
                    log.warning("dropped another node: %.200s", error)
                broken[route] = f"the connection between the nodes broke ({error})"
        for route, reason in broken.items():
            # First, so that the master does not try this route again for the tickets that fail.
            self._ledger.end(wire.NO_TICKET, None, (route, reason))
            self._part(route, reason)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for _, connection in self._posted:
            if connection:
                connection.close()
        for end in self._ends.values():
            end.close()
        self._posted.clear()
        self._ends.clear()
        self._wakeups.close()
        self._waker.close()

    def _post(self, action: Callable[[], None], connection: socket.socket | None = None) -> None:
        with self._lock:
            if not self._is_closed:
                if not self._posted:
                    self._waker.send(b"\0")
                self._posted.append((action, connection))
            elif connection:
                connection.close()

    def _attach(self, route: int, kinds: tuple[str, ...]) -> None:
        """Opens a route that stays on this machine."""
        if len(kinds) == 2:
            connections = list(socket.socketpair())
        elif self._handover:
            _, (descriptor,), _, _ = socket.recv_fds(self._handover, 1, 1)
            connections = [socket.socket(fileno=descriptor)]
        else:
            raise wire.ProtocolError("only a private node is handed connections")
        for kind, connection in zip(kinds, connections):
            self._add(route, kind, connection)

    def _add(self, route: int, kind: str, connection: socket.socket) -> None:
        make = Sender if kind == wire.SEND else Receiver
        self._ends[route, kind] = make(connection, self._selector, self._ledger)

    def _introduce(
        self, ticket: int, route: int, addresses: Any, instance: str, token: str
    ) -> None:
        """Runs in a thread of its own, since dialling blocks."""
        greeting = {"protocol": wire.PROTOCOL, "instance": instance, "session": token}
        problems = []
        for host, port in addresses:
            try:
                connection = self._dial(host, port, {**greeting, "route": route})
            except (OSError, ValueError) as error:
                problems.append(f"{host}: {error}")
            else:
                self._post(functools.partial(self._open, ticket, route, connection), connection)
                return
        failure = wire.UNDELIVERED, "; ".join(problems), ticket
        self._post(functools.partial(self._ledger.end, ticket, failure))

    def _dial(self, host: str, port: int, greeting: dict[str, Any]) -> socket.socket:
        if not self._tls or self._is_closed:
            raise ConnectionError("this session makes no connections")
        with contextlib.ExitStack() as on_failure:
            with socket.create_connection((host, port), _CONNECT_SECONDS) as plain:
                wire.tune(plain)
                plain.settimeout(_GREETING_SECONDS)
                connection = on_failure.enter_context(self._tls.wrap_socket(plain))
            wire.send_message(connection, greeting)
            if wire.receive_message(connection) != {"protocol": wire.PROTOCOL}:
                raise ConnectionError("another node answers there")
            on_failure.pop_all()
        return connection

    def _open(self, ticket: int, route: int, connection: socket.socket) -> None:
        self._add(route, wire.SEND, connection)
        self._ledger.end(ticket)

    def _welcome(self, route: int, connection: socket.socket) -> None:
        """The answer comes from this thread, so no `receive` can get here before its route."""
        if earlier := self._ends.pop((route, wire.RECEIVE), None):  # its dialler gave up waiting
            self._close(earlier, "the other node connected again")
        try:
            wire.send_message(connection, {"protocol": wire.PROTOCOL})
        except OSError:
            connection.close()
        else:
            self._add(route, wire.RECEIVE, connection)

    def _part(self, route: int, reason: str) -> None:
        for kind in wire.SEND, wire.RECEIVE:
            if end := self._ends.pop((route, kind), None):
                self._close(end, reason)

    def _close(self, end: End, reason: str) -> None:
        end.close()
        for transfer in list(end.transfers.values()):
            end.finish(transfer, (wire.UNDELIVERED, reason, transfer.ticket))
