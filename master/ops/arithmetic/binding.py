"""Gives the views of a formula's portions their bytes: in the arrays' own blocks, or packed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...plan.regions import EMPTY, Region
from ...plan.tasks import ALIGNMENT, Frame, Read, Window, Write
from ...plan.tiles import round_up
from ...plan.views import View, merged_axes
from ...runtime.device import RemoteDevice
from ...runtime.memory.buffer import Buffer
from .formulas import ArraySpec, Formula, Portion

_SPARE_BYTES, _SPARE_SHARE = 1 << 20, 0.25  # that a block may have beyond the part in use
_FEW_BLOCKS = 16


def region_of(view: View) -> Region:
    """The bytes that a view of an `ArraySpec` reaches."""
    own = view.distinct.transposed(view.order)
    axes = merged_axes(own.shape, [own.steps])
    run = axes.pop()[0] if axes and axes[-1][1] == (1,) else 1
    starts = np.array([view.start], np.int64)
    for length, (step,) in axes:
        starts = np.add.outer(starts, np.arange(length, dtype=np.int64) * step).ravel()
    return Region(np.stack([starts, starts + run], axis=1) * view.buffer.dtype.itemsize)


def regions_of(portions: Sequence[Portion]) -> dict[ArraySpec, Region]:
    found: dict[ArraySpec, Region] = {}
    for view in dict.fromkeys(view for portion in portions for view in portion.views):
        found[view.buffer] = found.get(view.buffer, EMPTY) | region_of(view)
    return found


def windows(
    formula: Formula, portions: Sequence[Portion], buffers: Sequence[Buffer], device: RemoteDevice
) -> dict[ArraySpec, Window]:
    """Makes one window on each array, for all that a device does.

    New blocks get the room that those of like arrays have. So a stencil finds room for its halo
    in the result too, and need not copy it to a larger block.
    """
    regions = regions_of(portions)
    alike = [array for array in regions if array.size == formula.size]
    rooms = [
        room
        for array in alike
        for room in _roomy_blocks(array, regions[array], buffers[array.number], device)
    ]
    found = {}
    for array, region in regions.items():
        buffer, unit = buffers[array.number], array.dtype.itemsize
        start, stop = region.start, region.stop
        for first, end in rooms if array in alike else ():
            start = min(start, (array.start + first) * unit)
            stop = max(stop, (array.start + end) * unit)
        # Kernels want small arrays whole, and a loop over a long one's rows must leave few blocks.
        grain = min(max(_SPARE_BYTES, buffer.nbytes // _FEW_BLOCKS), _spare_memory(device))
        is_coarse = buffer.nbytes <= grain or 2 * array.nbytes <= grain
        grain = round_up(max(grain, 1), ALIGNMENT) if is_coarse else ALIGNMENT
        layout = Region.span(start - start % grain, min(round_up(stop, grain), buffer.nbytes))
        writes = region if array == formula.result else EMPTY
        needs = region if array in formula.inputs else EMPTY
        frame = Frame(region, layout, layout, needs, writes, is_anchored=False)
        found[array] = Window(buffer, frame, unit)
    return found


def _spare_memory(device: RemoteDevice) -> int:
    """How much a block may waste."""
    return device.memory.capacity // 64


def _roomy_blocks(
    array: ArraySpec, region: Region, buffer: Buffer, device: RemoteDevice
) -> list[tuple[int, int]]:
    """Lists the elements that each block has room for, of those that hold little but the region."""
    spare = min(max(_SPARE_BYTES, _SPARE_SHARE * region.nbytes), _spare_memory(device))
    unit = array.dtype.itemsize
    return [
        (max(room.start // unit - array.start, 0), min(room.stop // unit - array.start, array.size))
        for room in (copy.room for copy in buffer.held_by(device))
        if max(room.stop, region.stop) - min(room.start, region.start) <= region.nbytes + spare
    ]


def in_windows(portion: Portion, found: dict[ArraySpec, Window]) -> Portion:
    def bound(view: View) -> View:
        return view._replace(buffer=found[view.buffer])

    return Portion(bound(portion.target), portion.expression.with_views(bound))


def packed(portion: Portion, buffers: Sequence[Buffer]) -> Portion:
    """Gives each view a block of its own, which holds its elements and no others."""

    def bound(view: View, make: Callable[[Buffer, Region], Any]) -> View:
        argument = make(buffers[view.buffer.number], region_of(view))
        return View.dense(argument, view.distinct.shape, view.order).broadcast(view.shape)

    expression = portion.expression.with_views(lambda view: bound(view, Read))
    return Portion(bound(portion.target, Write), expression)
