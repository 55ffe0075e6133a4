"""What the kernel families have in common: operands, programs and the known-answer check."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Union

import numpy as np

from ...plan.tasks import OUTPUT, BufferArgument, Derived, Known, Launch, Output, Source
from ...plan.tiles import ceiling
from ..sources import builtin_source


class Matrices(NamedTuple):
    """`count` dense matrices that fill `buffer`: row-major, or column-major if `transposed`."""

    buffer: BufferArgument
    count: int  # type: ignore[assignment]  # hides tuple.count
    rows: int
    columns: int
    transposed: bool

    @property
    def row_step(self) -> int:
        return 1 if self.transposed else self.columns

    @property
    def column_step(self) -> int:
        return self.rows if self.transposed else 1

    @property
    def size(self) -> int:
        return self.count * self.rows * self.columns

    @property
    def is_row_major(self) -> bool:
        """Whether it can be read as row-major. A single row or column can be read either way."""
        return not self.transposed or 1 in (self.rows, self.columns)

    @property
    def is_column_major(self) -> bool:
        return self.flipped().is_row_major

    def flipped(self) -> Matrices:
        """The transposes, in the same bytes."""
        return Matrices(self.buffer, self.count, self.columns, self.rows, not self.transposed)


Parameter = Union[BufferArgument, Output, int]


class Product(NamedTuple):
    """The arguments of `Variant.multiply`."""

    a: Matrices
    b: Matrices
    c: BufferArgument | Output
    pairs: BufferArgument
    batch: int
    accumulate: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        """m, n and k."""
        return self.a.rows, self.b.columns, self.a.columns

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The kernels' PRODUCT_PARAMETERS."""
        return self.a.buffer, self.b.buffer, self.c, self.pairs, *self.shape, self.accumulate


class Case(NamedTuple):
    """One product of a known-answer check."""

    m: int
    n: int
    k: int
    a_transposed: bool = False
    b_transposed: bool = False
    batch: int = 1
    accumulate: bool = False


@dataclass(frozen=True)
class Variant(ABC):
    """One program, and the way to multiply with it."""

    dtype: np.dtype[Any]
    _FILES: ClassVar[tuple[str, ...]]  # in kernels/

    @property
    @abstractmethod
    def name(self) -> str:
        """A name that is unique among the variants of one dtype, and stable enough to cache."""

    @property
    @abstractmethod
    def tile_multiple(self) -> tuple[int, int]:
        """Row and column counts that tiles had best be multiples of."""

    @cached_property
    def source(self) -> Source:
        """The program for large products."""
        files = "gemm_common.cl", *self._FILES
        return builtin_source(files, self.dtype, self.tunables(), self._check)

    @cached_property
    def sources(self) -> list[Source]:
        return [self.source]

    def _source_of(self, kernel: str) -> Source:
        return self.source

    def multiply(
        self,
        a: Matrices,
        b: Matrices,
        c: BufferArgument,
        pairs: BufferArgument,
        batch: int,
        accumulate: bool,
    ) -> list[Launch]:
        """Returns the launches that do C[z] (+)= A[pairs[2z]] @ B[pairs[2z + 1]] for z < batch.

        `pairs` holds int32, and `c` holds `batch` row-major matrices.
        """
        return [self._multiply(Product(a, b, c, pairs, batch, accumulate))]

    @abstractmethod
    def tunables(self) -> dict[str, int]: ...

    @abstractmethod
    def _multiply(self, product: Product) -> Launch: ...

    @abstractmethod
    def _check(self) -> list[Launch]:
        """Products that reach every kernel and branch, as small as they can be."""

    def _launch(
        self, kernel: str, groups: tuple[int, ...], group_size: int, *parameters: Parameter
    ) -> Launch:
        """Makes a launch whose work-groups lie along the first dimension."""
        arguments = tuple(
            struct.pack("<i", value) if isinstance(value, (int, np.integer)) else value
            for value in parameters
        )
        global_size = (groups[0] * group_size, *groups[1:])
        local_size = (group_size, 1, 1)[: len(groups)]
        return Launch(self._source_of(kernel), kernel, global_size, local_size, arguments)

    def _derived(self, elements: int, launch: Launch) -> Derived:
        return Derived(elements * self.dtype.itemsize, launch)

    def _in_slices(
        self,
        product: Product,
        slice_depth: int,
        group_size: int,
        multiply: Callable[[Product, int, int], Launch],
    ) -> Launch:
        """Cuts k into slices for `multiply(product, slices, slice_depth)`, and adds them up."""
        m, n, k = product.shape
        if k <= slice_depth:
            return multiply(product, 1, k)
        slices, total = ceiling(k, slice_depth), product.batch * m * n
        fill = multiply(product._replace(c=OUTPUT, accumulate=False), slices, slice_depth)
        parts = self._derived(total * slices, fill)
        parameters = (parts, product.c, m * n, slices, total, product.accumulate)
        return self._launch("sum_slices", (ceiling(total, group_size),), group_size, *parameters)

    def _known(self, case: Case) -> Product:
        """Makes the operands and the answer of a check.

        Positive integers make every sum exact however a device rounds, and never -0.0.
        """
        m, n, k, a_transposed, b_transposed, batch, accumulate = case
        random = np.random.RandomState(m + n + k)
        a = random.randint(1, 8, (batch, m, k))
        b = random.randint(1, 8, (batch, k, n))
        c = random.randint(1, 8, (batch, m, n))
        pairs = np.array([(z, batch - 1 - z) for z in range(batch)], "<i4")
        answer = a[pairs[:, 0]] @ b[pairs[:, 1]] + (c if accumulate else 0)

        def encode(values: np.ndarray[Any, Any], transposed: bool = False) -> bytes:
            stored = values.swapaxes(1, 2) if transposed else values
            return stored.astype(self.dtype.newbyteorder("<")).tobytes()

        return Product(
            Matrices(Known(encode(a, a_transposed)), batch, m, k, a_transposed),
            Matrices(Known(encode(b, b_transposed)), batch, k, n, b_transposed),
            Known(encode(c if accumulate else np.full(c.shape, np.nan)), encode(answer)),
            Known(pairs.tobytes()),
            batch,
            accumulate,
        )
