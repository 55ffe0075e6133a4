"""Keeps cluster arrays recoverable: logs what writes them, and starts replays and checkpoints.

Both need a log's arrays to themselves, so the engine asks before each operation starts.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from ...errors import ClusterError, NoNodesError
from ...net.outcome import Outcome, spawn
from ..fleet import Fleet, Scope
from ..queue.operation import Operation
from .checkpoint import take_checkpoint
from .durable import DurableBuffer, is_crash, is_loss, is_refusal
from .log import Entry, Log, durable
from .replay import Recovery
from .setbacks import MOST_SETBACKS, is_setback, may_pass

logger = logging.getLogger("clspan")

# The logs may hold this much, or more if a checkpoint would have much to fetch.
_ENTRIES, _BYTES_PER_ENTRY = 1024, 4096
_SECONDS, _SECONDS_PER_FETCH = 5.0, 20
_KEPT_BYTES, _KEPT_PER_FETCHED = 64 << 20, 4
_OUTAGE_TICK_SECONDS = 0.1


class Journal:
    # Set by the engine. While there is no node, it fails the calls that were made before a time.
    give_up: Callable[[float, ClusterError], None]

    def __init__(self, fleet: Fleet, scope: Scope) -> None:
        self._fleet, self._scope = fleet, scope
        self._logs: dict[Log, None] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        # How much more may be logged before the next review.
        self._entries: float = _ENTRIES
        self._seconds: float = _SECONDS
        self._bytes: float = _KEPT_BYTES
        self._review_is_due = False

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for log in list(self._logs):  # the closed cluster may be kept for long
            log.entries = []
            if not (log.running or log.hold):
                self._drop_if_needless(log)

    def enter(self, operation: Operation) -> Outcome | None:
        """Lets an operation start, or returns what it must wait for before it asks again."""
        arrays = operation.arrays
        for buffer in arrays:
            if buffer.log and buffer.log.hold:
                return buffer.log.hold
        if operation.reveals and not operation.is_cancelled:
            for buffer in arrays:
                if buffer.is_racy and buffer.log:
                    return self._hold(buffer.log, for_checkpoint=True)
        if not self._tasks:
            self._spawn(self._watch())
        self._join(arrays).running += 1
        operation.journal = self
        return None

    def record(self, operation: Operation) -> None:
        """It is being issued, so no later operation on its arrays has begun."""
        log = operation.arrays[0].log
        assert log
        if deed := operation.deed:
            deed.tally = operation.tally
            if deed.is_racy or any(buffer.is_racy for buffer in operation.arrays):
                for buffer in durable(deed.writes):
                    buffer.is_racy = True
            self._append(log, deed)
        for patch in operation.patches:
            buffer = patch.buffer
            buffer.unsaved -= patch.region
            buffer.is_racy &= not patch.is_whole
            if patch.is_whole and not log.entries:
                buffer.base, buffer.base_errors = patch.contents, []
            else:
                self._append(log, patch)

    def excuse(self, operation: Operation, error: BaseException) -> Outcome | None:
        """If a loss may be why it failed, lets it out, and returns the recovery to wait for.

        One that was issued then has its deed's result. Any other is to start again.
        """
        log = operation.arrays[0].log
        assert log
        if operation.issued.done:
            if not (is_loss(error) and (deed := operation.deed)):
                return None
            outcome = deed.verdict = Outcome()
            deed.is_suspect = is_crash(error) or is_refusal(error)
            self._hold(log)
        elif isinstance(error, NoNodesError):
            return None
        elif may_pass(error, operation.arrays, operation.tally):
            operation.setbacks += is_setback(error, operation.arrays)
            if operation.setbacks >= MOST_SETBACKS:
                return None
            outcome = self._hold(log)
        else:
            return None
        self._let_out(operation, log)
        return outcome

    def withdraw(self, operation: Operation, error: BaseException) -> None:
        """It has failed while it waited, so its deed must not be done again."""
        if (deed := operation.deed) and deed.verdict and (log := operation.arrays[0].log):
            deed.error = error
            log.interrupt()

    def leave(self, operation: Operation, error: BaseException | None) -> None:
        log = operation.arrays[0].log
        if (deed := operation.deed) and deed.tally:
            deed.error, deed.tally = deed.error or error, None
            deed.seconds = operation.tally.kernel_seconds or deed.seconds
            self._seconds -= deed.seconds
        if operation.journal and log:
            if (buffer := operation.arrays[0]).is_freed:
                self._entries -= 1
                self._bytes -= 0 if buffer.base is None else buffer.nbytes
            self._let_out(operation, log)
        if min(self._entries, self._seconds, self._bytes) <= 0 and not self._review_is_due:
            self._review_is_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _append(self, log: Log, entry: Entry) -> None:
        log.entries.append(entry)
        self._entries -= 1
        self._bytes -= entry.nbytes

    def _join(self, arrays: list[DurableBuffer]) -> Log:
        log = arrays[0].log or Log()
        for buffer in arrays:
            if not (other := buffer.log):
                if lost := buffer.lost():
                    buffer.revert(lost)
                buffer.log, log.buffers[buffer] = log, None
            elif other is not log:
                if len(other.buffers) + len(other.entries) > len(log.buffers) + len(log.entries):
                    log, other = other, log
                log.absorb(other)
                self._logs.pop(other, None)
        self._logs[log] = None
        return log

    def _let_out(self, operation: Operation, log: Log) -> None:
        operation.journal = None
        log.running -= 1
        if not log.running:
            if log.hold:
                log.drained.settle()
            else:
                self._drop_if_needless(log)

    def _drop_if_needless(self, log: Log) -> None:
        if not log.entries or all(buffer.is_freed for buffer in log.buffers):
            for buffer in list(log.buffers):
                log.remove(buffer)
            log.entries.clear()
            del self._logs[log]

    def _review(self) -> None:
        """Takes checkpoints if the logs hold too much, even without what nothing depends on."""
        self._review_is_due = False
        logs = [log for log in self._logs if not log.hold]
        for log in logs:
            log.prune()
        fetched = sum(buffer.unsaved.nbytes for log in logs for buffer in log.buffers)
        rate = min((d.link.pipe.bytes_per_second for d in self._fleet.devices), default=1)
        held = (
            sum(len(log.entries) for log in logs),
            sum(entry.seconds for log in logs for entry in log.entries),
            sum(log.nbytes for log in logs),
        )
        limits = (
            max(_ENTRIES, fetched / _BYTES_PER_ENTRY),
            max(_SECONDS, _SECONDS_PER_FETCH * fetched / rate),
            max(_KEPT_BYTES, _KEPT_PER_FETCHED * fetched),
        )
        is_full = any(amount >= limit for amount, limit in zip(held, limits))
        for log in logs:
            if is_full and log.entries:
                self._hold(log, for_checkpoint=True)
            elif not log.running:
                self._drop_if_needless(log)
        # A review looks at every entry, so they must not come ever closer together.
        rooms = (max(limit - amount, limit / 4) for amount, limit in zip(held, limits))
        floors = _ENTRIES, _SECONDS, _KEPT_BYTES
        self._entries, self._seconds, self._bytes = floors if is_full else rooms

    def _hold(self, log: Log, for_checkpoint: bool = False) -> Outcome:
        log.wants_checkpoint |= for_checkpoint
        if not log.hold:
            log.hold, log.drained = Outcome(), Outcome()
            self._spawn(self._tend(log, log.hold))
        return log.hold

    async def _tend(self, log: Log, hold: Outcome) -> None:
        try:
            if log.running:
                await log.drained.settled()
            await Recovery(log, self._fleet).run()
            if log.wants_checkpoint:
                await self._checkpoint(log)
        except Exception as error:  # such as the master's running out of memory
            logger.exception("clspan: cluster arrays could not be recovered")
            log.abandon(error)
        finally:
            log.hold, log.interrupt, log.wants_checkpoint = None, bool, False
            if not log.running:
                self._drop_if_needless(log)
            hold.settle()

    async def _checkpoint(self, log: Log) -> None:
        setbacks = 0
        while setbacks < MOST_SETBACKS:
            try:
                return await take_checkpoint(log)
            except (ClusterError, MemoryError) as error:
                setbacks += is_setback(error, list(log.buffers))
                problem = repr(error)
            await Recovery(log, self._fleet).run()
        logger.warning("clspan: a checkpoint failed, so the log goes on growing: %s", problem)
        for buffer in log.buffers:
            buffer.is_racy = False  # or those who wait to read would ask for ever

    async def _watch(self) -> None:
        """Starts a recovery as soon as a node is lost, and times an outage."""
        fleet, scope = self._fleet, self._scope
        devices, empty_since = fleet.devices, None
        while True:
            if any(device.link.ended.done for device in devices):
                for log in self._logs:
                    if any(buffer.lost() for buffer in log.buffers):
                        self._hold(log)
            devices, now = fleet.devices, time.perf_counter()
            try:
                empty_since = None if fleet.within(scope) else empty_since or now
            except BaseException:  # of the user's `devices=`, which each call raises for itself
                empty_since = None
            if empty_since and empty_since < now - scope.timeout:
                self.give_up(now - max(scope.timeout, _OUTAGE_TICK_SECONDS), fleet.outage(scope))
            await fleet.members.changed.wait(empty_since and _OUTAGE_TICK_SECONDS)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        spawn(work, self._tasks)
