"""Takes a batch out of a device's rows: kernels/train_samples.cl."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import Known, Launch
from ..tensor.answers import numbers
from ..tensor.arch import Arch, program


class RowOrder(NamedTuple):
    """Which row each slot takes at this turn: the kernels' ORDER_PARAMETERS."""

    buffer: Any
    turns: Any
    turn: Any
    first_slot: int
    first_row: int


def take_rows(arch: Arch, order: RowOrder, x: Any, batch: Any, table: tuple[int, int]) -> Launch:
    return arch.over_table(_source(arch), "take_rows", table, *order, x, batch)


def take_sparse_rows(
    arch: Arch, order: RowOrder, x: tuple[Any, ...], batch: Any, table: tuple[int, int]
) -> Launch:
    """Copies sparse rows into a batch of zeros. `x` is the rows' starts, indices and values."""
    slots, features = table
    parameters = *order, *x, batch, features
    return arch.over_table(
        _source(arch), "take_sparse_rows", (slots, 1), *parameters, weight=features // 4 + 1
    )


def _check(arch: Arch) -> list[Launch]:
    def integers(*values: int) -> Known:
        return Known(np.array(values, "<i4").tobytes())

    order = RowOrder(integers(5, 5, 5, 7, 5, 6), 2, 1, 1, 5)
    x = numbers(3, arch.ragged)
    sparse = integers(4, 5, 5, 7), integers(1, 0, 2), arch.known([1, 2, 3])
    batch = arch.expected([2, 0, 3, 0, 0, 0], np.zeros(6))
    return [
        take_rows(arch, order, arch.known(x), arch.expected(x[[2, 1]]), (2, arch.ragged)),
        take_sparse_rows(arch, order, sparse, batch, (2, 3)),
    ]


_source = program(["train_samples.cl"], _check)
