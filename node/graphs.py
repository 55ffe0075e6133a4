"""Keeps a master's command graphs, and turns each run of one into stages and transfers.

The node works out what each of them must wait for from the buffers that it uses, so the master can
queue runs far ahead. Each waits only for earlier tickets, so the oldest can always go on.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from . import wire
from .arena import Arena
from .ledger import GraphRun, Ledger
from .peers import Peers
from .routes import PendingTransfer
from .workers import Worker

_NO_COMMANDS = b""


class _Passage(NamedTuple):
    """A transfer into or out of a buffer, which stays between two offsets."""

    ticket: int
    start: int
    stop: int
    is_receive: bool


class _History:
    """The latest tickets that used one buffer."""

    def __init__(self) -> None:
        self.used = 0  # a stage that reads or writes it
        self.produced = 0  # a stage that writes it
        self.written = 0  # that, or a wait for bytes from another node
        self.computed = 0  # a stage whose results stay in the device's own memory
        self.transfers: list[_Passage] = []  # that no later stage is known to follow


class _Member(NamedTuple):
    """One device's part in a run."""

    run: GraphRun
    number: int
    worker: Worker
    tables: tuple[Any, ...]  # the values of its slots: buffers, scalars and programs
    routes: Sequence[int]
    limit: float | None


