"""The CPU family: kernels/gemm_cpu.cl and kernels/gemm_cpu_thin.cl."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any

import numpy as np

from ...plan.tasks import OUTPUT, Launch, Source
from ...plan.tiles import ceiling, round_up
from ..sources import builtin_source
from .variant import Case, Matrices, Product, Variant

# Equal in every variant, so that panels and strips sum in one order whichever variant wins.
DEPTH = 512
# KiB of packed B that a work-group keeps in cache. A large block wins where L2 is large or L3
# is fast; a small one suits a small or shared L2, as on a Raspberry Pi.
LARGE_BLOCK = 1024
MEDIUM_BLOCK = 512
SMALL_BLOCK = 192
GROUPS_PER_CORE = 32  # PoCL gives its first thread one group more than an even share
# PoCL compiles a kernel again for a grid that is larger than this in any dimension.
MOST_GROUPS = 65534

# Products with no more rows or columns than this, or no more than SMALL of both, are not packed.
FEW_LINES = 32
SMALL = 64
# Dot products beat packing up to this many rows.
FEW_DOTS = 16
# Up to this many results, k is cut into slices to give every core work.
FEW_RESULTS = SMALL * SMALL
SLICE_DEPTH = 32 * DEPTH

# As in gemm_cpu_thin.cl.
STRIP_VECTORS = 8
BLOCK_VECTORS = 2048
DOT_ROWS = 4

# Rows that the hardware prefetches well when they are read side by side.
STREAMS = 8

# Register tiles as (rows, vectors across, bytes in a vector).
AVX512 = (6, 4, 64)
AVX2 = (6, 2, 32)  # also 24 of aarch64's 32 registers
NEON = (8, 3, 16)
SIXTEEN_NARROW_REGISTERS = (4, 2, 16)  # armv7 and SSE


_SHARED_FILES = "cpu_tiles.cl", "gemm_cpu_common.cl"
_PANEL_KERNELS = "pack", "multiply_panels"


@dataclass(frozen=True)
class CpuVariant(Variant):
    """Keeps `rows` by `vectors` vectors of `width` elements in registers.

    Variants that differ only in `block_kib` or `cores` have equal sources, so they share one build.
    """

    rows: int
    vectors: int
    width: int
    block_kib: int
    cores: int
    _FILES = *_SHARED_FILES, "gemm_cpu.cl"

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    @property
    def name(self) -> str:
        suffix = "" if self.block_kib == LARGE_BLOCK else f"-{self.block_kib}k"
        return f"cpu-{self.rows}x{self.columns}{suffix}"

    @property
    def tile_multiple(self) -> tuple[int, int]:
        return self.rows, self.columns

    @cached_property
    def sources(self) -> list[Source]:
        """The thin products are a program of their own, which tuning need not wait for."""
        files = "gemm_common.cl", *_SHARED_FILES, "gemm_slices.cl", "gemm_cpu_thin.cl"
        return [self.source, builtin_source(files, self.dtype, self.tunables(), self._check_thin)]

    @property
    def _reads_in_place(self) -> bool:
        """Narrower tiles load a panel's elements together, which rows that lie apart prevent."""
        return self.width * self.dtype.itemsize == AVX512[2]

    def _source_of(self, kernel: str) -> Source:
        return self.sources[kernel not in _PANEL_KERNELS]

    def tunables(self) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "VECTORS": self.vectors,
            "WIDTH": self.width,
            "DEPTH": DEPTH,
            "BLOCK_VECTORS": BLOCK_VECTORS,
            "IN_PLACE": int(self._reads_in_place),
        }

    def _multiply(self, product: Product) -> Launch:
        m, n, k = product.shape
        few_rows = FEW_DOTS if product.b.transposed else FEW_LINES
        if m > few_rows and n > FEW_LINES and max(m, n) > SMALL:
            return self._panels(product)
        return self._in_slices(product, SLICE_DEPTH if m * n <= FEW_RESULTS else k, 1, self._thin)

    def _panels(self, product: Product) -> Launch:
        """Multiplies by packing both operands into panels, as large products are done."""
        m, n, k = product.shape
        a_panels, b_panels = ceiling(m, self.rows), ceiling(n, self.columns)
        panel_bytes = min(k, DEPTH) * self.columns * self.dtype.itemsize
        across = ceiling(b_panels, max(1024 * self.block_kib // panel_bytes, 1))
        # Products are shared out first, then rows, and columns more finely only as a last resort.
        deep = min(product.batch, MOST_GROUPS)
        down = self._cuts(a_panels, across * deep)
        across = max(across, self._cuts(b_panels, down * deep))
        if deep * across < GROUPS_PER_CORE * self.cores:
            # With this few groups, one left over would keep the other cores waiting.
            down = min(a_panels, round_up(down, self.cores // gcd(self.cores, deep * across)))
        is_a_packed = product.a.transposed or not self._reads_in_place
        packed = product._replace(
            a=self._packed(product.a, self.rows) if is_a_packed else product.a,
            b=self._packed(product.b.flipped(), self.columns).flipped(),
        )
        groups = (down, across, deep)
        return self._launch(
            "multiply_panels", groups, 1, *packed.parameters, product.batch, is_a_packed
        )

    def _packed(self, operand: Matrices, width: int) -> Matrices:
        """Packs an operand's rows into panels of `width`."""
        buffer, count, lines, k, _ = operand
        deep = min(count, MOST_GROUPS)
        panels, blocks = ceiling(lines, width), ceiling(k, DEPTH)
        # Cut across the source's rows, so that each work-group reads whole ones.
        if operand.transposed:
            groups = (self._cuts(panels, blocks * deep), min(blocks, MOST_GROUPS), deep)
        else:
            down = self._cuts(panels, deep)
            groups = (down, self._cuts(blocks, down * deep), deep)
        layout = (count, lines, k, operand.row_step, operand.column_step, width)
        launch = self._launch("pack", groups, 1, buffer, OUTPUT, *layout)
        return operand._replace(buffer=self._derived(count * panels * width * k, launch))

    def _thin(self, product: Product, slices: int, slice_depth: int) -> Launch:
        """Chooses the kernel that reads the larger operand along its rows in memory."""
        a, b = product.a, product.b
        m, n, k = product.shape
        swapped = product._replace(a=b.flipped(), b=a.flipped())
        if n == 1 and a.is_row_major and k > 1:
            return self._dots(product, slices, slice_depth, swapped=False)
        if m <= FEW_DOTS and m < n and b.is_column_major and k >= 2 * self.width:
            return self._dots(swapped, slices, slice_depth, swapped=True)
        if n == 1:
            return self._strips(swapped, slices, slice_depth, swapped=True)
        return self._strips(product, slices, slice_depth, swapped=False)

    def _dots(self, product: Product, slices: int, slice_depth: int, swapped: bool) -> Launch:
        product = product._replace(b=self._row_major(product.b.flipped()).flipped())
        deep = self._cuts(product.batch * slices, 1)
        groups = (self._cuts(ceiling(product.a.rows, DOT_ROWS), deep), 1, deep)
        work = (product.batch, slices, slice_depth, swapped)
        return self._launch("multiply_dots", groups, 1, *product.parameters, *work)

    def _strips(self, product: Product, slices: int, slice_depth: int, swapped: bool) -> Launch:
        product = product._replace(b=self._row_major(product.b))
        a, b = product.a, product.b
        m, n, _ = product.shape
        height = 8 if n <= self.width else 1 if m == 1 and n > 2 * self.width else 4
        strip_columns = STRIP_VECTORS // height * self.width
        deep = self._cuts(product.batch * slices, 1)

        def block_length(length: int, strip: int, most: int) -> int:
            # Long runs of memory matter more here than balance, so there is one block a core.
            blocks = max(ceiling(length, most // strip * strip), ceiling(self.cores, deep))
            return round_up(ceiling(length, blocks), strip)

        room = BLOCK_VECTORS * self.width
        if m < n:
            block_rows = min(round_up(m, height), SMALL)
            block_columns = block_length(n, strip_columns, room // block_rows)
        else:
            block_columns = round_up(min(n, SMALL), strip_columns)
            block_rows = block_length(m, height, room // block_columns)
        strided = n > SMALL or (m > SMALL and a.transposed)
        return self._launch(
            "multiply_strips",
            (ceiling(n, block_columns), ceiling(m, block_rows), deep),
            1,
            *product.parameters,
            *(product.batch, slices, slice_depth, swapped, a.row_step, a.column_step, b.size),
            *(height, block_rows, block_columns, STREAMS if strided else DEPTH),
        )

    def _row_major(self, operand: Matrices) -> Matrices:
        if operand.is_row_major:
            return operand._replace(transposed=False)
        buffer, count, rows, columns, _ = operand.flipped()
        down, across = (min(ceiling(length, SMALL), MOST_GROUPS) for length in (rows, columns))
        groups = (down, across, self._cuts(count, down * across))
        launch = self._launch("transpose", groups, 1, buffer, OUTPUT, count, rows, columns)
        return operand._replace(buffer=self._derived(operand.size, launch), transposed=False)

    def _cuts(self, units: int, groups: int) -> int:
        """Into how many parts to cut `units`, in each of `groups`, to keep every core busy."""
        return min(units, ceiling(GROUPS_PER_CORE * self.cores, groups))

    def _check(self) -> list[Launch]:
        m, n = self.rows + 1, self.columns + self.width + 1
        packed = [
            Case(m, n, 5, batch=2),
            Case(m, n, 6, a_transposed=True, b_transposed=True, accumulate=True),
            Case(2, 3, DEPTH + 1),
        ]
        return [self._panels(self._known(case)) for case in packed]

    def _check_thin(self) -> list[Launch]:
        width = self.width
        thin = [
            Case(9, 3, 5, b_transposed=True, batch=2),
            Case(5, 2 * width + 1, 3, a_transposed=True, accumulate=True),
            Case(SMALL + 8 * width + 1, 1, STREAMS + 2, a_transposed=True),
            Case(5, 1, 2 * width + 1, batch=2, accumulate=True),
            Case(2, 5, 2 * width + 1, a_transposed=True, b_transposed=True),
        ]
        sliced = [Case(1, 1, 4 * width + 1, batch=2), Case(2, 2, 2 * width + 1, accumulate=True)]
        return [
            *(self._multiply(self._known(case)) for case in thin),
            *(self._in_slices(self._known(case), 2 * width, 1, self._thin) for case in sliced),
        ]


def cpu_candidates(dtype: np.dtype[Any], float_lanes: int, cores: int) -> list[CpuVariant]:
    # A driver's compiler may use other registers than the device reports, so lists reach into their
    # neighbours', though never up to AVX-512, on which some hang. Every further tile costs a build.
    blocks: dict[tuple[int, int, int], tuple[int, ...]]  # to try with each tile
    if float_lanes >= 16:
        blocks = {AVX512: (LARGE_BLOCK, MEDIUM_BLOCK), AVX2: (LARGE_BLOCK, SMALL_BLOCK)}
    elif float_lanes >= 8:
        blocks = {AVX2: (LARGE_BLOCK, SMALL_BLOCK)}
    else:
        both = SMALL_BLOCK, LARGE_BLOCK
        blocks = {NEON: both, AVX2: both, SIXTEEN_NARROW_REGISTERS: (SMALL_BLOCK,)}
    return [
        CpuVariant(dtype, rows, vectors, vector_bytes // dtype.itemsize, block, max(cores, 1))
        for (rows, vectors, vector_bytes), sizes in blocks.items()
        for block in sizes
    ]
