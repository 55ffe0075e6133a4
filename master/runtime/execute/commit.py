"""Makes the results of a job's tasks the next version of its arrays: all of them, or none."""

from __future__ import annotations

import contextlib

import numpy as np

from ...net.outcome import start_thread
from ...net.pipes import THREAD_BYTES, Bytes, copy_bytes
from ..memory.buffer import Buffer, Copy
from ..tally import Traffic
from . import combine
from .drafts import Result


async def commit(every: list[Result], traffic: Traffic) -> None:
    results: dict[tuple[Buffer, int], list[Result]] = {}
    for result in every:
        results.setdefault((result.array, result.base), []).append(result)
    settled: dict[Buffer, list[Buffer]] = {}
    with contextlib.ExitStack() as stack:
        for (array, _), listed in results.items():
            versions = settled.setdefault(array, [])
            versions.append(combined := Buffer(array.nbytes))
            stack.callback(combined.clear)
            before = traffic.between_nodes
            if listed[0].reductions:
                await combine.reduce(array, listed, combined, traffic)
            else:
                if listed[0].unit and len(listed) > 1:
                    await combine.merge(array, listed, combined, traffic)
                versions += (result.version for result in listed)
            traffic.note_moved(array, traffic.between_nodes - before)
        await _adopt(settled)


async def _adopt(settled: dict[Buffer, list[Buffer]]) -> None:
    deliveries = []
    copies = {
        array: [copy for version in versions for copy in version.copies if copy.valid]
        for array, versions in settled.items()
    }
    for copy in (copy for held in copies.values() for copy in held):
        if copy.error:
            raise copy.error
    for array, held in copies.items():
        if array.home is None:
            array.adopt(held)
        else:
            deliveries += [(array.home, copy) for copy in held]
    await _deliver(deliveries)


async def _deliver(deliveries: list[tuple[Bytes, Copy]]) -> None:
    def deliver() -> None:
        for home, copy in deliveries:
            assert isinstance(copy.place, np.ndarray)
            copy_bytes(home, copy.valid, copy.place, copy.valid.within(copy.layout))

    if sum(copy.valid.nbytes for _, copy in deliveries) < THREAD_BYTES:
        deliver()
    else:
        delivery = start_thread(deliver)
        await delivery.settled_despite_cancel(on_cancel=bool)  # too late: the call has succeeded
        await delivery.result()
