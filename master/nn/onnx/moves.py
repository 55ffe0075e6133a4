"""The ONNX operators that only rearrange elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from ...plan.tiles import ceiling
from ...plan.views import View
from ..graph.builder import Graph, dtype_of
from .registry import among, axis_of, integers, operator

_MOST_PARTS = 1 << 17  # of a Split
_BLOCK_ORDER = among("the order of channels", "DCR", "CRD")


@operator("Identity")
def identity(graph: Graph, x: View) -> View:
    return x


def _training(mode: np.ndarray) -> Any:
    return mode.any() and "dropout as in training (training_mode); export the model in eval mode"


@operator("Dropout", constants=[2], training_mode=_training)
def dropout(
    graph: Graph, x: View, ratio: Any = None, training_mode: Any = None, *, outputs: int
) -> list[View]:
    return [x, graph.view(True).broadcast(x.shape)]


@operator("Size")
def size(graph: Graph, x: View) -> np.ndarray:
    return np.array(x.size, np.int64)


@operator("Shape")
def shape(graph: Graph, x: View, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


@operator("Reshape", constants=[1])
def reshape(graph: Graph, x: View, shape: Any, *, allowzero: int = 0) -> View:
    lengths = integers(shape)
    if not allowzero:  # a zero keeps the length that the axis had
        lengths = [n or x.shape[axis_of(axis, len(x.shape))] for axis, n in enumerate(lengths)]
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.size // max(-math.prod(lengths), 1)
    return graph.reshape(x, lengths)


@operator("Flatten")
def flatten(graph: Graph, x: View, *, axis: int = 1) -> View:
    axis = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return graph.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", constants=[1])
def squeeze(graph: Graph, x: View, axes: Any = None) -> View:
    gone = [axis_of(axis, len(x.shape)) for axis in integers(axes)]
    kept = (n for axis, n in enumerate(x.shape) if (axis not in gone if gone else n != 1))
    return graph.reshape(x, list(kept))


@operator("Unsqueeze", constants=[1])
def unsqueeze(graph: Graph, x: View, axes: Any) -> View:
    lengths, added = list(x.shape), integers(axes)
    for axis in sorted(axis_of(axis, len(lengths) + len(added)) for axis in added):
        lengths.insert(axis, 1)
    return graph.reshape(x, lengths)


@operator("Transpose")
def transpose(graph: Graph, x: View, *, perm: Any = None) -> View:
    order = integers(perm) or list(reversed(range(len(x.shape))))
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{order} is not an order of the axes of {x.shape}")
    return x.transposed(order)


@operator("Concat")
def concat(graph: Graph, *parts: View, axis: int = 1) -> View:
    views, axis = graph.alike(parts), axis_of(axis, len(parts[0].shape))
    if len({(len(v.shape), v.shape[:axis], v.shape[axis + 1 :]) for v in views}) > 1:
        raise ValueError(f"shapes {[view.shape for view in views]} do not meet on axis {axis}")
    shape = list(views[0].shape)
    shape[axis] = sum(view.shape[axis] for view in views)
    like = max(views, key=lambda view: view.distinct.size)
    y, start = graph.new(shape, dtype_of(like), like.order), 0
    for view in views:
        graph.assign(y.sliced(axis, range(start, start + view.shape[axis])), view)
        start += view.shape[axis]
    return y


@operator("Split", constants=[1])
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


@operator("Slice", constants=(1, 2, 3, 4))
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
        x = x.sliced(axis, range(x.shape[axis])[start:end:step])
    return x


@operator("Expand", constants=[1])
def expand(graph: Graph, x: View, shape: Any) -> View:
    if min(lengths := integers(shape), default=0) < 0:
        raise ValueError(f"{lengths} is not a shape")
    graph.check_size(lengths)
    graph.check_size(both := np.broadcast_shapes(x.shape, tuple(lengths)))
    return x.broadcast(both)


@operator("ConstantOfShape", constants=[0])
def constant_of_shape(graph: Graph, shape: Any, *, value: Any = 0.0) -> View:
    return expand(graph, graph.reshape(graph.view(value), ()), shape)


@operator("Tile", constants=[1])
def tile(graph: Graph, x: View, repeats: Any) -> View:
    if len(counts := integers(repeats)) != len(x.shape):
        raise ValueError(f"{counts} repeats do not suit shape {x.shape}")
    spaced = graph.reshape(x, [n for length in x.shape for n in (1, length)])
    repeated = expand(graph, spaced, [n for count in counts for n in (count, 1)])
    return graph.reshape(repeated, [count * length for count, length in zip(counts, x.shape)])


@operator("DepthToSpace", mode=_BLOCK_ORDER)
def depth_to_space(graph: Graph, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    images, channels, height, width = _images(x, blocksize)
    block, fewer = (blocksize, blocksize), channels // blocksize**2
    inner, order = ((*block, fewer), (0, 3, 4, 1, 5, 2))
    if mode == "CRD":
        inner, order = (fewer, *block), (0, 1, 4, 2, 5, 3)
    y = graph.reshape(x, (images, *inner, height, width)).transposed(order)
    return graph.reshape(y, (images, fewer, height * blocksize, width * blocksize))


@operator("SpaceToDepth", mode=_BLOCK_ORDER)
def space_to_depth(graph: Graph, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    images, channels, height, width = _images(x, blocksize)
    height, width = height // blocksize, width // blocksize
    y = graph.reshape(x, (images, channels, height, blocksize, width, blocksize))
    y = y.transposed((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return graph.reshape(y, (images, channels * blocksize**2, height, width))


def _images(x: View, blocksize: int) -> tuple[int, ...]:
    if len(x.shape) != 4 or blocksize < 1:
        raise ValueError(f"blocks of {blocksize} do not suit shape {x.shape}")
    return x.shape
