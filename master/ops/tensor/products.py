"""Products of two stacks of matrices in any layout, by the kernels of matmul."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...plan.graphs import inline_derived
from ...plan.tasks import Launch, Scratch
from ...plan.views import View
from ..gemm import Matrices
from . import maps
from .arch import Arch, program
from .operands import expected


def multiply(arch: Arch, y: View, a: View, b: View) -> list[Launch]:
    """Computes y = a @ b. The three views have the same leading axes."""
    count, rank = math.prod(y.shape[:-2]), len(y.shape)
    pairs = Scratch("pairs", 8 * count)
    launches = [_pair_up(arch, pairs, count)]

    def packed(x: View, name: str) -> Matrices:
        is_transposed = abs(x.steps[-2]) < abs(x.steps[-1]) and x.shape[-2] > 1
        order = [*range(rank - 2), rank - 1, rank - 2] if is_transposed else None
        if not x.is_like(dense := View.dense(arch.scratch(name, x.size), x.shape, order)):
            launches.extend(maps.copy(arch, dense, x))
            x = dense
        return Matrices(x.buffer, count, x.shape[-2], x.shape[-1], is_transposed)

    factors = packed(a, "left factors"), packed(b, "right factors")
    result = View.dense(arch.scratch("product", y.size), y.shape)
    result = y if y.is_like(result) else result
    # What is derived from scratch memory must be made in its turn, and not before the whole step.
    launches += inline_derived(
        arch.variant.multiply(*factors, result.buffer, pairs, count, False), {}
    )
    return launches if result is y else launches + maps.copy(arch, y, result)


def _pair_up(arch: Arch, pairs: Any, count: int) -> Launch:
    return arch.over_table(_source(arch), "pair_up", (count, 1), pairs)


def _check(arch: Arch) -> list[Launch]:
    return [_pair_up(arch, expected(np.arange(6, dtype="<i4") // 2).buffer, 3)]


_source = program(["tensor_pairs.cl"], _check)
