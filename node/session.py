"""One master's stay on the node: its rpyc service, workers, memory, data connections and routes."""

from __future__ import annotations

import contextlib
import mmap
import secrets
import selectors
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import rpyc
from rpyc.core.consts import HANDLE_CLOSE

from . import status, wire
from .activity import DeviceUse, NodeActivity, short_name
from .arena import Arena, Budget
from .control import Control
from .drivers import Found
from .graphs import Graphs
from .ledger import Ledger
from .limits import LOOK_SECONDS, Limits
from .peers import Peers
from .version import VERSION
from .workers import Worker

_REST_SECONDS = 0.001
_COUNTED_BYTES = 256 << 10  # at a time, so that a long transfer on a slow link shows a steady rate


class Host(NamedTuple):
    """What all the sessions of a node share."""

    name: str
    tag: str  # tells equal names apart, and is the same after a restart
    instance: str  # new at each start
    devices: list[Found]
    budget: Budget
    duty: float
    activity: NodeActivity


class _ExchangeConnection(rpyc.Connection):  # type: ignore[misc]
    """An rpyc connection that takes no other request than `exchange`, and closing."""

    @classmethod
    def _request_handlers(cls) -> dict[int, Any]:
        return {wire.EXCHANGE_REQUEST: cls._handle_exchange, HANDLE_CLOSE: cls._handle_close}

    def _handle_exchange(self, payload: bytes) -> Any:
        return self._local_root.exchange(payload)


