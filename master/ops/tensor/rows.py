"""Work on each row of a matrix: kernels/tensor_normalize.cl and tensor_rows.cl."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...plan.tasks import Known, Launch, Source
from ...plan.views import View
from .answers import numbers
from .arch import Arch, program
from .codegen import c_type
from .operands import expected


def normalize(arch: Arch, y: View, x: View, scale: View, shift: View, epsilon: float) -> Launch:
    """Layer normalisation. In all four views, the last axis has a step of 1."""
    rows, length = x.shape
    return arch.over_table(
        _normalize_source(arch),
        "normalize_rows",
        (rows, 1),
        *(x.buffer, x.start, x.steps[0], y.buffer, y.start, y.steps[0]),
        *(scale.buffer, scale.start, shift.buffer, shift.start, length, float(epsilon)),
        weight=2 * length,
    )


def accumulate(arch: Arch, dtype: np.dtype[Any], y: View, x: View) -> Launch:
    """Writes running sums to `y`, which is dense and fills its buffer."""
    return _over_rows(arch, dtype, "accumulate", x, y.buffer)


def top_k(arch: Arch, dtype: np.dtype[Any], y: View, x: View, is_largest: bool) -> Launch:
    """Writes the positions of each row's largest or smallest elements to `y`, as dense int32."""
    return _over_rows(arch, dtype, "top_k", x, y.buffer, y.shape[1], is_largest)


def _over_rows(arch: Arch, dtype: np.dtype[Any], kernel: str, x: View, *others: Any) -> Launch:
    rows, length = x.shape
    parameters = x.buffer, x.start, *x.steps, length, *others
    source = _rows_source(arch, dtype)
    return arch.over_table(source, kernel, (rows, 1), *parameters, weight=arch.width * length)


def _check_normalize(arch: Arch) -> list[Launch]:
    x, (scale, shift) = numbers(3, arch.ragged), numbers(2, arch.ragged)
    y = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.5) * scale + shift
    given, *factors = (View.dense(arch.known(each), each.shape) for each in (x, scale, shift))
    return [
        normalize(arch, View.dense(arch.expected(y), y.shape), given, factors[0], factors[1], 0.5)
    ]


@functools.cache
def _rows_source(arch: Arch, dtype: np.dtype[Any]) -> Source:
    def check() -> list[Launch]:
        x = np.array([[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]], dtype)
        view = View.dense(Known(x.tobytes()), x.shape)
        least = expected(np.argsort(x, kind="stable")[:, :4].astype("<i4"))
        sums = expected(x.cumsum(1, dtype))
        return [accumulate(arch, dtype, sums, view), top_k(arch, dtype, least, view, False)]

    return arch.source(["tensor_rows.cl"], check, ELEMENT=c_type(dtype))


_normalize_source = program(["tensor_normalize.cl"], _check_normalize)
