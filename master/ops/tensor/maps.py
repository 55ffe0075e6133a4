"""Element-wise expressions and copies: kernels/tensor_map.cl and tensor_transpose.cl."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ...plan.tasks import Launch, Source
from ...plan.tiles import ceiling
from ...plan.views import View, merged_axes
from . import codegen, operands
from .answers import numbers
from .arch import Arch, program
from .expressions import Expression, Terms, flattened, load
from .operands import AXES, Axis

_BLOCK = 8  # of the transposition
_CPU_BAND = 32


def copy(arch: Arch, y: View, x: View) -> list[Launch]:
    """Copies real numbers."""
    return apply(arch, y, load(x, arch.dtype))


def apply(arch: Arch, y: View, expression: Expression) -> list[Launch]:
    """Computes y = expression. Its views have the shape of `y`."""
    terms, leaves = flattened(expression)
    axes = _axes([y, *operands.views_among(leaves)])
    is_copy = expression.operation == "load" and expression.dtype == arch.dtype
    if is_copy and (launch := _transpose(arch, y, expression.leaf, axes)):
        return [launch]
    axes = operands.padded_axes(axes, AXES, 1 + len(operands.views_among(leaves)))
    if axes[-1][0] < arch.width // 2 < axes[-2][0]:  # vectors would be mostly empty
        axes[-2:] = axes[-1], axes[-2]
    lanes = operands.lanes_for(arch, terms, leaves, axes[-1][1][1:])
    return _map(arch, terms, lanes, y, leaves, axes)


def _axes(views: Sequence[View]) -> list[Axis]:
    """The fewest axes that walk the first view in the order of memory, and the others with it."""
    y = views[0]
    steps = [[view.steps[axis] for axis in y.order] for view in views]
    return merged_axes([y.shape[axis] for axis in y.order], steps)


def _map(
    arch: Arch, terms: Terms, lanes: int, y: View, leaves: Sequence[Any], axes: list[Axis]
) -> list[Launch]:
    lengths = [length for length, _ in reversed(axes[-AXES:])]
    return [
        arch.over_table(
            _source(arch, terms, lanes),
            "map",
            (math.prod(lengths[1:]), lengths[0]),
            *(*target, *operands.operand_parameters(arch, terms, leaves, placed), *lengths[1:3]),
            width=lanes,
        )
        for target, *placed in operands.places([y, *operands.views_among(leaves)], axes)
    ]


@functools.lru_cache(maxsize=1024)
def _source(arch: Arch, terms: Terms, lanes: int) -> Source:
    def check() -> list[Launch]:
        if not (found := operands.example(terms, shape := (2, 2, 2, arch.ragged), 3)):
            return []
        leaves, y = found[0], operands.expected(found[1])
        views = [y, *operands.views_among(leaves)]
        axes = [(n, tuple(view.steps[axis] for view in views)) for axis, n in enumerate(shape)]
        return _map(arch, terms, lanes, y, leaves, axes)

    macros = codegen.macros(terms, lanes, arch.dtype)
    return arch.source(["tensor_operands.cl", "tensor_map.cl"], check, macros=macros, STRIDE=lanes)


def _transpose(arch: Arch, y: View, x: View, axes: list[Axis]) -> Launch | None:
    """Does the copy with a faster kernel if it transposes a stack of matrices, or returns None."""
    across = [axis for axis in axes[:-1] if axis[1][1] == 1]
    if arch.is_videocore or not across or len(axes) > 3 or axes[-1][1][0] != 1:
        return None
    (height, (_, x_row)), (width, (y_row, _)) = axes[-1], across[0]
    is_too_wide = arch.widest_vector and _BLOCK * arch.dtype.itemsize > arch.widest_vector
    if min(height, width) < _BLOCK or is_too_wide:
        return None
    count, (y_matrix, x_matrix) = next((a for a in axes[:-1] if a != across[0]), (1, (0, 0)))
    band = _CPU_BAND if arch.is_cpu else _BLOCK
    return arch.over_table(
        _transpose_source(arch),
        "transpose",
        (count * ceiling(height, band), width),
        *(x.buffer, operands.start_of(x), x_matrix, x_row),
        *(y.buffer, operands.start_of(y), y_matrix, y_row, height, band),
        weight=band,
        width=_BLOCK,
    )


def _check_transpose(arch: Arch) -> list[Launch]:
    x = numbers(2, _BLOCK + 1, 2 * _BLOCK + 3)
    y = View.dense(arch.expected(x.transpose(0, 2, 1)), x.shape, [0, 2, 1])
    return copy(arch, y, View.dense(arch.known(x), x.shape))


_transpose_source = program(["tensor_transpose.cl"], _check_transpose, WIDTH=_BLOCK)
