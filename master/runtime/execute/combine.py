"""Makes one result of several that claim the same bytes: by reducing, or by merging elements.

A cluster array's are combined on the devices that hold them, and a NumPy array's on the master.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from node import combining

from ...net.outcome import in_thread
from ...net.pipes import THREAD_BYTES, Bytes
from ...plan.graphs import RUN_SPANS, Command
from ...plan.patterns import Pattern
from ...plan.regions import EMPTY, Region
from ...plan.tasks import ALIGNMENT, Reduction
from ..device import Block, RemoteDevice
from ..memory import moves
from ..memory.buffer import Buffer, Copy
from ..pool import OutOfMemory, reservation
from ..tally import Traffic
from .drafts import Result
from .job import CannotSplit

_PIECE_BYTES = 16 << 20
_PIECES_IN_MEMORY = 8


class _Combination(NamedTuple):
    """The results that claim parts of a region, and how they become one."""

    array: Buffer
    region: Region
    claims: list[tuple[Buffer, Region]]
    unit: int  # an element's size
    reduction: Reduction | None = None  # or else changed elements are merged

    @property
    def places_needed(self) -> int:
        """For the total, for each result in turn, and to merge also for the old contents."""
        return 2 if self.reduction else 3


async def reduce(array: Buffer, results: list[Result], into: Buffer, traffic: Traffic) -> None:
    """Combines partial results with the old contents, in the order in which they are given."""
    for how in dict.fromkeys(how for result in results for how in result.reductions):
        claims = [(result.version, result.reductions.get(how, EMPTY)) for result in results]
        region = Region.union([claim for _, claim in claims])
        await _combine(_Combination(array, region, claims, how.itemsize, how), into, traffic)


async def merge(array: Buffer, results: list[Result], into: Buffer, traffic: Traffic) -> None:
    """Merges the bytes that several results claim, and drops them from those."""
    claims, unit = [(each.version, each.version.valid) for each in results], results[0].unit
    if Region.are_disjoint([claim for _, claim in claims]):
        return
    claimed = contested = EMPTY
    for _, claim in claims:
        contested |= claimed & claim
        claimed |= claim
    contested = contested.widened(unit)
    await _combine(_Combination(array, contested, claims, unit), into, traffic)
    for version, _ in claims:
        for copy in version.copies:
            copy.valid -= contested


async def _combine(whole: _Combination, into: Buffer, traffic: Traffic) -> None:
    """Gives `into` the combined bytes, piece by piece."""
    sites, taken = _sites(whole), Counter[RemoteDevice]()
    limits = [min(d.memory.capacity // _PIECES_IN_MEMORY, d.traits.largest_buffer) for d in sites]
    grain = ALIGNMENT * whole.unit
    for region in whole.region.pieces(
        max(min([_PIECE_BYTES, *limits]) // grain, 1) * grain, RUN_SPANS
    ):
        piece = whole._replace(region=region)
        if costs := {d: (whole.array.missing_from(d, region), taken[d]) for d in sites}:
            device = min(costs, key=costs.__getitem__)
            taken[device] += 1
            with contextlib.suppress(OutOfMemory):  # other masters may have filled the node
                await _on_device(piece, device, into, traffic)
                continue
        places = [np.empty(region.nbytes, np.uint8) for _ in range(piece.places_needed)]
        await _work(piece, places, traffic)
        Copy(into, places[0], region, region)


def _sites(whole: _Combination) -> list[RemoteDevice]:
    """The devices that hold a result, and that the others reach without passing the master."""
    blocks = (copy.block for version, _ in whole.claims for copy in version.copies)
    holders = list({block.device: None for block in blocks if block})
    return [device for device in holders if all(moves.reaches(each, device) for each in holders)]


async def _on_device(
    piece: _Combination, device: RemoteDevice, into: Buffer, traffic: Traffic
) -> None:
    memory, region, blocks = device.memory, piece.region, []
    async with reservation({memory: piece.places_needed * (region.nbytes + memory.page)}):
        try:
            for _ in range(piece.places_needed):
                blocks.append(await memory.allocate(region.nbytes))
            await _work(piece, blocks, traffic)
            Copy(into, blocks[0], region, region)
        finally:
            for block in blocks:
                block.unpin()


async def _work(piece: _Combination, places: list[Any], traffic: Traffic) -> None:
    """Leaves the combined bytes in the first of the places, which are all blocks or all memory."""
    (total, theirs, *original), region, how = places, piece.region, piece.reduction
    packed = Region.span(0, region.nbytes)
    await piece.array.fill(total, region, region, traffic)
    if not how:
        await moves.move(original[0], packed, total, packed, traffic)
    neutral: Block | Bytes | Pattern = Pattern.of(how.identity) if how else original[0]
    name, *settings = ("reduce", *how) if how else ("merge", piece.unit)
    executions = []
    for version, claim in ((each, claim & region) for each, claim in piece.claims):
        if not claim:
            continue
        if claim != region:
            await moves.move(theirs, packed, neutral, packed, traffic)
        await version.fill(theirs, region, claim, traffic)
        if isinstance(total, Block):
            executions.append(total.device.run([Command(name, (*places, *settings))]))
        else:
            _check(await _on_master(getattr(combining, name), *places, *settings))
    for execution in executions:
        await execution.settled()
        if error := execution.error and (total.error or execution.error):
            raise error
        _check(execution.value[1][0])


async def _on_master(function: Any, total: Bytes, *rest: Any) -> bool:
    if len(total) < THREAD_BYTES:
        return bool(function(total, *rest))
    return bool(await in_thread(lambda: function(total, *rest)))


def _check(has_succeeded: bool) -> None:
    if not has_succeeded:
        raise CannotSplit("two devices changed one element differently")
