"""The VC4CL family: kernels/gemm_videocore.cl."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...plan.tasks import OUTPUT, Launch
from ...plan.tiles import ceiling
from .variant import Case, Matrices, Product, Variant

LANES = 16
CORES = 12


@dataclass(frozen=True)
class VideoCoreVariant(Variant):
    """The variant for VC4CL, in which each work-item sums `rows` vectors of C."""

    rows: int
    group_size: int
    _FILES = ("gemm_videocore.cl",)

    @property
    def name(self) -> str:
        return f"videocore-{self.rows}x{LANES}"

    @property
    def tile_multiple(self) -> tuple[int, int]:
        return self.rows * self.group_size, LANES

    def tunables(self) -> dict[str, int]:
        return {"ROWS": self.rows, "WIDTH": LANES}

    def _multiply(self, product: Product) -> Launch:
        a, b = product.a, product.b
        m, n, _ = product.shape
        if n < LANES or (m == 1 and b.transposed):
            product = product._replace(
                a=self._row_major(a), b=self._row_major(b.flipped()).flipped()
            )
            groups = (ceiling(m, self.group_size), n, product.batch)
            return self._launch("multiply_dots", groups, self.group_size, *product.parameters)
        parameters = (*product._replace(b=self._row_major(b)).parameters, a.row_step, a.column_step)
        groups = (ceiling(m, self.rows * self.group_size), ceiling(n, LANES), product.batch)
        return self._launch("multiply_rows", groups, self.group_size, *parameters)

    def _row_major(self, operand: Matrices) -> Matrices:
        if operand.is_row_major:
            return operand
        buffer, count, rows, columns, _ = operand.flipped()
        groups = (ceiling(rows, self.group_size), 1, count)
        launch = self._launch("transpose", groups, self.group_size, buffer, OUTPUT, rows, columns)
        return operand._replace(buffer=self._derived(operand.size, launch), transposed=False)

    def _check(self) -> list[Launch]:
        cases = [
            Case(3, LANES + 3, 3, batch=2),
            Case(3, LANES + 1, 2, a_transposed=True, b_transposed=True, accumulate=True),
            Case(2, 2, 2 * LANES + 2, b_transposed=True),
            Case(2, 1, 3, a_transposed=True, batch=2, accumulate=True),
        ]
        return [self._multiply(self._known(case)) for case in cases]


def videocore_variants(dtype: np.dtype[Any], group_limit: int = CORES) -> list[VideoCoreVariant]:
    return [VideoCoreVariant(dtype, rows, min(CORES, group_limit)) for rows in (2, 1)]
