"""Queues an expression on cluster arrays, whose loads and variables name its inputs by number."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Optional, Union

import numpy as np

from ...plan.tasks import Variable
from ...plan.views import Shape, View
from ...runtime.context import Context
from ...runtime.memory.buffer import Buffer
from ...runtime.tally import Tally
from ..arrays import ClusterArray, new_result
from ..tensor.expressions import Expression
from .formulas import ArraySpec, Formula, MapFormula, ReduceFormula
from .job import FormulaJob

Input = Union[ClusterArray, bytes]  # a number is given as its bytes
Layouts = tuple[Optional[tuple[ArraySpec, Shape]], ...]  # of the inputs that are arrays

_FORMULAS_KEPT = 512


def array_input(number: int, dtype: np.dtype[Any]) -> Expression:
    return Expression("load", dtype, (), number)


def number_input(number: int, dtype: np.dtype[Any]) -> Expression:
    return Expression("scalar", dtype, (), Variable(number))


def check_type(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    """Returns the type, if kernels can compute with it."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative:
        raise TypeError(
            f"{what} takes booleans, integers and floats of up to 64 bits, not {dtype}; "
            "use NumPy on the result of get()"
        )
    return dtype


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    return _broadcast_shapes(*shapes) if shapes else ()


_broadcast_shapes = functools.lru_cache(256)(np.broadcast_shapes)


def compute(
    context: Context,
    label: str,
    expression: Expression,
    inputs: Sequence[Input],
    target: ClusterArray | Shape,
    tally: Tally | None = None,
) -> ClusterArray:
    """Queues `target = expression`, element by element. Given a shape, it makes the target."""
    if isinstance(target, ClusterArray):
        inputs = [_apart_from(target, each) for each in inputs]
    else:
        target = new_result(context, target, expression.dtype, resident=True)[0]
    assert isinstance(target, ClusterArray)
    buffers, (*layouts, result) = _locate(context, [*inputs, target])
    formula = _map(expression, tuple(layouts), result) if target.size else None
    _submit(context, label, formula, buffers, inputs, tally)
    return target


def reduce_chunks(
    context: Context,
    tally: Tally,
    kind: str,
    expression: Expression,
    inputs: Sequence[ClusterArray],
    sizes: tuple[Shape, int, int],
) -> ClusterArray:
    """Queues the reduction of each chunk of the middle axis, and returns the flat results.

    `sizes` are the inputs' three axes, a chunk's length, and the count that a mean divides by.
    """
    (outer, length, inner), chunk, _ = sizes
    size = outer * math.ceil(length / chunk) * inner
    target: ClusterArray = new_result(context, (size,), expression.dtype, resident=True)[0]
    buffers, (*layouts, result) = _locate(context, [*inputs, target])
    formula = _reduction(kind, expression, tuple(layouts), result[0], sizes)
    _submit(context, tally.label, formula, buffers, (), tally)
    return target


def _submit(
    context: Context,
    label: str,
    formula: Formula | None,
    buffers: list[Buffer],
    inputs: Sequence[Input],
    tally: Tally | None,
) -> None:
    if not formula:
        context.submit(context.skipped(label, buffers, queued=True))
        return
    # The journal keeps the job, which must not keep the arrays from being freed.
    numbers = [each if type(each) is bytes else None for each in inputs]
    job = FormulaJob(context, formula, buffers, numbers)
    reads, writes = [buffers[n] for n in formula.buffers_read], [buffers[formula.result.number]]
    context.submit(context.operation(job, label, reads, writes, tally))


def _locate(context: Context, inputs: Sequence[Input]) -> tuple[list[Buffer], list[Any]]:
    """Lists the inputs' different buffers, and where in them each array lies."""
    buffers: dict[Buffer, int] = {}
    layouts: list[Any] = []
    for each in inputs:
        if isinstance(each, bytes):
            layouts.append(None)
            continue
        number, dtype = buffers.setdefault(each._buffer_for(context), len(buffers)), each.dtype
        spec = ArraySpec(number, each._start // dtype.itemsize, each.size, dtype)
        layouts.append((spec, each.shape))
    return list(buffers), layouts


def _apart_from(target: ClusterArray, given: Input) -> Input:
    """Copies an input that the target overlaps, as NumPy does, unless it is the same elements."""
    if isinstance(given, bytes) or given._buffer is not target._buffer:
        return given
    ours, theirs = ((each._start, each._start + each.nbytes) for each in (target, given))
    overlaps = ours != theirs and ours[0] < theirs[1] and theirs[0] < ours[1]
    return given.copy() if overlaps else given


def _bound(expression: Expression, views: dict[int, View]) -> Expression:
    return expression.with_loads(lambda load: load._replace(leaf=views[load.leaf]))


def _dense(array: ArraySpec, shape: Shape) -> View:
    return View.dense(array, shape)._replace(start=array.start)


@functools.lru_cache(_FORMULAS_KEPT)
def _map(expression: Expression, layouts: Layouts, result: tuple[ArraySpec, Shape]) -> Formula:
    views = {n: _dense(*each).broadcast(result[1]) for n, each in enumerate(layouts) if each}
    return MapFormula(_dense(*result), _bound(expression, views))


@functools.lru_cache(_FORMULAS_KEPT)
def _reduction(
    kind: str,
    expression: Expression,
    layouts: Layouts,
    result: ArraySpec,
    sizes: tuple[Shape, int, int],
) -> Formula:
    views = {n: _dense(each[0], sizes[0]) for n, each in enumerate(layouts) if each}
    return ReduceFormula(kind, result, _bound(expression, views), *sizes[1:])
