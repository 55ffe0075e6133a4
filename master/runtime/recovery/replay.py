"""Makes lost arrays again, from their bases and their log."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
from collections.abc import Collection

from ...errors import ClusterError, NoNodesError
from ...net.link import NodeLost
from ...net.outcome import Outcome, report_bug, spawn
from ..fleet import Fleet, Scope
from ..memory.buffer import Buffer
from ..queue.operation import Operation
from . import spool
from .durable import DurableBuffer, durable
from .entries import Computation, Entry, Patch
from .log import Log
from .retries import Retries

logger = logging.getLogger("clspan")


class Recovery:
    """Replays a log until none of its arrays is lost. No operation may be running on them.

    Launches are queued in place, as they first were, until one fails though no node was lost.
    From then on each waits for the last and keeps the old version, so a crash has one cause
    and can be retried.
    """

    def __init__(self, log: Log, fleet: Fleet) -> None:
        self._log, self._fleet = log, fleet
        self._stale: set[DurableBuffer] = set()  # an attempt has left them at an earlier version
        self._unconfirmed: set[DurableBuffer] = set()  # written by operations that met a loss
        self._may_queue = True
        self._attempt: asyncio.Future[None] | None = None
        self._running: set[asyncio.Future[BaseException | None]] = set()
        self._late_errors: list[BaseException] = []  # of launches that had written in place
        self._retries = Retries()
        self._unlimited: dict[Scope, Scope] = {}

    async def run(self) -> None:
        """Replays as often as it takes, and then ends the operations that waited for that."""
        log = self._log
        awaited = log.awaited()
        self._unconfirmed = {buffer for entry in awaited for buffer in durable(entry.writes)}
        self._stale |= self._unconfirmed
        while self._stale or any(buffer.lost() for buffer in log.live):
            self._attempt = attempt = asyncio.ensure_future(self._replay())
            try:
                await asyncio.wait([attempt])
            finally:
                attempt.cancel()
                for task in self._running:
                    task.cancel()
            await self._drain()
            if not attempt.cancelled():
                attempt.result()
                errors = self._late_errors
                if errors and not any(isinstance(error, NodeLost) for error in errors):
                    self._may_queue = False
            self._late_errors.clear()
        for entry in awaited:
            entry.end_replay()

    def restart(self) -> None:
        """Starts the replay again, because an entry that it may be running has been cancelled."""
        if self._attempt:
            self._attempt.cancel()
            self._stale |= self._unconfirmed

    async def _replay(self) -> None:
        """Makes one attempt. Unless it succeeds, the arrays that it has touched stay stale."""
        log = self._log
        log.prune()
        seeds = {buffer for buffer in log.buffers if buffer in self._stale or buffer.lost()}
        entries, buffers = _connected(log.entries, seeds)
        for buffer in seeds - buffers:
            buffer.revert(buffer.lost())
        self._stale = buffers
        last_use = {buffer: entry for entry in entries for buffer in (*entry.reads, *entry.writes)}
        for buffer in buffers:
            buffer.revert(buffer.whole)
        if entries:
            logger.info("clspan: repeating %d operations to recover arrays", len(entries))
        for entry in entries:
            if isinstance(entry, Patch):
                entry.buffer.put(entry.region, entry.contents)
            elif self._late_errors or not await self._redo(entry):
                await self._drain()
                return
            for buffer in durable((*entry.reads, *entry.writes)):
                if buffer.is_freed and last_use[buffer] is entry:
                    buffer.free()
        if await self._drain():
            self._stale = set()

    async def _drain(self) -> bool:
        """Waits for what was queued, and returns whether it all succeeded."""
        if self._running:
            await asyncio.wait(self._running)
        return not self._late_errors

    async def _redo(self, entry: Computation) -> bool:
        """Issues an entry again. Returns False if the replay must start again."""
        if not entry.error:
            queued = self._may_queue and not (entry.inputs or entry.is_suspect)
            if not (queued or await self._drain()):
                return False
            operation = Operation(
                None, entry.label, entry.reads, entry.writes, queued, tally=entry.tally
            )
            issued = Outcome()
            operation.start(on_issue=lambda _: issued.settle())
            task = spawn(self._perform(entry, operation), self._running)
            await issued.settled()
            error = task.result() if task.done() else None
            if error and not (await self._drain() and await self._give_up(entry, error, operation)):
                return False
        if entry.error:
            entry.spoil(entry.error)
        return True

    async def _perform(self, entry: Computation, operation: Operation) -> BaseException | None:
        """Runs an entry. Returns the error, if it failed and changed nothing."""
        operation.tally.work.clear()
        try:
            for buffer, contents in entry.inputs.items():
                is_written = buffer in entry.writes
                lent = await spool.start_duplicating(contents).result() if is_written else contents
                buffer.lend(lent)
            await entry.run(operation, self._scope(entry))
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # the user's `devices=` may raise anything
            if not operation.is_issued:
                return error
            self._late_errors.append(error)
            if isinstance(error, Exception) and not isinstance(error, ClusterError):
                report_bug(error)  # or the next attempt would hide it
        finally:
            for buffer in entry.inputs:
                buffer.give_back()
            operation.issue()
        return None

    async def _give_up(self, entry: Computation, error: BaseException, attempt: Operation) -> bool:
        """Fails the entry for good, unless it is worth another try. Returns whether it did."""
        if isinstance(error, NoNodesError):
            while not self._fleet.within(entry.scope):
                await self._fleet.members.changed.wait()
            return False
        if final := self._retries.final_error(entry, attempt, error, not entry.replayed):
            entry.fail(final)
        return bool(final)

    def _scope(self, entry: Computation) -> Scope:
        """The entry's scope, with no time limit if it has ended once: fewer devices are slower."""
        if entry.scope not in self._unlimited:
            self._unlimited[entry.scope] = dataclasses.replace(entry.scope, kernel_timeout=None)
        return entry.scope if entry.replayed else self._unlimited[entry.scope]


def _connected(
    entries: list[Entry], seeds: Collection[DurableBuffer]
) -> tuple[list[Entry], set[DurableBuffer]]:
    """Returns the entries to run again, and the arrays that must go back to their bases.

    A live array that no entry writes is as good as its base, so it connects nothing.
    """
    written = {buffer for entry in entries for buffer in durable(entry.writes)}
    users: dict[Buffer, list[Entry]] = {}
    for entry in entries:
        for buffer in (*entry.reads, *entry.writes):
            users.setdefault(buffer, []).append(entry)
    buffers, chosen = written.intersection(seeds), set()
    pending = list(buffers)
    while pending:
        for entry in users[pending.pop()]:
            if entry not in chosen:
                chosen.add(entry)
                for buffer in durable((*entry.reads, *entry.writes)):
                    if buffer in written and buffer not in buffers:
                        pending.append(buffer)
                    if buffer in written or buffer.is_freed:
                        buffers.add(buffer)
    return [entry for entry in entries if entry in chosen], buffers
