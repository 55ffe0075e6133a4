"""Makes the results of a job's lanes the next version of its arrays: all of them, or none."""

from __future__ import annotations

import functools

import numpy as np

from ..net.outcome import start_thread
from ..net.pipes import Bytes, copy_bytes
from ..plan.regions import EMPTY
from .job import CannotSplit
from .lane import Lane
from .moves import Traffic
from .store import Copy, Store

_MERGE_BYTES = 16 << 20
_THREAD_BYTES = 1 << 20


async def commit(lanes: list[Lane], traffic: Traffic) -> None:
    results: dict[Store, list[Store]] = {}
    for lane in lanes:
        for array, result in lane.results.items():
            results.setdefault(array, []).append(result)
    units = {array: unit for lane in lanes for array, unit in lane.units.items()}
    for array, versions in results.items():
        if array in units and len(versions) > 1:
            versions.append(await _merge(array, versions, units[array], traffic))
    deliveries = []
    copies = {
        array: [copy for version in versions for copy in version.copies if copy.valid]
        for array, versions in results.items()
    }
    for copy in (copy for listed in copies.values() for copy in listed):
        if copy.error:
            raise copy.error
    for array, listed in copies.items():
        if array.home is None:
            array.adopt(listed)
        else:
            deliveries += [(array.home, copy) for copy in listed]
    await _deliver(deliveries)


async def _deliver(deliveries: list[tuple[Bytes, Copy]]) -> None:
    def deliver() -> None:
        for home, copy in deliveries:
            assert isinstance(copy.place, np.ndarray)
            copy_bytes(home, copy.valid, copy.place, copy.valid.within(copy.layout))

    if sum(copy.valid.nbytes for _, copy in deliveries) < _THREAD_BYTES:
        deliver()
    else:
        delivery = start_thread(deliver)
        await delivery.settled_despite_cancel(on_cancel=bool)  # too late: the call has succeeded
        await delivery.result()


async def _merge(array: Store, versions: list[Store], unit: int, traffic: Traffic) -> Store:
    """Settles the bytes that several lanes claim, and takes those from their claims.

    Whole elements are compared: merging by bytes would turn writes of 5 and 768 into 773.
    """
    claims, claimed, contested = [], EMPTY, EMPTY
    for version in versions:
        claims.append(version.valid)
        contested |= claimed & claims[-1]
        claimed |= claims[-1]
    settled, step = Store(array.nbytes), max(_MERGE_BYTES // unit, 1) * unit
    for piece in contested.pieces(step, len(contested.spans)):
        original = await array.read(piece, traffic)
        merged = original.copy()
        for version, claim in zip(versions, claims):
            theirs = original.copy()
            await version.fill(theirs, piece, piece & claim, traffic)
            merge = functools.partial(_merge_elements, merged, theirs, original, unit)
            if not await start_thread(merge).result():
                raise CannotSplit("two devices changed one element differently")
        Copy(settled, merged, piece, piece)
    for version in versions:
        for copy in version.copies:
            copy.valid -= contested
    return settled


def _merge_elements(merged: Bytes, theirs: Bytes, original: Bytes, unit: int) -> bool:
    """Returns False on a conflict."""
    word = np.dtype(f"u{min(unit & -unit, 8)}")
    ours, new, old = (
        each.view(word).reshape(-1, unit // word.itemsize) for each in (merged, theirs, original)
    )
    changed = (new != old).any(axis=1)
    if (changed & (ours != old).any(axis=1) & (ours != new).any(axis=1)).any():
        return False
    np.copyto(ours, new, where=changed[:, None])
    return True
