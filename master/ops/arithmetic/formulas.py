"""An expression over whole arrays, and the launches that compute any part of its result."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import Launch
from ...plan.tiles import ceiling
from ...plan.views import Shape, View, merged_axes
from ..tensor import maps, reductions
from ..tensor.arch import Arch
from ..tensor.expressions import Expression, flattened

Box = tuple[range, ...]  # of cells, along each axis of a grid


class ArraySpec(NamedTuple):
    """Where an array's elements lie in one of a job's buffers. A formula's views are of these."""

    number: int
    start: int
    size: int
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Portion(NamedTuple):
    """Some of a formula's results, and the expression that gives them."""

    target: View
    expression: Expression

    @property
    def views(self) -> list[View]:
        return [self.target, *self.expression.views]


class Formula(ABC):
    """Results form a grid of cells, in the order of memory. Any run of cells can be computed alone.

    It refers to no buffer, so it serves all calls on arrays of the same shapes and types.
    """

    grid: Shape
    grain = 1  # devices' shares are multiples of so many cells

    def __init__(self, target: View, expression: Expression, size: int, rows: int) -> None:
        """It walks through `size` elements, which lie in so many `rows`."""
        self._whole = Portion(target, expression)
        self.size, self.rows = size, rows
        self.result: ArraySpec = target.buffer
        self.arrays: list[ArraySpec] = list(dict.fromkeys(v.buffer for v in self._whole.views))
        self.inputs: list[ArraySpec] = list(dict.fromkeys(v.buffer for v in expression.views))
        self.buffers_read = {array.number for array in self.inputs}
        self.dtypes = {term.dtype for term in flattened(expression)[0]}

    @property
    def cells(self) -> int:
        return math.prod(self.grid)

    def cell_at(self, fraction: float) -> int:
        """The border between cells that is nearest to this fraction of the elements."""
        return round(fraction * self.cells)

    @abstractmethod
    def portions(self, box: Box) -> list[Portion]: ...

    @abstractmethod
    def launches(self, arch: Arch, portion: Portion) -> list[Launch]: ...


class MapFormula(Formula):
    """Works out an expression element by element. A cell is one element."""

    def __init__(self, target: View, expression: Expression) -> None:
        """All views have the target's shape."""
        views = [target, *expression.views]
        axes = merged_axes(target.shape, [view.steps for view in views]) or [(1, (0,) * len(views))]
        self.grid, steps = tuple(length for length, _ in axes), zip(*(each for _, each in axes))
        merged = {v: v._replace(shape=self.grid, steps=own) for v, own in zip(views, steps)}
        rows = target.shape[0] if len(target.shape) > 1 else 1
        super().__init__(
            merged[target], expression.with_views(merged.__getitem__), target.size, rows
        )

    def portions(self, box: Box) -> list[Portion]:
        cut = functools.partial(_within, box)
        return [Portion(cut(self._whole.target), self._whole.expression.with_views(cut))]

    def launches(self, arch: Arch, portion: Portion) -> list[Launch]:
        return maps.apply(arch, *portion)


class ReduceFormula(Formula):
    """Reduces each chunk of the middle one of three axes. A cell is one chunk's result.

    Chunks do not depend on the devices' shares, so neither does the order of a sum.
    """

    def __init__(
        self, kind: str, result: ArraySpec, expression: Expression, chunk: int, count: int
    ) -> None:
        """`count` is what a mean divides by."""
        outer, self._length, inner = expression.views[0].shape
        self._kind, self._chunk, self._count = kind, chunk, count
        self.grid, self.grain = (outer, ceiling(self._length, chunk), inner), inner
        target = View.dense(result, self.grid)._replace(start=result.start)
        super().__init__(target, expression, outer * self._length * inner, outer)

    def cell_at(self, fraction: float) -> int:
        outer, chunks, inner = self.grid
        row, index = divmod(round(fraction * outer * self._length), self._length)
        return (row * chunks + round(index / self._chunk)) * inner

    def portions(self, box: Box) -> list[Portion]:
        outer, chunks, inner = box
        full, rest = divmod(self._length, self._chunk)
        runs = [
            (range(chunks.start, min(chunks.stop, full)), self._chunk),
            (range(max(chunks.start, full), chunks.stop), rest),
        ]
        return [self._portion((outer, run, inner), length) for run, length in runs if run]

    def launches(self, arch: Arch, portion: Portion) -> list[Launch]:
        length = portion.expression.views[0].shape[-1]
        return reductions.reduce(arch, self._kind, *portion, length, self._count)

    def _portion(self, box: Box, length: int) -> Portion:
        outer, chunks, inner = box
        along = range(chunks.start * self._chunk, self._length)

        def in_chunks(view: View) -> View:
            return _within((outer, along, inner), view).windowed(1, len(chunks), length, length, 1)

        target = _within(box, self._whole.target).windowed(2, len(inner), 1, 1, 1)
        return Portion(target, self._whole.expression.with_views(in_chunks))


def boxes(grid: Shape, cells: range) -> Iterator[Box]:
    """Covers a run of cells with as few boxes as it takes, in order."""
    start = cells.start
    while start < cells.stop:
        box, step, is_open = [], math.prod(grid), True
        for length in grid:
            step //= length
            index, fitting = start // step % length, (cells.stop - start) // step
            if not is_open:
                box.append(range(length))
            elif fitting and not start % step:
                box.append(range(index, min(index + fitting, length)))
                is_open = False
            else:
                box.append(range(index, index + 1))
        yield tuple(box)
        start += math.prod(map(len, box))


def halves(box: Box) -> list[Box]:
    """Cuts a box in two across its outermost long axis. A single cell gives nothing."""
    for axis, run in enumerate(box):
        if middle := len(run) // 2:
            return [(*box[:axis], part, *box[axis + 1 :]) for part in (run[:middle], run[middle:])]
    return []


def _within(box: Box, view: View) -> View:
    for axis, run in enumerate(box):
        view = view.sliced(axis, run)
    return view
