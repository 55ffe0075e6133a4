"""Makes the results of a job's tasks the next version of its arrays: all of them, or none."""

from __future__ import annotations

import functools

import numpy as np

from ...net.outcome import start_thread
from ...net.pipes import Bytes, copy_bytes
from ...plan.regions import EMPTY, Region
from ..memory.buffer import Buffer, Copy
from ..tally import Traffic
from .drafts import Result
from .job import CannotSplit

_MERGE_BYTES = 16 << 20
_THREAD_BYTES = 1 << 20


async def commit(every: list[Result], traffic: Traffic) -> None:
    results: dict[tuple[Buffer, int], list[Result]] = {}
    for result in every:
        results.setdefault((result.array, result.base), []).append(result)
    settled: dict[Buffer, list[Buffer]] = {}
    for (array, _), listed in results.items():
        versions = [result.version for result in listed]
        if listed[0].reductions:
            versions = [await _reduce(array, listed, traffic)]
        elif listed[0].unit and len(versions) > 1:
            versions.append(await _merge(array, versions, listed[0].unit, traffic))
        settled.setdefault(array, []).extend(versions)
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

    if sum(copy.valid.nbytes for _, copy in deliveries) < _THREAD_BYTES:
        deliver()
    else:
        delivery = start_thread(deliver)
        await delivery.settled_despite_cancel(on_cancel=bool)  # too late: the call has succeeded
        await delivery.result()


async def _reduce(array: Buffer, results: list[Result], traffic: Traffic) -> Buffer:
    """Combines partial results with the old contents. For integers, the order does not matter."""
    region = Region.union([part for result in results for part in result.reductions.values()])
    totals = await array.read(region, traffic)
    for result in results:
        for how, part in result.reductions.items():
            theirs, ours = await result.version.read(part, traffic), np.empty(part.nbytes, np.uint8)
            packed, there = Region.span(0, part.nbytes), part.within(region)
            copy_bytes(ours, packed, totals, there)
            numbers = ours.view(how.dtype)
            getattr(np, how.operation)(numbers, theirs.view(how.dtype), out=numbers)
            copy_bytes(totals, there, ours, packed)
    return Copy(Buffer(array.nbytes), totals, region, region).buffer


async def _merge(array: Buffer, versions: list[Buffer], unit: int, traffic: Traffic) -> Buffer:
    """Merges the bytes that several versions wrote into a new one, and drops them from the others.

    Whole elements are compared: merging by bytes would turn writes of 5 and 768 into 773.
    """
    claims = [version.valid for version in versions]
    settled, step = Buffer(array.nbytes), max(_MERGE_BYTES // unit, 1) * unit
    if Region.are_disjoint(claims):
        return settled
    claimed = contested = EMPTY
    for claim in claims:
        contested |= claimed & claim
        claimed |= claim
    contested = contested.widened(unit)
    for piece in contested.pieces(step, len(contested.spans)):
        original = await array.read(piece, traffic)
        merged = original.copy()
        for version, claim in zip(versions, claims):
            if not piece & claim:
                continue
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
    """Copies the elements that they changed into `merged`. Returns False on a conflict."""
    word = np.dtype(f"u{min(unit & -unit, 8)}")
    ours, new, old = (
        each.view(word).reshape(-1, unit // word.itemsize) for each in (merged, theirs, original)
    )
    changed = (new != old).any(axis=1)
    if (changed & (ours != old).any(axis=1) & (ours != new).any(axis=1)).any():
        return False
    np.copyto(ours, new, where=changed[:, None])
    return True