class Graphs:
    def __init__(self, workers: list[Worker], peers: Peers, arena: Arena, ledger: Ledger) -> None:
        self._workers, self._peers, self._arena, self._ledger = workers, peers, arena, ledger
        self._kept: dict[tuple[int, int], Any] = {}  # by device and number
        self._histories: dict[int, _History] = {}  # by buffer
        self._failures_kept = 0

    def keep(self, device: int, number: int, steps: bytes, forgotten: Iterable[int]) -> None:
        self._kept[device, number] = wire.unpack(steps)
        for old in forgotten:
            del self._kept[device, old]

    def run(self, ticket: int, scalars: Any, limit: float | None, parts: Any) -> None:
        """Queues a run. Each part is one device's steps, with the values of its slots."""
        run = self._ledger.open(ticket, len(parts), is_kept=type(parts[0][1]) is int)
        steps: list[Any] = []
        for number, (device, graph, buffers, programs, routes) in enumerate(parts):
            tables = buffers, scalars, programs
            member = _Member(run, number, self._workers[device], tables, routes, limit)
            if type(graph) is int:
                own = self._kept[device, graph]
            else:
                own = wire.unpack(graph)
                member.worker.use.note_in(len(graph))  # small arrays travel inside it
            steps += [(member, *step) for step in own]
        if len(parts) > 1:  # devices share routes, which carry bytes in the order of the graph
            steps.sort(key=lambda step: step[1])
        for member, offset, kind, *fields in steps:
            if kind == wire.STAGE:
                self._queue_stage(member, ticket + offset, *fields)
            elif kind == wire.EXCHANGE:
                self._start_exchange(member, ticket + offset, *fields)
            else:
                self._queue_wait(member, ticket + offset, *fields)
        self._ledger.end(ticket)

    def cancel(self, tickets: Iterable[int]) -> None:
        """Cancels the launches of these runs, and the transfers that no device waits for."""
        runs = self._ledger.runs
        steps = {step for ticket in tickets if ticket in runs for step in runs[ticket].cancellable}
        self._peers.abort(steps)
        for worker in self._workers:
            worker.cancel(steps)

    def release(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self._histories.pop(buffer, None)

    def forget_failures(self) -> None:
        """Drops the failures that no buffer can pass on any more."""
        failures = self._ledger.failures
        if len(failures) > self._failures_kept and not self._ledger.unfinished:
            stale = set(failures)
            for history in self._histories.values():
                stale -= {history.written, history.produced, *(t.ticket for t in history.transfers)}
            for ticket in stale:
                del failures[ticket]
            for worker in self._workers:
                worker.dismiss(list(stale))
            self._failures_kept = len(failures)

    def _history(self, buffer: int) -> _History:
        return self._histories.get(buffer) or self._histories.setdefault(buffer, _History())

    def _needs(self, member: _Member, slots: Iterable[int]) -> list[int]:
        """The earlier tickets whose failure, or whose worker's end, would spoil these buffers."""
        unfinished, failures, needs = self._ledger.unfinished, self._ledger.failures, []
        for slot in slots:
            buffer, _, since = member.tables[wire.BUFFERS][slot]
            history = self._history(buffer)
            last = history.written
            if last > since and (
                last in unfinished or last in failures or history.computed > since
            ):
                needs.append(last)
        return needs

    def _queue_stage(
        self,
        member: _Member,
        ticket: int,
        is_move: bool,
        computes: bool,
        slots: Sequence[int],
        writes: Sequence[int],
        commands: bytes,
    ) -> None:
        needs, buffers, waits = self._needs(member, slots), member.tables[wire.BUFFERS], []
        for slot in slots:
            history = self._histories[buffers[slot][0]]
            history.used = ticket
            if slot in writes:
                history.written = history.produced = ticket
                if computes and not member.worker.shares_memory:
                    history.computed = ticket
                # A graph says itself which of its own transfers a stage waits for.
                while history.transfers and history.transfers[0].ticket < member.run.ticket:
                    waits.append(history.transfers.pop(0).ticket)
        self._ledger.begin(ticket, member.run, member.number, tuple(writes), not is_move)
        limit = None if is_move else member.limit
        if computes:
            member.worker.use.queued_kernel = member.run.label
        member.worker.accept((wire.RUN, ticket, member.tables, waits, (), needs, limit, commands))

    def _start_exchange(
        self, member: _Member, first: int, is_awaited: bool, transfers: Any
    ) -> None:
        """Starts transfers that follow earlier work on their buffers, but not each other."""
        ledger, base = self._ledger, member.run.ticket
        for offset, kind, route, slot, packed in transfers:
            buffer, _, since = member.tables[wire.BUFFERS][slot]
            history, view = self._history(buffer), self._arena.view(buffer)
            spans = wire.spans_in(view, packed)
            if not any(start < stop for start, stop in spans):
                raise wire.ProtocolError("a transfer holds no bytes")
            store, send, receive = range(base + offset, base + offset + wire.TRANSFER_TICKETS)
            if is_receive := kind == wire.RECEIVE:
                ticket, after = receive, [history.used]
            elif history.computed > since:
                commands = wire.pack([("store", [(wire.BUFFERS, slot), packed])])
                self._queue_stage(member, store, True, False, [slot], (), commands)
                ticket, after = send, [store]
            else:
                ticket, after = send, [history.produced] if history.produced > since else []
            own = _Passage(ticket, spans[0][0], spans[-1][1], is_receive)
            history.transfers = [
                each
                for each in history.transfers
                if each.ticket in ledger.unfinished
                or (each.ticket in ledger.failures and each.ticket > since)
            ]
            after += [each.ticket for each in history.transfers if _follows(own, each, first)]
            history.transfers.append(own)
            ledger.begin(ticket, member.run, member.number, (), is_cancellable=not is_awaited)
            count = member.worker.use.note_in if is_receive else member.worker.use.note_out
            pending = PendingTransfer(
                ticket, after, view, spans, receive, is_awaited and is_receive, count
            )
            self._peers.start(member.routes[route], kind, pending)

    def _queue_wait(
        self, member: _Member, ticket: int, slot: int, sends: Any, receives: Any
    ) -> None:
        """Holds the device's queue until a buffer's transfers end, and loads what came."""
        base, filled, commands = member.run.ticket, (slot,) if receives else (), _NO_COMMANDS
        needs = self._needs(member, filled)
        if receives:
            history = self._histories[member.tables[wire.BUFFERS][slot][0]]
            history.written = ticket
            if not member.worker.shares_memory:
                commands = wire.pack([("load", [(wire.BUFFERS, slot), at]) for _, at in receives])
                history.used = ticket
        arrivals = [base + offset + 2 for offset, _ in receives]
        waits = [base + offset + 1 for offset in sends] + arrivals
        self._ledger.begin(ticket, member.run, member.number, filled, is_cancellable=False)
        member.worker.accept(
            (wire.RUN, ticket, member.tables, waits, arrivals, needs, None, commands)
        )


def _follows(transfer: _Passage, other: _Passage, exchange: int) -> bool:
    """Whether a transfer must wait for another on its buffer. `exchange` is where its own began."""
    overlaps = transfer.start < other.stop and other.start < transfer.stop
    return overlaps and other.ticket < exchange and (transfer.is_receive or other.is_receive)
