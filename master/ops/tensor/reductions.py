"""Sums, extremes and the like of an expression along one axis: kernels/tensor_reduce.cl."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import Launch, Scratch, Source
from ...plan.tiles import ceiling, round_up
from ...plan.views import View, merged_axes
from . import codegen, operands
from .arch import Arch
from .expressions import Expression, Terms, flattened, load
from .operands import AXES, Axis
from .operations import OPERATIONS

KINDS = {"sum": "add", "mean": "add", "maximum": "maximum", "minimum": "minimum"}
# A longer sum of floats would round too much, and few long ones would leave cores idle.
_MOST_IN_A_LANE, _MANY_RESULTS = 256, 4096


class _Design(NamedTuple):
    """All that decides a reduction's program."""

    terms: Terms
    operation: str
    lanes: int
    is_along: bool  # lanes run along the reduced axis


def identity(kind: str, dtype: np.dtype[Any]) -> Any:
    """The result of reducing nothing."""
    if KINDS[kind] == "add":
        return 0
    if dtype.kind == "f":
        return -math.inf if kind == "maximum" else math.inf
    return np.iinfo(dtype).min if kind == "maximum" else np.iinfo(dtype).max


def reduce(
    arch: Arch, kind: str, y: View, expression: Expression, length: int, count: int = 0
) -> list[Launch]:
    """Reduces the last axis, of `length` elements. In `y` that axis has one.

    If the elements are partial sums, a mean is of the `count` numbers that went into them.
    """
    dtype, launches = expression.dtype, list[Launch]()
    divisor, rank = (count or length) if kind == "mean" else 1, len(y.shape)
    while True:
        terms, leaves = flattened(expression)
        views = operands.views_among(leaves)
        design = _design(arch, kind, y, terms, leaves, length)
        most = _MOST_IN_A_LANE * (design.lanes if design.is_along else 1)
        is_exact = dtype.kind != "f" or KINDS[kind] != "add"
        if length <= 4 * most or (is_exact and y.size >= _MANY_RESULTS):
            return launches + _reduce(arch, design, kind, y, leaves, (length, length, divisor))
        each = round_up(ceiling(length, ceiling(length, most)), design.lanes)
        shape = *y.shape[:-1], ceiling(length, each)
        name = f"partial results {len(launches)}"
        kept = [axis for axis in (views or [y])[0].order if axis < rank - 1]
        order = [*kept, rank - 1] if design.is_along else [rank - 1, *kept]
        parts = View.dense(Scratch(name, math.prod(shape) * dtype.itemsize), shape, order)
        launches += _reduce(arch, design, kind, parts, leaves, (length, each, 1))
        expression, length = load(parts, dtype), shape[-1]


def _axes(y: View, views: Sequence[View]) -> tuple[list[Axis], tuple[int, ...]]:
    """The kept axes, in the order of the largest operand's memory, and the reduced one's steps."""
    last = len(y.shape) - 1
    largest = max(views, key=lambda view: view.distinct.size, default=y)
    order = [axis for axis in largest.order if axis < last]
    steps = [[view.steps[axis] for axis in order] for view in (y, *views)]
    kept = merged_axes([y.shape[axis] for axis in order], steps)
    kept = operands.padded_axes(kept, AXES - 1, len(steps))
    return kept, tuple(view.steps[last] for view in (y, *views))


def _design(
    arch: Arch, kind: str, y: View, terms: Terms, leaves: Sequence[Any], length: int
) -> _Design:
    """Lays the lanes along whichever axis lets most operands be read as whole vectors."""
    kept, (_, *along) = _axes(y, operands.views_among(leaves))
    columns, (_, *across) = kept[-1]

    def cost(steps: Sequence[int], count: int) -> float:
        gathered = sum(step not in (0, 1) for step in steps) + (count < arch.width)
        return (1 + 4 * gathered) * arch.padded(count) / count

    # VC4CL cannot index the array through which the lanes are joined.
    if not arch.is_videocore and cost(along, length) < cost(across, columns):
        lanes = operands.lanes_for(arch, terms, leaves, along)
        if lanes > 1:
            return _Design(terms, KINDS[kind], lanes, True)
    return _Design(terms, KINDS[kind], operands.lanes_for(arch, terms, leaves, across), False)


def _reduce(
    arch: Arch,
    design: _Design,
    kind: str,
    y: View,
    leaves: Sequence[Any],
    sizes: tuple[int, int, int],
) -> list[Launch]:
    """`sizes` are the reduced axis's length, that of a slice, and what to divide results by."""
    (length, each, divisor), dtype = sizes, design.terms[-1].dtype
    views = operands.views_among(leaves)
    (*outer, columns), steps = _axes(y, views)
    inner = [columns, (length, steps)][:: 1 if design.is_along else -1]
    (size_3, _), (size_2, _) = outer[-2:]
    numbers = [
        float(number) if dtype == arch.dtype else dtype.type(number).tobytes()
        for number in (identity(kind, dtype), divisor)
    ]
    return [
        arch.over_table(
            _source(arch, design),
            "reduce",
            (y.shape[-1] * size_3 * size_2, columns[0]),
            *(*target, *operands.operand_parameters(arch, design.terms, leaves, placed)),
            *(*numbers, length, each, size_2, size_3),
            weight=each,
            width=1 if design.is_along else design.lanes,
        )
        for target, *placed in operands.places([y, *views], [*outer, *inner])
    ]


@functools.lru_cache(maxsize=1024)
def _source(arch: Arch, design: _Design) -> Source:
    terms, operation, lanes, is_along = design
    dtype = terms[-1].dtype

    def check() -> list[Launch]:
        shape = (2, 2, arch.ragged) if is_along else (2, 3, arch.ragged)
        if not (found := operands.example(terms, shape, 2)):
            return []
        leaves, values = found
        if not is_along:
            values = values.swapaxes(1, 2)
            leaves = [_swapped(x) if isinstance(x, View) else x for x in leaves]
        joined = functools.reduce(OPERATIONS[operation].function, np.moveaxis(values, 2, 0))
        kind, length = next(name for name in KINDS if KINDS[name] == operation), values.shape[2]
        y = operands.expected(joined[..., None])
        return _reduce(arch, design, kind, y, leaves, (length, length, 1))

    macros = codegen.macros(terms, lanes, arch.dtype) + codegen.combination(operation, dtype, lanes)
    macros += "#define FINAL(total) " + ("(total / divisor)\n" if dtype.kind == "f" else "total\n")
    tunables = {"ALONG": 1, "STRIDE": 1} if is_along else {"STRIDE": lanes}
    return arch.source(
        ["tensor_operands.cl", "tensor_reduce.cl"], check, None, macros=macros, **tunables
    )


def _swapped(view: View) -> View:
    return view.transposed([0, 2, 1, *range(3, len(view.shape))])
