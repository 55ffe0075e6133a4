"""Sums, means, extremes and dot products of cluster arrays, in passes over fixed chunks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from ...plan.tiles import ceiling
from ...plan.views import Shape
from ...runtime.context import Context
from ...runtime.tally import Tally
from ..arrays import ClusterArray
from ..tensor.expressions import BOOL, Expression, applied, cast, scalar
from .calls import array_input, check_type, compute, reduce_chunks
from .operators import named, working_type

_KINDS = {"sum": "sum", "mean": "mean", "min": "minimum", "max": "maximum"}
# An axis is reduced in one pass if its rows have at most so many elements: those of the array,
# those of partial results, and those of an array with rows enough to share among any devices.
_SHORT_ROW, _SHORT_PARTIAL_ROW, _LONG_ROW, _MANY_ROWS = 1 << 12, 1 << 14, 1 << 16, 256
_FEWEST_TERMS, _USUAL_CHUNK, _LONGEST_CHUNK = 4, 16, 2048


def reduce(
    x: ClusterArray, name: str, axis: Any, dtype: DTypeLike | None, keepdims: bool
) -> ClusterArray:
    """Queues `x.sum(axis, dtype, keepdims=keepdims)`, or the method of another name."""
    if isinstance(axis, (bool, list)):
        raise TypeError(f"axis is an integer, a tuple of integers or None, not {axis!r}")
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    sample = np.ones(1, check_type(x.dtype, name))
    result = check_type(getattr(sample, name)().dtype if dtype is None else np.dtype(dtype), name)
    if name == "mean" and result.kind != "f":
        raise TypeError(f"a mean's dtype is a float, not {result}")
    if name in ("min", "max") and any(x.shape[each] == 0 for each in axes):
        raise ValueError(f"{name} has no value for an axis of no elements")
    kept = [1 if number in axes else length for number, length in enumerate(x.shape)]
    shape = tuple(length for number, length in enumerate(kept) if keepdims or number not in axes)
    value = array_input(0, x.dtype)
    value = cast(value if dtype is None else cast(value, result), working_type(result))
    return _reduced(x._context, name, value, [x], axes, shape, result)


def dot(context: Context, a: ClusterArray, b: ClusterArray) -> ClusterArray:
    """Queues the product of two vectors of one length."""
    result = np.promote_types(check_type(a.dtype, "matmul"), check_type(b.dtype, "matmul"))
    factors = (cast(array_input(n, x.dtype), working_type(result)) for n, x in enumerate((a, b)))
    return _reduced(context, "matmul", applied("multiply", *factors), [a, b], [0], (), result)


def _reduced(
    context: Context,
    name: str,
    value: Expression,
    arrays: list[ClusterArray],
    axes: Sequence[int],
    shape: Shape,
    dtype: np.dtype[Any],
) -> ClusterArray:
    """Reduces a value of the arrays' elements, to a result of this shape and type."""
    x, tally = arrays[0], Tally(name)
    inputs = named(arrays)
    if not x.size:
        nothing = scalar(math.nan if name == "mean" else 0, working_type(dtype))
        for each in arrays:
            each._buffer_for(context)
        return compute(context, tally, cast(nothing, dtype), {}, shape)
    kind = "maximum" if dtype == BOOL and name != "min" else _KINDS.get(name, "sum")
    count, passes = math.prod(x.shape[axis] for axis in axes), _passes(x.shape, tuple(axes))
    for number, (sizes, chunk) in enumerate(passes, 1):
        step = "sum" if kind == "mean" and number < len(passes) else kind
        x = reduce_chunks(context, tally, step, value, inputs, (sizes, chunk, count))
        value, inputs = array_input(0, value.dtype), {"the partial results": x}
    if value.dtype.itemsize != dtype.itemsize:
        x = compute(context, tally, cast(value, dtype), inputs, x.shape)
    return x._view(0, shape, dtype)


@functools.lru_cache(256)
def _passes(shape: Shape, axes: tuple[int, ...]) -> list[tuple[Shape, int]]:
    """Lists each pass's three axes, of which it reduces the middle one, and its chunk's length."""
    long = (axis for axis, length in enumerate(shape) if length > 1)
    grouped = itertools.groupby(long, lambda axis: axis in axes)
    runs = [(is_reduced, math.prod(shape[axis] for axis in run)) for is_reduced, run in grouped]
    passes: list[tuple[Shape, int]] = []
    inner = 1
    while runs:
        is_reduced, length = runs.pop()
        outer = math.prod(each for _, each in runs)
        while is_reduced and length > 1:
            chunk = _chunk(outer, length, inner, _SHORT_PARTIAL_ROW if passes else _SHORT_ROW)
            passes.append(((outer, length, inner), chunk))
            length = ceiling(length, chunk)
        inner *= length
    return passes or [((inner, 1, 1), 1)]


def _chunk(outer: int, length: int, inner: int, short_row: int) -> int:
    """Chooses how many elements along the axis go into each result of a pass.

    A chunk that two devices share must travel, and so must the results, so both are kept small.
    """
    if length <= _FEWEST_TERMS or length * inner <= (
        _LONG_ROW if outer >= _MANY_ROWS else short_row
    ):
        return length
    balanced = min(math.isqrt(outer * length * inner) // inner, _LONGEST_CHUNK)
    least = min(max(math.isqrt(length), _FEWEST_TERMS), _USUAL_CHUNK)
    return min(1 << max(balanced, least).bit_length() - 1, length)
