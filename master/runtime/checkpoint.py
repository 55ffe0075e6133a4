"""Makes the present contents of a log's arrays their bases, so that it can be emptied."""

from __future__ import annotations

from ..net.outcome import in_thread, together
from ..net.pipes import copy_bytes
from ..plan.regions import EMPTY, Region
from . import spool
from .durable import DurableStore
from .log import Log, Patch
from .moves import Traffic


async def fetch_unsaved(store: DurableStore) -> Patch:
    region = store.unsaved - Region.union([part for part, _ in store.errors()])
    contents = spool.zeros(region.nbytes)
    await store.fill(contents, region, region, Traffic())
    return Patch(store, region, contents)


async def take_checkpoint(log: Log) -> None:
    """No operation is running on its arrays. If this fails, bases and log still agree."""
    live = [store for store in log.stores if not store.is_freed]
    errors = [store.errors() for store in live]
    fetched = await together(fetch_unsaved(store) for store in live if store.unsaved)
    patches: dict[DurableStore, list[Patch]] = {store: [] for store in live}
    for entry in (*log.entries, *fetched):
        if isinstance(entry, Patch) and entry.store in patches and entry.region:
            if entry.is_whole:
                patches[entry.store].clear()
            patches[entry.store].append(entry)
    for store, listed in patches.items():
        if listed and store.base is None and not listed[0].is_whole:
            store.base = spool.zeros(store.nbytes)

    # From here on nothing can fail.
    def apply_all() -> None:
        for listed in patches.values():
            for patch in listed:
                _apply(patch)

    copied = (each.nbytes for listed in patches.values() for each in listed if not each.is_whole)
    if sum(copied) < spool.THREAD_BYTES:
        apply_all()
    else:
        await in_thread(apply_all)
    for store, failed in zip(live, errors):
        store.base_errors, store.unsaved = failed, EMPTY
    log.entries.clear()


def _apply(patch: Patch) -> None:
    """A copy may share the base's memory, but is never valid where the array has changed."""
    store = patch.store
    if patch.is_whole:
        store.base = patch.contents
    else:
        assert store.base is not None
        copy_bytes(store.base, patch.region, patch.contents, Region.span(0, patch.nbytes))
