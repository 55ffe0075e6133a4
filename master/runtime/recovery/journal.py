"""Keeps cluster arrays recoverable: logs what writes them, and starts replays and checkpoints.

Both need a log's arrays to themselves, so the sequencer asks before it starts each operation.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from ...errors import ClusterError, NoNodesError
from ...net.outcome import Outcome, spawn
from ..fleet import Fleet, Scope
from ..losses import is_loss
from ..memory.buffer import Buffer
from ..queue.operation import Operation
from .durable import DurableBuffer, durable
from .entries import Computation, Patch
from .log import Log
from .pause import Pause
from .retries import Retries

# The logs may hold this much, or more if a checkpoint would have much to fetch.
_ENTRIES, _BYTES_PER_ENTRY = 1024, 4096
_SECONDS, _SECONDS_PER_FETCH = 5.0, 20
_STORE_BYTES_PER_SECOND = 1e9  # into fresh pages or a file, which is slower than a local node
_KEPT_BYTES, _KEPT_PER_FETCHED = 64 << 20, 4
_OUTAGE_TICK_SECONDS = 0.1


class Journal:
    """All of a cluster's logs. It is used only in the event loop."""

    def __init__(self, fleet: Fleet, scope: Scope) -> None:
        self._fleet, self._scope = fleet, scope
        self._logs: dict[Log, None] = {}
        self._log_of: dict[Buffer, Log] = {}
        self._admitted: dict[Operation, Log] = {}
        self._pauses: dict[Log | None, Pause] = {}
        self._retries = Retries()
        self._tasks: set[asyncio.Future[None]] = set()
        # How much more may be logged before the next review.
        self._entries: float = _ENTRIES
        self._seconds: float = _SECONDS
        self._bytes: float = _KEPT_BYTES

    def open(self, on_outage: Callable[[float, ClusterError], None]) -> None:
        """Takes what fails the operations that were submitted before a time, if no node is left."""
        self._on_outage = on_outage

    def close(self) -> None:
        """Stops recoveries and checkpoints, and empties the logs."""
        for task in self._tasks:
            task.cancel()
        for log in list(self._logs):  # the closed cluster may be kept for long
            log.clear_entries()
            self._drop_if_unused(log)

    def admit(self, operation: Operation) -> Outcome | None:
        """Lets an operation start, or returns what it must wait for before it asks again."""
        logs: list[Log] = []
        unlogged: list[DurableBuffer] = []
        for buffer in (*operation.reads, *operation.writes):
            if log := self._log_of.get(buffer):
                if log not in logs:
                    if log in self._pauses:
                        return self._pauses[log].ended
                    logs.append(log)
                if operation.reveals and buffer in log.racy and not operation.is_cancelled:
                    return self._pause(log, for_checkpoint=True)
            elif type(buffer) is DurableBuffer:
                unlogged.append(buffer)
        if logs or unlogged:
            log = logs[0] if len(logs) == 1 else self._merge(logs)
            for buffer in unlogged:
                log.add(buffer)
            log.enter(operation)
            self._admitted[operation] = log
        return None

    def record(self, operation: Operation) -> None:
        """Logs an operation as it is issued, before any later one on its arrays has begun."""
        entry: Computation | None = operation.entry
        if entry and (log := self._admitted.get(operation)):
            entry.note_issued(operation.tally)
            log.append(entry)
            self._entries -= 1
            self._bytes -= entry.nbytes

    def record_patch(self, patch: Patch) -> None:
        """Logs bytes that a running operation has written or read, as the last thing it does."""
        if self._log_of[patch.buffer].append_patch(patch):
            self._entries -= 1
            self._bytes -= patch.nbytes

    def recover(self, operation: Operation, error: BaseException) -> Outcome | BaseException:
        """Takes an operation's failure. Returns a recovery to wait for, or the error to end with.

        If the operation was issued, the recovery runs it and has its result. Otherwise the
        operation is to start again afterwards.
        """
        log = self._admitted.get(operation)
        entry: Computation | None = operation.entry
        if not log or isinstance(error, NoNodesError):
            return error
        if operation.is_issued:
            if not (entry and is_loss(error)):
                return error
        elif final := self._retries.final_error(operation, operation, error):
            return final
        operation.tally.retries += 1
        pause = self._pause(log)
        self._dismiss(operation)
        return entry.await_replay(error) if entry and operation.is_issued else pause

    def cancel_replay(self, operation: Operation, error: BaseException) -> None:
        """Keeps a replay from running an operation that was cancelled while it waited for that."""
        entry: Computation | None = operation.entry
        if entry and entry.replayed:
            entry.fail(error)
            log = self._log_of.get(durable((*entry.reads, *entry.writes))[0])
            if log in self._pauses:
                self._pauses[log].recovery.restart()

    def leave(self, operation: Operation, error: BaseException | None) -> None:
        """Notes that an operation has ended."""
        if operation.entry:
            self._seconds -= operation.entry.note_ended(error)
        if operation.tally.retries:
            self._retries.forget(operation)
        if operation in self._admitted:
            self._dismiss(operation)
        self._review_if_due()

    def free(self, buffer: Buffer) -> Outcome | None:
        """Frees a buffer, or returns what to wait for before asking again."""
        log = self._log_of.get(buffer)
        if log in self._pauses:
            return self._pauses[log].ended
        if not isinstance(buffer, DurableBuffer):
            buffer.clear()
        elif not log:
            buffer.discard()
        else:
            self._entries -= not buffer.unsaved  # or the entry that wrote it has been counted
            self._bytes -= buffer.base_nbytes
            log.free(buffer)
            self._drop_if_unused(log)
            self._review_if_due()
        return None

    def _merge(self, logs: list[Log]) -> Log:
        """Merges these logs into the largest of them. If there is none, makes one."""
        logs.sort(key=lambda log: log.size)
        log = logs.pop() if logs else Log(self._log_of)
        for other in logs:
            log.absorb(other)
            self._admitted.update(dict.fromkeys(other.running, log))
            del self._logs[other]
        self._logs[log] = None
        if not self._tasks:
            spawn(self._watch(), self._tasks)
        return log

    def _dismiss(self, operation: Operation) -> None:
        """Takes back an operation's admission, because it has stopped running."""
        log = self._admitted.pop(operation)
        log.leave(operation)
        if not log.running:
            if log in self._pauses:
                self._pauses[log].drained.settle()
            self._drop_if_unused(log)

    def _drop_if_unused(self, log: Log) -> None:
        if not (log.running or (log.entries and log.live) or log in self._pauses):
            log.close()
            del self._logs[log]

    def _review_if_due(self) -> None:
        if self._entries <= 0 or self._seconds <= 0 or self._bytes <= 0:
            self._entries = self._seconds = self._bytes = float("inf")  # until the review sets them
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        """Prunes the logs, and takes checkpoints if they still hold too much."""
        logs = [log for log in self._logs if log not in self._pauses]
        for log in logs:
            log.prune()
        fetched = sum(buffer.unsaved.nbytes for log in logs for buffer in log.live)
        rate = min((d.link.pipe.bytes_per_second for d in self._fleet.devices), default=1)
        held = (
            sum(len(log.entries) for log in logs),
            sum(entry.seconds for log in logs for entry in log.entries),
            sum(log.nbytes for log in logs),
        )
        limits = (
            max(_ENTRIES, fetched / _BYTES_PER_ENTRY),
            max(_SECONDS, _SECONDS_PER_FETCH * fetched / min(rate, _STORE_BYTES_PER_SECOND)),
            max(_KEPT_BYTES, _KEPT_PER_FETCHED * fetched),
        )
        is_full = any(amount >= limit for amount, limit in zip(held, limits))
        for log in logs:
            if is_full and log.entries:
                self._pause(log, for_checkpoint=True)
            self._drop_if_unused(log)
        # A review looks at every entry, so they must not come ever closer together.
        rooms = (max(limit - amount, limit / 4) for amount, limit in zip(held, limits))
        floors = _ENTRIES, _SECONDS, _KEPT_BYTES
        self._entries, self._seconds, self._bytes = floors if is_full else rooms

    def _pause(self, log: Log, for_checkpoint: bool = False) -> Outcome:
        """Starts a recovery of the log's arrays, unless one is under way. Returns its end."""
        if log not in self._pauses:
            self._pauses[log] = Pause(log, self._fleet)
            spawn(self._run_pause(log), self._tasks)
        if for_checkpoint:
            self._pauses[log].request_checkpoint()
        return self._pauses[log].ended

    async def _run_pause(self, log: Log) -> None:
        try:
            await self._pauses[log].run()
        finally:
            pause = self._pauses.pop(log)
            self._drop_if_unused(log)
            pause.ended.settle()

    async def _watch(self) -> None:
        """Starts a recovery as soon as a node is lost, and times an outage."""
        fleet, scope = self._fleet, self._scope
        devices, empty_since = fleet.devices, None
        while True:
            if any(device.link.ended.done for device in devices):
                for log in self._logs:
                    if any(buffer.lost() for buffer in log.live):
                        self._pause(log)
            devices, now = fleet.devices, time.perf_counter()
            try:
                empty_since = None if fleet.within(scope) else empty_since or now
            except BaseException:  # of the user's `devices=`, which each call raises for itself
                empty_since = None
            if empty_since and empty_since < now - scope.timeout:
                self._on_outage(now - max(scope.timeout, _OUTAGE_TICK_SECONDS), fleet.outage(scope))
            await fleet.members.changed.wait(empty_since and _OUTAGE_TICK_SECONDS)
