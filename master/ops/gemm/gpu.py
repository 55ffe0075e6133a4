"""The GPU family: kernels/gemm_gpu.cl."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...plan.tasks import Launch
from ...plan.tiles import ceiling
from .variant import Case, Product, Variant

MOST_CANDIDATES = 4
# Products with no more rows or columns than this, or no larger than SMALL both ways, get no tiles.
FEW_LINES = 4
SMALL = 24
# Up to this many results, k is cut into slices to give every compute unit work.
FEW_RESULTS = 1024
SLICE_DEPTH = 4096
# A team grows while each member still has this many terms to sum.
TERMS_PER_MEMBER = 8
# The work-items whose reads coalesce: a warp.
NEIGHBOURS = 32


@dataclass(frozen=True)
class GpuVariant(Variant):
    """Work-groups of `group` rows and columns of work-items, each of which sums `item` of C."""

    group: tuple[int, int]
    item: tuple[int, int]
    depth: int
    _FILES = "gpu_tiles.cl", "gemm_slices.cl", "gemm_gpu.cl"

    @property
    def name(self) -> str:
        rows, columns = self.tile_multiple
        return f"gpu-{rows}x{columns}x{self.depth}-by-{self.group_size}"

    @property
    def tile_multiple(self) -> tuple[int, int]:
        return self.group[0] * self.item[0], self.group[1] * self.item[1]

    @property
    def group_size(self) -> int:
        return self.group[0] * self.group[1]

    @property
    def local_memory(self) -> int:
        """The bytes that it needs: two slabs of each operand, with a spare quad in every row."""
        return 2 * self.depth * (sum(self.tile_multiple) + 8) * self.dtype.itemsize

    def tunables(self) -> dict[str, int]:
        return {
            "GROUP_ROWS": self.group[0],
            "GROUP_COLUMNS": self.group[1],
            "ITEM_ROWS": self.item[0],
            "ITEM_COLUMNS": self.item[1],
            "TILE_DEPTH": self.depth,
        }

    def _multiply(self, product: Product) -> Launch:
        m, n, k = product.shape
        if m * n <= FEW_RESULTS and k > SLICE_DEPTH:
            return self._in_slices(product, SLICE_DEPTH, self.group_size, self._thin)
        if min(m, n) <= FEW_LINES or max(m, n) <= SMALL:
            return self._thin(product, 1, k)
        return self._tiles(product)

    def _tiles(self, product: Product) -> Launch:
        m, n, _ = product.shape
        rows, columns = self.tile_multiple
        groups = (product.batch * ceiling(m, rows) * ceiling(n, columns),)
        parameters = (*product.parameters, product.a.transposed, product.b.transposed)
        return self._launch("multiply_tiles", groups, self.group_size, *parameters)

    def _thin(self, product: Product, slices: int, slice_depth: int) -> Launch:
        a, b = product.a, product.b
        m, n, _ = product.shape
        # Neighbouring work-items should read neighbouring elements of the larger operand.
        teams_adjacent = a.is_row_major if m > n else b.is_column_major
        largest_team = (
            min(NEIGHBOURS, self.group_size) if teams_adjacent else self.group_size // NEIGHBOURS
        )
        team = 1
        while 2 * team <= min(largest_team, slice_depth // TERMS_PER_MEMBER):
            team *= 2
        total = product.batch * slices * m * n
        return self._launch(
            "multiply_thin",
            (ceiling(total, self.group_size // team),),
            self.group_size,
            *product.parameters,
            *(total, slices, slice_depth, a.row_step, a.column_step, b.row_step, b.column_step),
            *(team, teams_adjacent),
        )

    def _check(self) -> list[Launch]:
        rows, columns = self.tile_multiple
        tiled = [
            Case(rows - 1, columns - 3, 2 * self.depth + 1),
            Case(8, 12, 4, a_transposed=True, b_transposed=True, batch=2, accumulate=True),
        ]
        sliced = [
            Case(3, 1, 4 * TERMS_PER_MEMBER + 1, batch=2, accumulate=True),
            Case(3, 2, 2 * TERMS_PER_MEMBER, a_transposed=True, b_transposed=True, accumulate=True),
        ]
        slicing = 2 * TERMS_PER_MEMBER, self.group_size, self._thin
        return [
            *(self._tiles(self._known(case)) for case in tiled),
            *(self._in_slices(self._known(case), *slicing) for case in sliced),
        ]


def gpu_variants(dtype: np.dtype[Any]) -> list[GpuVariant]:
    """Lists the variants, from the fastest on a large GPU down to one that any device can run."""
    shapes = [
        ((16, 16), (8, 8), 16),
        ((16, 16), (8, 8), 8),
        ((16, 16), (4, 4), 16),
        ((8, 8), (8, 8), 8),
        ((8, 8), (4, 4), 8),
        ((4, 4), (4, 4), 8),
        ((2, 4), (4, 4), 4),
        ((1, 1), (4, 4), 4),
    ]
    return [GpuVariant(dtype, *shape) for shape in shapes]


def gpu_candidates(dtype: np.dtype[Any], group_limit: int, local_memory: int) -> list[GpuVariant]:
    fitting = [
        variant
        for variant in gpu_variants(dtype)
        if variant.group_size <= group_limit and variant.local_memory <= local_memory
    ]
    # A kernel's registers can lower the limit below the device's, so one candidate is always small.
    small = [variant for variant in fitting if variant.group_size <= 12]
    return list(dict.fromkeys(fitting[:MOST_CANDIDATES] + small[:1]))
