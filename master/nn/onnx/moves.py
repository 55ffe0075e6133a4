"""The ONNX operators that only rearrange elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from ...plan.tiles import ceiling
from ...plan.views import View
from ..graph.builder import Graph, Operand
from .registry import axis_of, integers, operator, scalar

_FLOAT_TYPES = 1, 10, 11, "FLOAT", "FLOAT16", "DOUBLE"
_MOST_PARTS = 1 << 17  # of a Split or a Gather, each of which becomes a view or a copy


@operator("Identity", only_moves=True)
@operator("Cast", to=lambda to: to in _FLOAT_TYPES)
@operator("Dropout", constants=(1, 2), training_mode=lambda mode: not mode.any())
def identity(graph: Graph, x: View, ratio: Any = None, training_mode: Any = None) -> View:
    return x


@operator("Shape")
def shape(graph: Graph, x: View, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


@operator("Reshape", constants=[1], only_moves=True)
def reshape(graph: Graph, x: View, shape: Any, *, allowzero: int = 0) -> View:
    lengths = integers(shape)
    if not allowzero:  # a zero keeps the length that the axis had
        lengths = [n or x.shape[axis_of(axis, len(x.shape))] for axis, n in enumerate(lengths)]
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.size // max(-math.prod(lengths), 1)
    return graph.reshape(x, lengths)


@operator("Flatten", only_moves=True)
def flatten(graph: Graph, x: View, *, axis: int = 1) -> View:
    axis = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return graph.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", constants=[1], only_moves=True)
def squeeze(graph: Graph, x: View, axes: Any = None) -> View:
    gone = [axis_of(axis, len(x.shape)) for axis in integers(axes)]
    kept = (n for axis, n in enumerate(x.shape) if (axis not in gone if gone else n != 1))
    return graph.reshape(x, list(kept))


@operator("Unsqueeze", constants=[1], only_moves=True)
def unsqueeze(graph: Graph, x: View, axes: Any) -> View:
    lengths, added = list(x.shape), integers(axes)
    for axis in sorted(axis_of(axis, len(lengths) + len(added)) for axis in added):
        lengths.insert(axis, 1)
    return graph.reshape(x, lengths)


@operator("Transpose", only_moves=True)
def transpose(graph: Graph, x: View, *, perm: Any = None) -> View:
    order = integers(perm) or list(reversed(range(len(x.shape))))
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{order} is not an order of the axes of {x.shape}")
    return x.transposed(order)


@operator("Concat", only_moves=True)
def concat(graph: Graph, *parts: Operand, axis: int = 1) -> View:
    return graph.concatenate(parts, axis_of(axis, len(parts[0].shape)))


@operator("Split", constants=[1], only_moves=True)
def split(
    graph: Graph, x: View, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[View]:
    axis = axis_of(axis, len(x.shape))
    length = x.shape[axis]
    sizes = integers(split, _MOST_PARTS)
    if sizes and (sum(sizes) != length or min(sizes) < 0):
        raise ValueError(f"parts of {sizes} do not make up {length}")
    if (parts := len(sizes) or num_outputs or outputs) != outputs:
        raise ValueError(f"it makes {parts} parts, but has {outputs} outputs")
    edges = [0, *itertools.accumulate(sizes or [ceiling(length, outputs)] * outputs)]
    return [x.sliced(axis, range(length)[start:end]) for start, end in zip(edges, edges[1:])]


@operator("Slice", constants=(1, 2, 3, 4), only_moves=True)
def slice_(
    graph: Graph, x: View, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> View:
    count = len(starts := integers(starts))
    lists = starts, integers(ends), integers(axes) or range(count), integers(steps) or [1] * count
    if {*map(len, lists)} != {count}:
        raise ValueError("its starts, ends, axes and steps differ in number")
    for start, end, axis, step in zip(*lists):
        axis = axis_of(axis, len(x.shape))
        start = max(start, -x.shape[axis])  # where Python would give nothing, going backwards
        picks = range(x.shape[axis])[start:end:step]
        # With one pick the step means nothing, but a huge one would not fit a kernel's int.
        picks = picks if len(picks) > 1 else range(picks.start, picks.start + len(picks))
        x = x.sliced(axis, picks)
    return x


@operator("Gather", constants=[1], only_moves=True)
def gather(graph: Graph, x: View, indices: np.ndarray, *, axis: int = 0) -> View:
    axis = axis_of(axis, len(x.shape))
    picks, length = integers(indices, _MOST_PARTS), x.shape[axis]
    if not picks:
        raise ValueError("its list of indices is empty")
    if outside := [pick for pick in picks if not -length <= pick < length]:
        raise ValueError(f"there is no index {outside[0]} among {length}")
    parts = [x.sliced(axis, range(pick % length, pick % length + 1)) for pick in picks]
    joined = parts[0] if len(parts) == 1 else graph.concatenate(parts, axis)
    return graph.reshape(joined, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("Pad", constants=(1, 2, 3), only_moves=True, mode=lambda mode: mode == "constant")
def pad(
    graph: Graph,
    x: View,
    pads: Any = None,
    value: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
    paddings: Any = None,
) -> View:
    amounts, rank = integers(pads) or integers(paddings), len(x.shape)
    listed = [axis_of(axis, rank) for axis in integers(axes) or range(rank)]
    if len(amounts) != 2 * len(listed):
        raise ValueError(
            f"it has {len(amounts)} amounts for {len(listed)} axes, and needs two each"
        )
    given = dict(zip(listed, zip(amounts, amounts[len(listed) :])))
    fill = scalar("value", value, 0)
    return graph.pad(x, [given.get(axis, (0, 0)) for axis in range(rank)], fill)
