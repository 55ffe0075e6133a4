"""Makes lost arrays again, from their bases and their log."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Collection

from node import wire

from ..errors import ClusterError, KernelError, NoNodesError
from ..net.link import NodeLost
from . import spool
from .dispatch import no_device_error
from .durable import DurableStore, is_loss
from .fleet import Fleet, Scope
from .log import Deed, Entry, Log, Patch, durable
from .operation import Operation
from .report import Tally
from .store import Store

logger = logging.getLogger("clspan")

# A crash can take a device's memory with it, and so look like a loss however often it is tried.
MOST_SETBACKS = 4


def may_pass(
    error: BaseException, arrays: list[DurableStore], tally: Tally, has_succeeded: bool = False
) -> bool:
    """Whether work on these arrays that failed so, and changed nothing, is worth another try."""
    if not isinstance(error, ClusterError):
        return False
    if any(store.lost() for store in arrays):
        return True
    if any(error is poison for store in arrays for _, poison in store.errors()):
        return False
    has_crashed = isinstance(error, KernelError) and error._kind == wire.CRASHED
    return has_succeeded or (
        is_loss(error) and not (has_crashed and tally.retries >= MOST_SETBACKS)
    )


def is_setback(error: BaseException, arrays: list[DurableStore]) -> bool:
    """Whether a failure counts towards giving up. Any number of nodes may be lost."""
    return not (isinstance(error, NodeLost) and any(store.lost() for store in arrays))


def last_word(error: BaseException, tally: Tally) -> BaseException:
    """A loss that keeps coming is only the effect of what went wrong on the devices."""
    is_effect = is_loss(error) and tally.left_out
    return no_device_error(tally.label, tally.left_out) if is_effect else error


class Recovery:
    """No operation is running on the log's arrays."""

    def __init__(self, log: Log, fleet: Fleet) -> None:
        self._log, self._fleet = log, fleet
        self._unsound: set[DurableStore] = set()  # an attempt has left them at an earlier version
        self._unlimited: dict[Scope, Scope] = {}

    async def run(self) -> None:
        log = self._log
        doubtful = [each for each in log.entries if isinstance(each, Deed) and each.verdict]
        doubted = {store for deed in doubtful for store in durable(deed.writes)}

        def restart(attempt: asyncio.Future[None]) -> None:
            attempt.cancel()
            self._unsound |= doubted

        self._unsound |= doubted
        while self._unsound or any(store.lost() for store in log.stores):
            attempt = asyncio.ensure_future(self._attempt())
            log.interrupt = functools.partial(restart, attempt)
            try:
                await asyncio.wait([attempt])
            finally:
                attempt.cancel()
            if not attempt.cancelled():
                attempt.result()
        for deed in doubtful:
            deed.resolve()

    async def _attempt(self) -> None:
        log = self._log
        log.prune()
        seeds = {store for store in log.stores if store in self._unsound or store.lost()}
        entries, stores = _connected(log.entries, seeds)
        for store in seeds - stores:
            store.revert(store.lost())
        self._unsound = stores
        last_use = {store: entry for entry in entries for store in (*entry.reads, *entry.writes)}
        for store in stores:
            store.revert(store.whole)
        if entries:
            logger.info("clspan: repeating %d operations to recover arrays", len(entries))
        for entry in entries:
            if isinstance(entry, Patch):
                entry.store.put(entry.region, entry.contents)
            elif not await self._redo(entry):
                return
            for store in durable((*entry.reads, *entry.writes)):
                if store.is_freed and last_use[store] is entry:
                    store.free()
        self._unsound = set()

    async def _redo(self, deed: Deed) -> bool:
        """Returns False if the replay must start again."""
        if not deed.error and (failure := await self._try(deed)):
            error, tally = failure
            if isinstance(error, NoNodesError):
                while not self._fleet.within(deed.scope):
                    await self._fleet.members.changed.wait()
                return False
            arrays = durable((*deed.reads, *deed.writes))
            if may_pass(error, arrays, tally, has_succeeded=not deed.verdict):
                deed.setbacks += is_setback(error, arrays)
                if deed.setbacks < MOST_SETBACKS:
                    return False
                error = last_word(error, tally)
            deed.error = error
        if deed.error:
            for store in durable(deed.writes):
                store.fail(deed.error)
        return True

    async def _try(self, deed: Deed) -> tuple[BaseException, Tally] | None:
        """It is not queued, so not done in place, and a crash is retried from the old version."""
        operation = Operation(None, deed.label, deed.reads, deed.writes)
        if deed.tally:
            operation.tally = deed.tally
            deed.tally.work.clear()
        try:
            for store, contents in deed.inputs.items():
                is_written = store in deed.writes
                lent = await spool.start_duplicating(contents).result() if is_written else contents
                store.lend(lent)
            await deed.run(operation, deed.scope if deed.verdict else self._without_limit(deed))
        except Exception as error:
            return error, operation.tally
        finally:
            for store in deed.inputs:
                store.give_back()
        return None

    def _without_limit(self, deed: Deed) -> Scope:
        """It has ended once, and fewer devices may take longer over it."""
        if deed.scope not in self._unlimited:
            self._unlimited[deed.scope] = dataclasses.replace(deed.scope, kernel_timeout=None)
        return self._unlimited[deed.scope]


def _connected(
    entries: list[Entry], seeds: Collection[DurableStore]
) -> tuple[list[Entry], set[DurableStore]]:
    """The entries to do again, and the arrays that must go back to their bases for that.

    A live array that no entry writes is as good as its base, so it connects nothing.
    """
    written = {store for entry in entries for store in durable(entry.writes)}
    users: dict[Store, list[Entry]] = {}
    for entry in entries:
        for store in (*entry.reads, *entry.writes):
            users.setdefault(store, []).append(entry)
    stores, chosen = written.intersection(seeds), set()
    pending = list(stores)
    while pending:
        for entry in users[pending.pop()]:
            if entry not in chosen:
                chosen.add(entry)
                for store in durable((*entry.reads, *entry.writes)):
                    if store in written and store not in stores:
                        pending.append(store)
                    if store in written or store.is_freed:
                        stores.add(store)
    return [entry for entry in entries if entry in chosen], stores
