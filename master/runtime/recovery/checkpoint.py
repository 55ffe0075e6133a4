"""Makes the present contents of a log's arrays their bases, so that it can be emptied."""

from __future__ import annotations

import numpy as np

from ...net.outcome import in_thread, together
from ...net.pipes import THREAD_BYTES
from ...plan.patterns import ZEROS
from ...plan.regions import Region
from ..memory.moves import move_on_master
from ..tally import Traffic
from . import spool
from .durable import DurableBuffer
from .entries import Patch
from .log import Log


async def fetch_unsaved(buffer: DurableBuffer) -> Patch:
    """Fetches the bytes of an array that only nodes know."""
    region = buffer.unsaved - Region.union([part for part, _ in buffer.errors()])
    contents = spool.zeros(region.nbytes)
    await buffer.fill(contents, region, region, Traffic())
    return Patch(buffer, region, contents)


async def take_checkpoint(log: Log) -> None:
    """Updates the bases and empties the log. No operation may be running on its arrays.

    If this fails, the bases and the log still agree.
    """
    errors = {buffer: buffer.errors() for buffer in log.live}
    fetched = await together(fetch_unsaved(buffer) for buffer in log.live if buffer.unsaved)
    bases = {buffer: buffer.base for buffer in log.live}
    parts: dict[DurableBuffer, list[Patch]] = {}  # to copy into the bases
    for entry in (*log.entries, *fetched):
        if type(entry) is Patch and entry.buffer in bases and entry.region:
            if entry.is_whole:
                bases[entry.buffer], parts[entry.buffer] = entry.contents, []
            else:
                parts.setdefault(entry.buffer, []).append(entry)
    copies = []
    for buffer, patches in parts.items():
        if not patches:
            continue
        if not isinstance(base := bases[buffer], np.ndarray):
            if base and base is not ZEROS:
                patches.insert(0, Patch(buffer, buffer.whole, base))
            bases[buffer] = base = spool.zeros(buffer.nbytes)
        copies += [(base, patch) for patch in patches]

    # From here on nothing can fail. A buffer's copy may share the base's memory, but is never
    # valid where the array has changed.
    def copy_all() -> None:
        for base, patch in copies:
            move_on_master(base, patch.region, patch.contents, Region.span(0, patch.region.nbytes))

    if sum(patch.region.nbytes for _, patch in copies) < THREAD_BYTES:
        copy_all()
    else:
        await in_thread(copy_all)
    for buffer, contents in bases.items():
        buffer.set_base(contents, errors[buffer])
    log.clear_entries()
