"""Element-wise operations and copies: kernels/tensor_map.cl and tensor_transpose.cl."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...plan.tasks import Launch, Source
from ...plan.tiles import ceiling
from ...plan.views import Shape, View, merged_axes
from .activations import IDENTITY, Activation, examples
from .answers import numbers
from .arch import Arch, program

# What each must give, in the order of the enum in tensor_map.cl.
OPERATIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "copy": lambda a, b, c: a,
    "add": lambda a, b, c: a + b,
    "subtract": lambda a, b, c: a - b,
    "multiply": lambda a, b, c: a * b,
    "divide": lambda a, b, c: a / b,
    "slope": lambda a, b, c: np.where(a < 0, a * b, a),
    "affine": lambda a, b, c: a * b + c,
}
_AXES = 4
_BLOCK = 8  # of the transposition
_CPU_BAND = 32

Axis = tuple[int, Shape]


def copy(arch: Arch, y: View, x: View) -> list[Launch]:
    return apply(arch, "copy", y, x, x)


def apply(
    arch: Arch, operation: str, y: View, a: View, b: View, activation: Activation = IDENTITY
) -> list[Launch]:
    """Computes y = activation(a operation b), where `a` and `b` broadcast to `y`.

    For "affine", b's buffer holds the factors, and then the terms.
    """
    shift = b.size
    order = sorted(range(len(y.shape)), key=lambda axis: -abs(y.steps[axis]))
    views = [view.broadcast(y.shape).transposed(order) for view in (y, a, b)]
    axes = merged_axes(views[0].shape, [view.steps for view in views])
    if operation == "copy" and activation == IDENTITY and (launch := _transpose(arch, y, a, axes)):
        return [launch]
    parameters = list(OPERATIONS).index(operation), shift, *activation.parameters
    return _map(arch, _source(arch, activation.curve), views, axes, parameters)


def _map(
    arch: Arch, source: Source, views: list[View], axes: list[Axis], parameters: tuple[Any, ...]
) -> list[Launch]:
    axes = [(1, (1, 1, 1))] * (_AXES - len(axes)) + axes
    outer, inner = axes[:-_AXES], axes[-_AXES:]
    if inner[-1][0] < arch.width // 2 < inner[-2][0]:  # vectors would be mostly empty
        inner[-2:] = inner[-1], inner[-2]
    lengths = [length for length, _ in reversed(inner)]
    launches = []
    for index in itertools.product(*(range(length) for length, _ in outer)):
        operands: list[Any] = []
        for n, view in enumerate(views):
            start = view.start + sum(i * steps[n] for i, (_, steps) in zip(index, outer))
            operands += view.buffer, start, *(steps[n] for _, steps in reversed(inner))
        table = math.prod(lengths[1:]), lengths[0]
        operands += *lengths[1:3], *parameters
        launches.append(arch.over_table(source, "map", table, *operands))
    return launches


def _transpose(arch: Arch, y: View, x: View, axes: list[Axis]) -> Launch | None:
    """Does the copy with a faster kernel if it transposes a stack of matrices, or returns None."""
    across = [axis for axis in axes[:-1] if axis[1][1] == 1]
    if arch.is_videocore or not across or len(axes) > 3 or axes[-1][1][0] != 1:
        return None
    (height, (_, x_row, _)), (width, (y_row, _, _)) = axes[-1], across[0]
    is_too_wide = arch.widest_vector and _BLOCK * arch.dtype.itemsize > arch.widest_vector
    if min(height, width) < _BLOCK or is_too_wide:
        return None
    count, (y_matrix, x_matrix, _) = next((a for a in axes[:-1] if a != across[0]), (1, (0, 0, 0)))
    band = _CPU_BAND if arch.is_cpu else _BLOCK
    return arch.over_table(
        _transpose_source(arch),
        "transpose",
        (count * ceiling(height, band), width),
        *(x.buffer, x.start, x_matrix, x_row, y.buffer, y.start, y_matrix, y_row, height, band),
        weight=band,
        width=_BLOCK,
    )


def _check(arch: Arch, curve: str | None) -> list[Launch]:
    launches = []
    shape = 2, 2, 2, arch.ragged
    activations = *examples(None), IDENTITY, *examples(curve)[::-5]
    cases = zip(itertools.cycle(OPERATIONS), activations)
    for number, (operation, activation) in enumerate(cases):
        a = numbers(*shape[::-1]).T if number % 2 else numbers(*shape)
        a = abs(a) + 1 if activation.curve else a
        b, c = abs(numbers(2, 1, 2, 1, 1 if number % 3 else shape[3])) + 1
        y = arch.expected(activation.of(OPERATIONS[operation](a, b, c)))
        stored = View.dense(arch.known(a.T), shape, [3, 2, 1, 0])
        views = [
            View.dense(y, shape),
            stored if number % 2 else View.dense(arch.known(a), shape),
            View.dense(arch.known([b, c]), b.shape).broadcast(shape),
        ]
        axes = merged_axes(shape, [view.steps for view in views])
        parameters = list(OPERATIONS).index(operation), b.size, *activation.parameters
        launches += _map(arch, _source(arch, curve), views, axes, parameters)
    return launches


def _check_transpose(arch: Arch) -> list[Launch]:
    x = numbers(2, _BLOCK + 1, 2 * _BLOCK + 3)
    y = View.dense(arch.expected(x.transpose(0, 2, 1)), x.shape, [0, 2, 1])
    return copy(arch, y, View.dense(arch.known(x), x.shape))


_source = program(["tensor_map.cl"], _check)
_transpose_source = program(["tensor_transpose.cl"], _check_transpose, WIDTH=_BLOCK)