class Session(rpyc.Service):  # type: ignore[misc]
    """Serves one master. `serve` runs in the thread that owns the control connection."""

    _protocol = _ExchangeConnection

    def __init__(
        self,
        host: Host,
        control: socket.socket,
        tls: ssl.SSLContext | None = None,
        handover: socket.socket | None = None,
    ) -> None:
        self.token = secrets.token_hex(16)
        self.arena = Arena(host.budget)
        self._host = host
        self._control = control
        self._streams: list[socket.socket] = []
        self._messages = wire.unpacker()
        self._ledger = Ledger()
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ)
        limits = Limits.from_environment()
        self._workers = [
            Worker(device, host.duty, self.arena, self._selector, self._ledger, limits, use)
            for device, use in zip(host.devices, map(DeviceUse, host.activity.meters))
        ]
        self._owners: dict[int, DeviceUse] = {}  # by buffer: whose traffic its transfers are
        self.peers = Peers(tls, handover, self._selector, self._ledger)
        self._graphs = Graphs(self._workers, self.peers, self.arena, self._ledger)

    def description(self) -> dict[str, Any]:
        return {
            "protocol": wire.PROTOCOL,
            "version": VERSION,
            "extras": [wire.STATUS],
            "session": self.token,
            "name": self._host.name,
            "tag": self._host.tag,
            "instance": self._host.instance,
            "memory": self._host.budget.total,
            "page": mmap.PAGESIZE,
            "duty": self._host.duty,
            "devices": [device.traits for device in self._host.devices],
        }

    def uses(self, now: float) -> list[dict[str, Any] | None]:
        """What this master does on each device. Any thread may call this."""
        return [worker.describe(now) for worker in self._workers]

    def serve(self) -> None:
        """Returns by raising, when the master leaves."""
        with contextlib.closing(Control(self._control)) as channel:
            connection = self._connect(channel, wire.RPYC_CONFIG)
            while True:
                # Between the master's calls too, so that queued work never waits for a round trip.
                if self._turn(wire.HEARTBEAT_SECONDS):
                    connection.serve(None)

    def exchange(self, payload: bytes) -> bytes:
        """Takes messages and returns events.

        It returns when there are events, when the master has more to say, or after a heartbeat.
        So one connection carries both ways at once, though only one thread may use it.
        """
        self._graphs.forget_failures()
        self._messages.feed(payload)
        for message in self._messages:
            self._accept(message)
        deadline = time.monotonic() + 0.9 * wire.HEARTBEAT_SECONDS  # so that no pulse is needed
        ledger, budget = self._ledger, self._host.budget

        def patience() -> float:
            left = max(deadline - time.monotonic(), 0)
            return min(left, ledger.seconds_until_due()) if ledger.events else left

        self._tend()
        while not self._turn(patience()) and patience():
            pass
        return wire.pack((ledger.take_events(), budget.free, budget.refusals))

    def _turn(self, wait: float) -> bool:
        """Waits for something to happen, and acts on it. Returns whether the master spoke."""
        master_spoke = isinstance(self._control, ssl.SSLSocket) and self._control.pending() > 0
        if any(worker.is_compiling for worker in self._workers):
            wait = min(wait, LOOK_SECONDS)
        if wait and self._may_rest():
            time.sleep(_REST_SECONDS)
        for key, _ in self._selector.select(0 if master_spoke or self.peers.has_more else wait):
            if key.data:
                key.data.receive()
            else:
                master_spoke = True
        self._tend()
        return master_spoke

    def _may_rest(self) -> bool:
        """Whether answers can be left to gather, since waking for each costs more than a launch."""
        return any(worker.has_backlog for worker in self._workers) and not self.peers.is_busy

    def _tend(self) -> None:
        """Goes round until no more tickets end, since each may be what another waits for."""
        ended = -1
        while ended != self._ledger.ends:
            ended = self._ledger.ends
            self.peers.tend()
            for worker in self._workers:
                worker.tend()

    def _accept(self, message: Any) -> None:
        kind = message[0]
        if kind == wire.RUN:
            self._graphs.run(*message[1:])
        elif kind == wire.LABEL:
            self._ledger.label = short_name(message[1])
        elif kind == wire.KEEP:
            self._graphs.keep(*message[1:])
        elif kind == wire.CANCEL:
            self._graphs.cancel(message[1])
        elif kind == wire.LEASE:
            self._ledger.end(message[1], None, self._lease(*message[2:]))
        elif kind in (wire.RELEASE, wire.FORGET):
            if kind == wire.RELEASE:
                self._graphs.release(message[3])
                for buffer in message[3]:
                    self._owners.pop(buffer, None)
            self._workers[message[2]].accept(message)
        elif kind == wire.DEFINE:
            self._workers[message[1]].accept(message)
        elif kind == wire.STATUS:
            answer = {**status.read(), **self._host.activity.report(self.token)}
            self._ledger.end(message[1], None, answer)
        elif kind in (wire.INTRODUCE, wire.ATTACH, wire.PART):
            self.peers.accept(message)
        else:
            raise wire.ProtocolError(f"unknown message {kind!r}")

    def _lease(self, nbytes: int, used: int, device: int) -> int | None:
        buffer = self.arena.lease(nbytes, used)
        if buffer is not None:
            use = self._owners[buffer] = self._workers[device].use
            use.has_begun = True
        return buffer

    def serve_data(self, stream: socket.socket) -> None:
        """Moves raw bytes between a data connection and the arena. Returns by raising."""
        self._streams.append(stream)
        while True:
            kind, buffer, packed_spans, acknowledge = wire.receive_message(stream)
            view = self.arena.view(buffer)
            spans = wire.spans_in(view, packed_spans)
            use = self._owners.get(buffer) or self._workers[0].use  # it may be being released
            if kind == wire.UPLOAD:
                wire.receive_spans(stream, view, _counted(spans, use.note_in))
            else:
                wire.send_spans(stream, view, _counted(spans, use.note_out))
            del view  # or an idle connection would keep a released buffer mapped
            if acknowledge:
                wire.send_message(stream, None)

    def interrupt(self) -> None:
        """Makes `serve` end. Any thread may call this."""
        wire.hang_up(self._control)

    def close(self) -> None:
        for worker in self._workers:
            if worker.is_running:
                worker.stop()
            worker.use.end_work()
        for connection in [self._control, *self._streams]:
            wire.hang_up(connection)
        self.peers.close()
        self._selector.close()
        self.arena.close()


def _counted(spans: list[Any], note_moved: Callable[[int], None]) -> Iterator[tuple[int, int]]:
    """Yields the spans, with long ones cut up, and reports their bytes as they are taken."""
    uncounted = 0
    for start, stop in spans:
        while stop - start > _COUNTED_BYTES:
            yield start, start + _COUNTED_BYTES
            start += _COUNTED_BYTES
            note_moved(_COUNTED_BYTES)
        yield start, stop
        uncounted += stop - start
        if uncounted >= _COUNTED_BYTES:
            note_moved(uncounted)
            uncounted = 0
    note_moved(uncounted)
