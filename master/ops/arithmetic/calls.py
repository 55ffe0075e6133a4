"""Queues an expression on cluster arrays, whose loads and variables name its inputs by number."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Union

import numpy as np

from ...plan.tasks import Variable
from ...plan.tiles import ceiling
from ...plan.views import Shape, View
from ...runtime.context import Context
from ...runtime.memory.buffer import Buffer
from ...runtime.tally import Tally
from ..arrays import ClusterArray, new_result
from ..tensor.expressions import Expression
from .formulas import ArraySpec, Formula, MapFormula, ReduceFormula
from .job import FormulaJob

Input = Union[ClusterArray, bytes]  # a number is given as its bytes
# For each input and then the result: an array's `ArraySpec` and shape, or None for a number.
Layouts = tuple[Any, ...]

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


broadcast_shapes = functools.lru_cache(256)(np.broadcast_shapes)


def compute(
    context: Context,
    tally: Tally,
    expression: Expression,
    inputs: dict[str, Input],
    target: ClusterArray | Shape,
) -> ClusterArray:
    """Queues `target = expression`, element by element. Given a shape, it makes the target.

    The inputs are in order, under the names that a report gives them.
    """
    if isinstance(target, ClusterArray):
        inputs = {
            k: x if isinstance(x, bytes) else apart_from(target, x) for k, x in inputs.items()
        }
    else:
        target = new_result(context, target, expression.dtype, resident=True)[0]
    assert isinstance(target, ClusterArray)
    _submit(context, tally, functools.partial(_map, expression), inputs, target)
    return target


def reduce_chunks(
    context: Context,
    tally: Tally,
    kind: str,
    expression: Expression,
    inputs: dict[str, Input],
    sizes: tuple[Shape, int, int],
) -> ClusterArray:
    """Queues the reduction of each chunk of the middle axis, and returns the flat results.

    `sizes` are the inputs' three axes, a chunk's length, and the count that a mean divides by.
    """
    (outer, length, inner), chunk, _ = sizes
    size = outer * ceiling(length, chunk) * inner
    target: ClusterArray = new_result(context, (size,), expression.dtype, resident=True)[0]
    _submit(context, tally, functools.partial(_reduction, kind, expression, sizes), inputs, target)
    return target


def _submit(
    context: Context,
    tally: Tally,
    formula_for: Callable[[Layouts], Formula],
    inputs: dict[str, Input],
    target: ClusterArray,
) -> None:
    numbers: dict[Buffer, int] = {}
    layouts: list[Any] = []
    names, values = [], []  # no arrays, since the journal keeps the job after they are dropped
    for name, each in *inputs.items(), ("the result", target):
        if isinstance(each, bytes):
            layouts.append(None)
            values.append(each)
            continue
        if (buffer := each._buffer_for(context)) not in numbers:
            numbers[buffer] = len(numbers)
            names.append(name)
        spec = ArraySpec(numbers[buffer], each._start // each.dtype.itemsize, each.size, each.dtype)
        layouts.append((spec, each.shape))
        values.append(b"")
    buffers = list(numbers)
    if not target.size:
        context.submit(context.skipped(tally.label, buffers, queued=True))
        return
    formula = formula_for(tuple(layouts))
    job = FormulaJob(context, formula, buffers, names, values)
    reads = [buffers[number] for number in formula.buffers_read]
    context.submit(context.operation(job, tally.label, reads, [target._buffer], tally))


def apart_from(target: ClusterArray, given: ClusterArray) -> ClusterArray:
    """Copies an input that the target overlaps, as NumPy does, unless it is the same elements."""
    if given._buffer is not target._buffer:
        return given
    ours, theirs = ((each._start, each._start + each.nbytes) for each in (target, given))
    overlaps = ours != theirs and ours[0] < theirs[1] and theirs[0] < ours[1]
    return given.copy() if overlaps else given


def _bound(expression: Expression, views: dict[int, View]) -> Expression:
    return expression.with_loads(lambda load: load._replace(leaf=views[load.leaf]))


def _dense(array: ArraySpec, shape: Shape) -> View:
    return View.dense(array, shape)._replace(start=array.start)


@functools.lru_cache(_FORMULAS_KEPT)
def _map(expression: Expression, layouts: Layouts) -> Formula:
    target = _dense(*layouts[-1])
    views = {n: _dense(*each).broadcast(target.shape) for n, each in enumerate(layouts) if each}
    return MapFormula(target, _bound(expression, views))


@functools.lru_cache(_FORMULAS_KEPT)
def _reduction(
    kind: str, expression: Expression, sizes: tuple[Shape, int, int], layouts: Layouts
) -> Formula:
    *inputs, (result, _) = layouts
    views = {number: _dense(array, sizes[0]) for number, (array, _) in enumerate(inputs)}
    return ReduceFormula(kind, result, _bound(expression, views), *sizes[1:])
