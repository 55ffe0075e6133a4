"""Strided views of a buffer's elements, as NumPy has them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class View(NamedTuple):
    """The element at an index lies at `start` plus each axis's index times its step."""

    buffer: Any
    shape: Shape
    steps: Shape
    start: int = 0

    @classmethod
    def dense(cls, buffer: Any, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """`order` lists the axes from the outermost in memory. The default is C order."""
        steps, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            steps[axis] = step
            step *= shape[axis]
        return cls(buffer, tuple(shape), tuple(steps))

    @classmethod
    def channels_last(cls, buffer: Any, shape: Sequence[int]) -> View:
        """Axis 1 is the innermost in memory."""
        return cls.dense(buffer, shape, (0, *range(2, len(shape)), 1))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory, though axis 0 always comes first."""
        rest = sorted(range(1, len(self.shape)), key=lambda axis: -abs(self.steps[axis]))
        return [0, *rest][: len(self.shape)]

    @property
    def has_inner_channels(self) -> bool:
        return self.shape[1] == 1 or self.steps[1] == 1

    @property
    def pixel_step(self) -> int | None:
        """If it is channels-last with its pixels evenly spaced, how far apart they are."""
        order = (0, *range(2, len(self.shape)), 1)
        table = self.transposed(order).reshaped((self.size // self.shape[1], self.shape[1]))
        if not table or not self.has_inner_channels:
            return None
        step = table.steps[0] if table.shape[0] > 1 else self.shape[1]
        return step if step >= self.shape[1] else None

    def is_like(self, other: View) -> bool:
        """Whether each index is at the same offset in both."""
        return (self.shape, self.start) == (other.shape, other.start) and all(
            ours == theirs or length == 1
            for length, ours, theirs in zip(self.shape, self.steps, other.steps)
        )

    def transposed(self, order: Sequence[int]) -> View:
        shape, steps = (tuple(values[axis] for axis in order) for values in self[1:3])
        return self._replace(shape=shape, steps=steps)

    def sliced(self, axis: int, picks: range) -> View:
        shape, steps = list(self.shape), list(self.steps)
        shape[axis], steps[axis] = len(picks), steps[axis] * picks.step
        start = self.start + picks.start * self.steps[axis]
        return View(self.buffer, tuple(shape), tuple(steps), start)

    def broadcast(self, shape: Shape) -> View:
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, self.steps, shape[added:])
        steps = (0,) * added + tuple(step if ours == wanted else 0 for ours, step, wanted in kept)
        return self._replace(shape=shape, steps=steps)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """The same elements in C order, or None if no steps can reach them so."""
        runs = merged_axes(self.shape, [self.steps])
        steps, (left, (step,)) = [], runs.pop() if runs else (1, (1,))
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, (step,) = runs.pop()
            if left % length:
                return None
            steps.append(step)
            left, step = left // length, step * length
        return self._replace(shape=tuple(shape), steps=tuple(reversed(steps)))


def merged_axes(shape: Sequence[int], steps: Sequence[Sequence[int]]) -> list[tuple[int, Shape]]:
    """The fewest axes that walk several views alike: each one's length, and its step in each."""
    axes: list[tuple[int, Shape]] = []
    for length, *each in zip(shape, *steps):
        if length == 1:
            continue
        if axes and all(outer == inner * length for outer, inner in zip(axes[-1][1], each)):
            length *= axes.pop()[0]
        axes.append((length, tuple(each)))
    return axes
