"""`numpy.matmul`'s rules for shapes and types, in front of the product job."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..runtime.context import Context
from ..runtime.memory.buffer import Buffer
from .arrays import ClusterArray, new_result
from .product import Operand, ProductJob
from .tuning import Tuner

Shape = tuple[int, ...]
_ONLY = np.zeros(1, int)  # the picks of a single product


def matmul(context: Context, a: Any, b: Any) -> Any:
    context.engine.check_open()
    if _is_resident(a) and _is_resident(b) and a.ndim == 1 and a.shape == b.shape:
        from .arithmetic.reducing import dot  # here, so that other products need not load it

        return dot(context, a, b)
    resident = isinstance(a, ClusterArray) or isinstance(b, ClusterArray)
    a, b = (
        each._whole() if isinstance(each, ClusterArray) else np.asarray(each) for each in (a, b)
    )
    for name, operand in ("a", a), ("b", b):
        if operand.dtype.kind != "f" or operand.dtype.itemsize not in (4, 8):
            raise TypeError(
                f"matmul takes float32 and float64, but {name} is {operand.dtype}; "
                f"pass {name}.astype(np.float32)"
            )
        if not operand.ndim:
            raise ValueError(f"matmul takes vectors and matrices, but {name} is a scalar")
    dtype = np.dtype(f"f{max(a.dtype.itemsize, b.dtype.itemsize)}")
    a_shape, b_shape, batch, shape = _shapes(a.shape, b.shape)
    a, b = (x.astype(dtype) if _is_resident(x) and x.dtype != dtype else x for x in (a, b))
    result, target = new_result(context, shape, dtype, resident)
    if not result.size or not a_shape[-1]:
        if not resident:
            result.fill(0)
        context.skip("matmul", [each._buffer_for(context) for each in (a, b) if _is_resident(each)])
    else:
        left = _operand(context, a, a_shape, batch, dtype)
        right = _operand(context, b, b_shape, batch, dtype)
        if right.matrices == 1 and not left.transposed and left.matrices == len(left.picks):
            # A stack of matrices times one matrix is a single, taller product.
            first = right.picks[:1]
            left = left._replace(matrices=1, rows=left.matrices * left.rows, picks=first)
            right = right._replace(picks=first)
        tuner = Tuner.of(context, dtype)
        job = ProductJob(left, right, target, dtype, tuner.tuned_for, context.scope.always_split)
        context.run(job, "matmul", {left.buffer, right.buffer}, [target])
    return result if resident or shape else result[()]


@functools.lru_cache(256)
def _shapes(a: Shape, b: Shape) -> tuple[Shape, Shape, Shape, Shape]:
    """The operands' shapes as stacks of matrices, the batch's shape, and the result's."""
    left, right = a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)
    mismatch = f"cannot multiply shapes {a} and {b}"
    if left[-1] != right[-2]:
        raise ValueError(f"{mismatch}: {left[-1]} columns meet {right[-2]} rows")
    try:
        batch = np.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise ValueError(f"{mismatch}: their batch dimensions do not broadcast") from None
    return left, right, batch, (*batch, *a[-2:-1], *b[-1:][: len(b) - 1])


def _is_resident(array: Any) -> bool:
    return isinstance(array, ClusterArray)


def _operand(context: Context, array: Any, shape: Shape, batch: Shape, dtype: np.dtype) -> Operand:
    transposed = False
    if _is_resident(array):
        buffer = array._buffer_for(context)
    else:
        array = array if array.ndim > 1 else array.reshape(shape)
        # Matrices that NumPy merely repeats are sent once.
        array = array[tuple(slice(None) if step else slice(1) for step in array.strides[:-2])]
        shape = array.shape
        transposed = abs(array.strides[-2]) < abs(array.strides[-1]) and 1 not in shape[-2:]
        stored = array.swapaxes(-1, -2) if transposed else array
        buffer = Buffer.borrow(np.ascontiguousarray(stored, dtype))
    count = math.prod(shape[:-2])
    picks = np.broadcast_to(np.arange(count).reshape(shape[:-2]), batch).ravel() if batch else _ONLY
    return Operand(buffer, count, shape[-2], shape[-1], transposed, picks)
