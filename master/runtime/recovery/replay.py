"""Makes lost arrays again, from their bases and their log."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Collection

from ...errors import ClusterError, NoNodesError
from ...net.link import NodeLost
from ...net.outcome import report_bug, spawn
from ..fleet import Fleet, Scope
from ..memory.buffer import Buffer
from ..queue.operation import Operation
from . import spool
from .durable import DurableBuffer
from .log import Deed, Entry, Log, Patch, durable
from .setbacks import MOST_SETBACKS, is_setback, last_word, may_pass

logger = logging.getLogger("clspan")


class Recovery:
    """No operation is running on the log's arrays.

    Launches are queued in place, as they first were, until one fails though no node was lost.
    From then on each waits for the last and keeps the old version, so a crash has one culprit
    and can be retried.
    """

    def __init__(self, log: Log, fleet: Fleet) -> None:
        self._log, self._fleet = log, fleet
        self._unsound: set[DurableBuffer] = set()  # an attempt has left them at an earlier version
        self._may_queue = True
        self._running: set[asyncio.Future[Exception | None]] = set()
        self._spoilers: list[Exception] = []  # the failures of launches that were in place
        self._unlimited: dict[Scope, Scope] = {}

    async def run(self) -> None:
        log = self._log
        doubtful = [each for each in log.entries if isinstance(each, Deed) and each.verdict]
        doubted = {buffer for deed in doubtful for buffer in durable(deed.writes)}

        def restart(attempt: asyncio.Future[None]) -> None:
            attempt.cancel()
            self._unsound |= doubted

        self._unsound |= doubted
        while self._unsound or any(buffer.lost() for buffer in log.buffers):
            attempt = asyncio.ensure_future(self._attempt())
            log.interrupt = functools.partial(restart, attempt)
            try:
                await asyncio.wait([attempt])
            finally:
                attempt.cancel()
                for task in self._running:
                    task.cancel()
            await self._drain()
            if not attempt.cancelled():
                attempt.result()
                if self._spoilers and not any(isinstance(e, NodeLost) for e in self._spoilers):
                    self._may_queue = False
            self._spoilers.clear()
        for deed in doubtful:
            deed.resolve()

    async def _attempt(self) -> None:
        log = self._log
        log.prune()
        seeds = {buffer for buffer in log.buffers if buffer in self._unsound or buffer.lost()}
        entries, buffers = _connected(log.entries, seeds)
        for buffer in seeds - buffers:
            buffer.revert(buffer.lost())
        self._unsound = buffers
        last_use = {buffer: entry for entry in entries for buffer in (*entry.reads, *entry.writes)}
        for buffer in buffers:
            buffer.revert(buffer.whole)
        if entries:
            logger.info("clspan: repeating %d operations to recover arrays", len(entries))
        for entry in entries:
            if isinstance(entry, Patch):
                entry.buffer.put(entry.region, entry.contents)
            elif self._spoilers or not await self._redo(entry):
                await self._drain()
                return
            for buffer in durable((*entry.reads, *entry.writes)):
                if buffer.is_freed and last_use[buffer] is entry:
                    buffer.free()
        if await self._drain():
            self._unsound = set()

    async def _drain(self) -> bool:
        """Waits for what was queued, and returns whether it all succeeded."""
        if self._running:
            await asyncio.wait(self._running)
        return not self._spoilers

    async def _redo(self, deed: Deed) -> bool:
        """Returns False if the replay must start again."""
        if not deed.error:
            queued = self._may_queue and not (deed.inputs or deed.is_suspect)
            if not (queued or await self._drain()):
                return False
            operation = Operation(None, deed.label, deed.reads, deed.writes, queued)
            operation.tally = deed.tally or operation.tally
            task = spawn(self._perform(deed, operation), self._running)
            await operation.issued.settled()
            error = task.result() if task.done() else None
            if error and not (await self._drain() and await self._judge(deed, error, operation)):
                return False
        if deed.error:
            for buffer in durable(deed.writes):
                buffer.fail(deed.error)
        return True

    async def _perform(self, deed: Deed, operation: Operation) -> Exception | None:
        """Returns the error, if it failed and changed nothing."""
        operation.tally.work.clear()
        try:
            for buffer, contents in deed.inputs.items():
                is_written = buffer in deed.writes
                lent = await spool.start_duplicating(contents).result() if is_written else contents
                buffer.lend(lent)
            await deed.run(operation, deed.scope if deed.verdict else self._without_limit(deed))
        except Exception as error:
            if not operation.issued.done:
                return error
            self._spoilers.append(error)
            if not isinstance(error, ClusterError):  # or the next attempt would hide it
                report_bug(error)
        finally:
            for buffer in deed.inputs:
                buffer.give_back()
            operation.issue()
        return None

    async def _judge(self, deed: Deed, error: BaseException, operation: Operation) -> bool:
        """Returns whether the deed has failed for good."""
        if isinstance(error, NoNodesError):
            while not self._fleet.within(deed.scope):
                await self._fleet.members.changed.wait()
            return False
        if may_pass(error, operation.arrays, operation.tally, has_succeeded=not deed.verdict):
            deed.setbacks += is_setback(error, operation.arrays)
            if deed.setbacks < MOST_SETBACKS:
                return False
            error = last_word(error, operation.tally)
        deed.error = error
        return True

    def _without_limit(self, deed: Deed) -> Scope:
        """It has ended once, and fewer devices may take longer over it."""
        if deed.scope not in self._unlimited:
            self._unlimited[deed.scope] = dataclasses.replace(deed.scope, kernel_timeout=None)
        return self._unlimited[deed.scope]


def _connected(
    entries: list[Entry], seeds: Collection[DurableBuffer]
) -> tuple[list[Entry], set[DurableBuffer]]:
    """The entries to do again, and the arrays that must go back to their bases for that.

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
