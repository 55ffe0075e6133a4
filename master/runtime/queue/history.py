"""Records the latest jobs as they end, so that a report can say why a loop is slow."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...plan.slowness import Fault, Movement, Turn
from ..memory.buffer import Buffer
from .operation import Operation

_TURNS_KEPT = 256
_turn = functools.partial(tuple.__new__, Turn)  # which is quicker than its constructor


class JobHistory:
    """Divides the cluster's time among its jobs. It judges nothing, as it runs for every launch."""

    def __init__(self) -> None:
        self._turns: list[Turn] = []  # only ever appended to, since reports share it
        self._latest_end = self._idle_seconds = self._seconds = 0.0  # the two since the last job

    def add(self, operation: Operation) -> None:
        """Takes an operation that has succeeded, while it still knows its buffers."""
        tally, started, ended = operation.tally, operation.times[0], operation.work_ended_at()
        if started > self._latest_end:
            self._idle_seconds += started - self._latest_end
        else:
            started = self._latest_end
        self._latest_end = ended = ended if ended > started else started
        if not operation.name_of:
            return self._add_other(operation, ended - started)
        movements, nbytes, carried = tally.graph_movements, 0, 0
        for buffer in operation.reads:
            nbytes += buffer.nbytes
            carried += buffer.carried
        if carried or tally.moved:
            movements = _movements(operation, operation.name_of)
        seconds = self._seconds + ended - started
        if tally.changed:  # jobs that wait for their plans may still end in bursts
            seconds = max(seconds, tally.replanning_seconds)
        if len(turns := self._turns) >= 2 * _TURNS_KEPT:
            turns = self._turns = turns[_TURNS_KEPT:]
        form, idle = (nbytes, operation.queued), self._idle_seconds
        kernel = tally.new_kernel_seconds()
        turns.append(_turn((tally.label, form, idle, seconds, kernel, movements, tally.changed)))
        tally.note_history(turns)
        self._idle_seconds = self._seconds = 0.0

    def _add_other(self, operation: Operation, seconds: float) -> None:
        """Charges a read or a write to the next job, and its bytes to the next that uses them."""
        if operation.tally.kernel_seconds:  # part of a call that has its own loop, such as a fit
            self._idle_seconds += seconds
            return
        self._seconds += seconds
        if len(buffers := (*operation.reads, *operation.writes)) == 1:
            traffic = operation.tally.traffic
            buffers[0].carried += traffic.sent + traffic.received


def _movements(operation: Operation, name_of: Callable[[Buffer], str]) -> list[Movement]:
    tally = operation.tally
    found, moved = list(tally.graph_movements), tally.moved
    for buffer in dict.fromkeys((*operation.reads, *operation.writes)):
        own, carried, buffer.carried = moved.get(id(buffer), 0), buffer.carried, 0
        if own or carried:
            fault = Fault.NUMPY if buffer.home is not None else Fault.THROUGH_MASTER
            if fault is not Fault.NUMPY and own > carried and 2 * tally.traffic.between_nodes > own:
                fault = Fault.BETWEEN_NODES
            found.append(Movement(fault, name_of(buffer), own + carried, buffer.nbytes))
    return found
