"""Makes the present contents of a log's arrays their bases, so that it can be emptied."""

from __future__ import annotations

from ...net.outcome import in_thread, together
from ...net.pipes import copy_bytes
from ...plan.regions import EMPTY, Region
from ..tally import Traffic
from . import spool
from .durable import DurableBuffer
from .log import Log, Patch


async def fetch_unsaved(buffer: DurableBuffer) -> Patch:
    region = buffer.unsaved - Region.union([part for part, _ in buffer.errors()])
    contents = spool.zeros(region.nbytes)
    await buffer.fill(contents, region, region, Traffic())
    return Patch(buffer, region, contents)


async def take_checkpoint(log: Log) -> None:
    """No operation is running on its arrays. If this fails, bases and log still agree."""
    live = [buffer for buffer in log.buffers if not buffer.is_freed]
    errors = [buffer.errors() for buffer in live]
    fetched = await together(fetch_unsaved(buffer) for buffer in live if buffer.unsaved)
    patches: dict[DurableBuffer, list[Patch]] = {buffer: [] for buffer in live}
    for entry in (*log.entries, *fetched):
        if isinstance(entry, Patch) and entry.buffer in patches and entry.region:
            if entry.is_whole:
                patches[entry.buffer].clear()
            patches[entry.buffer].append(entry)
    for buffer, listed in patches.items():
        if listed and buffer.base is None and not listed[0].is_whole:
            buffer.base = spool.zeros(buffer.nbytes)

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
    for buffer, failed in zip(live, errors):
        buffer.base_errors, buffer.unsaved = failed, EMPTY
    log.entries.clear()


def _apply(patch: Patch) -> None:
    """A copy may share the base's memory, but is never valid where the array has changed."""
    buffer = patch.buffer
    if patch.is_whole:
        buffer.base = patch.contents
    else:
        assert buffer.base is not None
        copy_bytes(buffer.base, patch.region, patch.contents, Region.span(0, patch.nbytes))
