"""The ONNX operators that sum, rank or normalise along some axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...plan.views import View
from ..graph.builder import MOST_ELEMENTS, Graph, dtype_of
from .arithmetic import with_trailing_axes
from .registry import among, axis_of, integer, integers, operator

# What each does to the elements, how it joins them, and whether it then takes the root.
_REDUCTIONS = {
    **{f"Reduce{kind.title()}": (None, kind, False) for kind in ("sum", "mean")},
    "ReduceMax": (None, "maximum", False),
    "ReduceMin": (None, "minimum", False),
    "ReduceL1": ("absolute", "sum", False),
    "ReduceL2": ("square", "sum", True),
    "ReduceSumSquare": ("square", "sum", False),
}


def reduced(name: str, graph: Graph, x: View, axes: Sequence[int]) -> View:
    """Applies the operator of that name. The axes stay, with length 1."""
    before, kind, is_root = _REDUCTIONS[name]
    if before:
        x = graph.apply("multiply", x, x) if before == "square" else graph.apply(before, x)
    y = graph.reduce(kind, x, axes) if axes else x
    return graph.cast(graph.apply("sqrt", graph.cast(y, float)), dtype_of(x)) if is_root else y


def _reduce(
    name: str,
    graph: Graph,
    x: View,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> View:
    rank = len(x.shape)
    listed = sorted({axis_of(axis, rank) for axis in integers(axes)})
    listed = listed if listed or noop_with_empty_axes else list(range(rank))
    return _squeezed(graph, reduced(name, graph, x, listed), [] if keepdims else listed)


def _squeezed(graph: Graph, y: View, axes: Sequence[int]) -> View:
    return graph.reshape(y, [n for axis, n in enumerate(y.shape) if axis not in axes])


def first_extreme(graph: Graph, kind: str, x: View, ranks: Any, axes: Sequence[int]) -> View:
    """The least of the `ranks` of the elements that are the maximum or minimum, or are NaN."""
    is_extreme = graph.apply("equal", x, graph.reduce(kind, x, axes))
    if dtype_of(x) == graph.real:
        is_extreme = graph.apply("or", is_extreme, graph.apply("not_equal", x, x))
    candidates = graph.apply("where", is_extreme, graph.cast(ranks, np.int32), MOST_ELEMENTS)
    return graph.reduce("minimum", candidates, axes)


def _position(
    kind: str,
    graph: Graph,
    x: View,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> View:
    axis = axis_of(axis, len(x.shape))
    if not x.shape[axis]:
        raise ValueError(f"axis {axis} of shape {x.shape} is empty")
    ranks = np.arange(x.shape[axis], dtype=np.int32) * (-1 if select_last_index else 1)
    y = first_extreme(graph, kind, x, ranks.reshape(-1, *[1] * (len(x.shape) - 1 - axis)), [axis])
    y = graph.apply("negative", y) if select_last_index else y
    return _squeezed(graph, graph.cast(y, np.int64), [] if keepdims else [axis])


for _name in _REDUCTIONS:
    operator(_name, constants=[1])(functools.partial(_reduce, _name))
for _name, _kind in ("ArgMax", "maximum"), ("ArgMin", "minimum"):
    operator(_name)(functools.partial(_position, _kind))


def _swap_with_last(axis: int, rank: int) -> list[int]:
    order, axis = list(range(rank)), axis_of(axis, rank)
    order[axis], order[-1] = order[-1], order[axis]
    return order


@operator("TopK", constants=[1])
def top_k(
    graph: Graph,
    x: View,
    k: Any,
    *,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
    outputs: int,
) -> list[View]:
    order, count = _swap_with_last(axis, len(x.shape)), integer("k", k)
    rows = x.transposed(order)
    if not 0 <= count <= rows.shape[-1]:
        raise ValueError(f"it cannot take {count} of {rows.shape[-1]} elements")
    positions = graph.top_positions(rows, count, bool(largest))
    values = graph.take(graph.reshape(rows, (*rows.shape[:-1], 1, rows.shape[-1])), positions)
    return [each.transposed(order) for each in (values, graph.cast(positions, np.int64))]


@operator("CumSum", constants=[1])
def cumulative_sum(
    graph: Graph, x: View, axis: Any, *, exclusive: int = 0, reverse: int = 0
) -> View:
    order, last = _swap_with_last(integer("axis", axis), len(x.shape)), len(x.shape) - 1
    along = range(x.shape[order[-1]])[:: -1 if reverse else 1]
    y = graph.running_sum(x.transposed(order).sliced(last, along))
    if exclusive:
        sums, y = y, graph.new(y.shape, dtype_of(y))
        graph.assign(y.sliced(last, range(len(along))[:1]), 0)
        graph.assign(y.sliced(last, range(1, len(along))), sums.sliced(last, range(len(along) - 1)))
    return y.sliced(last, along).transposed(order)


@operator("Softmax")
def softmax(graph: Graph, x: View, *, axis: int | None = None, opset: int) -> View:
    _, powers, axes = _exponentials(graph, x, axis, opset)
    return graph.apply("divide", powers, graph.reduce("sum", powers, axes))


@operator("LogSoftmax")
def log_softmax(graph: Graph, x: View, *, axis: int | None = None, opset: int) -> View:
    lowered, powers, axes = _exponentials(graph, x, axis, opset)
    # The maximum's power of 1 is summed apart, or the small ones would be rounded away.
    ones = graph.cast(graph.apply("equal", lowered, 0), float)
    small = graph.reduce("sum", graph.apply("subtract", powers, ones), axes)
    excess = graph.apply("add", small, graph.apply("subtract", graph.reduce("sum", ones, axes), 1))
    return graph.apply("subtract", lowered, graph.apply("log1p", excess))


def _exponentials(
    graph: Graph, x: View, axis: int | None, opset: int
) -> tuple[View, View, list[int]]:
    """x less its maximum, the exponentials of that, and the axes that they are summed over."""
    x, rank = graph.cast(x, float), len(x.shape)
    if opset < 13:  # then it spans all later axes too
        axes = list(range(axis_of(1 if axis is None else axis, rank), rank))
    else:
        axes = [axis_of(-1 if axis is None else axis, rank)]
    lowered = graph.apply("subtract", x, graph.reduce("maximum", x, axes))
    return lowered, graph.apply("exp", lowered), axes


def over_norm(graph: Graph, x: View, norm: View) -> View:
    """Divides by a norm, except where that is zero."""
    return graph.apply("divide", x, graph.apply("where", graph.apply("equal", norm, 0), 1, norm))


@operator("LpNormalization", p=among("the norm of order", 1, 2))
def lp_normalization(graph: Graph, x: View, *, axis: int = -1, p: int = 2) -> View:
    return over_norm(graph, x, reduced(f"ReduceL{p}", graph, x, [axis_of(axis, len(x.shape))]))


def _standardized(graph: Graph, x: View, axes: Sequence[int], epsilon: float) -> list[View]:
    """x with a mean of 0 and a variance of 1 over the axes, its mean, and its deviation."""
    x = graph.cast(x, float)
    mean = graph.reduce("mean", x, axes)
    centred = graph.apply("subtract", x, mean)
    deviation = _root_mean_square(graph, centred, axes, epsilon)
    return [graph.apply("divide", centred, deviation), mean, deviation]


def _root_mean_square(graph: Graph, x: View, axes: Sequence[int], epsilon: float) -> View:
    mean = graph.reduce("mean", graph.apply("multiply", x, x), axes)
    return graph.apply("sqrt", graph.apply("add", mean, float(epsilon)))


def _affine(graph: Graph, x: View, scale: View, bias: View | None) -> View:
    y = graph.apply("multiply", x, scale)
    y = y if bias is None else graph.apply("add", y, bias)
    if y.shape != x.shape:
        raise ValueError(f"its scale or bias does not suit shape {x.shape}")
    return y


@operator("LayerNormalization")
def layer_normalization(
    graph: Graph,
    x: View,
    scale: View,
    bias: View | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    outputs: int,
) -> list[View]:
    axes = range(axis_of(axis, len(x.shape)), len(x.shape))
    y, mean, deviation = _standardized(graph, x, axes, epsilon)
    return [_affine(graph, y, scale, bias), mean, graph.apply("divide", 1, deviation)]


@operator("RMSNormalization")
def rms_normalization(
    graph: Graph, x: View, scale: View, *, axis: int = -1, epsilon: float = 1e-5
) -> View:
    size = _root_mean_square(graph, x, range(axis_of(axis, len(x.shape)), len(x.shape)), epsilon)
    return _affine(graph, graph.apply("divide", x, size), scale, None)


@operator("InstanceNormalization")
def instance_normalization(
    graph: Graph, x: View, scale: View, bias: View, *, epsilon: float = 1e-5
) -> View:
    rank = len(x.shape)
    y = _standardized(graph, x, range(axis_of(2, rank), rank), epsilon)[0]
    return _affine(graph, y, *(with_trailing_axes(graph, each, rank - 1) for each in (scale, bias)))


@operator("GroupNormalization")
def group_normalization(
    graph: Graph, x: View, scale: View, bias: View, *, num_groups: int, epsilon: float = 1e-5
) -> View:
    channels = x.shape[axis_of(1, len(x.shape))]
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"{num_groups} groups do not divide {channels} channels")
    shape = x.shape[0], num_groups, channels // num_groups, math.prod(x.shape[2:])
    y = _standardized(graph, graph.reshape(x, shape), (2, 3), epsilon)[0]
    # Before opset 21 there is a scale and a bias for each group, and since then for each channel.
    factors = (
        graph.reshape(each, (num_groups, each.size // num_groups, 1)) for each in (scale, bias)
    )
    return graph.reshape(_affine(graph, y, *factors), x.shape)
