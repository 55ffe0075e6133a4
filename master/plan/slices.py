"""Basic NumPy indexing, as a region to move and what is left to do on the master."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from .regions import Region

# Many short runs cost more to move than the gaps between them.
_FEW_RUNS = 1024
_LONG_RUN_BYTES = 512


class Selection:
    """`array[index]` is `box[self.residue].reshape(self.shape)`, where `box` holds `region`."""

    def __init__(self, shape: tuple[int, ...], itemsize: int, index: Any) -> None:
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            is_integer = isinstance(part, (int, np.integer)) and not isinstance(part, bool)
            if not (is_integer or isinstance(part, slice) or part is None or part is Ellipsis):
                raise TypeError(
                    "a cluster array takes integers, slices, None and ... as indices, not "
                    f"{type(part).__name__}; index the result of get() instead"
                )
        selected = np.broadcast_to(np.empty((), bool), shape)[index]  # raises as NumPy does
        self.shape: tuple[int, ...] = selected.shape
        self.is_scalar = not isinstance(selected, np.ndarray)
        picks = _picks(shape, parts)
        box = _box(shape, itemsize, [pick if pick.step > 0 else pick[::-1] for pick in picks])
        self.region = Region.box(shape, itemsize, box) if selected.size else Region()
        self.box_shape = tuple(map(len, box))
        self.residue: Any = (*map(_within, picks, box), ...)
        self.fills_box = math.prod(self.box_shape) == selected.size
        is_forward = all(pick.step > 0 or len(pick) == 1 for pick in picks)
        self.is_one_run = not selected.size or (
            is_forward and self.fills_box and len(self.region.spans) == 1
        )


def _picks(shape: tuple[int, ...], parts: tuple[Any, ...]) -> list[range]:
    given = [part for part in parts if part is not None]
    gap = next((i for i, part in enumerate(given) if part is Ellipsis), len(given))
    before, after = given[:gap], given[gap + 1 :]
    axes = [*before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after]
    return [
        range(size)[part] if isinstance(part, slice) else range(size)[operator.index(part) :][:1]
        for size, part in zip(shape, axes)
    ]


def _box(shape: tuple[int, ...], itemsize: int, box: list[range]) -> list[range]:
    """Widens the picks from the last axis on, until their runs are few or long."""
    run = itemsize
    if not all(box):
        return box
    for axis in reversed(range(len(shape))):
        if box[axis].step > 1:
            if run >= _LONG_RUN_BYTES or math.prod(map(len, box[: axis + 1])) <= _FEW_RUNS:
                break
            box[axis] = range(box[axis][0], box[axis][-1] + 1)
        if run * len(box[axis]) >= _LONG_RUN_BYTES or math.prod(map(len, box[:axis])) <= _FEW_RUNS:
            if len(box[axis]) < shape[axis]:
                break
        else:
            box[axis] = range(shape[axis])
        run *= shape[axis]
    return box


def _within(pick: range, box: range) -> slice:
    if len(pick) <= 1:
        start = box.index(pick[0]) if pick else 0
        return slice(start, start + len(pick))
    first, last = box.index(pick[0]), box.index(pick[-1])
    step = pick.step // box.step
    return (
        slice(first, last + 1, step) if step > 0 else slice(first, last - 1 if last else None, step)
    )
