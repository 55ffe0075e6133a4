"""Strided views of a buffer's elements, as NumPy has them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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
            step *= shape[axis] or 1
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
        """The axes from the outermost in memory. Those that lead nowhere stay in their places."""
        moving = [axis for axis, n in enumerate(self.shape) if n > 1 and self.steps[axis]]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.steps[axis])))
        return [next(ranked) if axis in moving else axis for axis in range(len(self.shape))]

    @property
    def distinct(self) -> View:
        """The view with each axis that only repeats its elements cut to one."""
        return self._replace(shape=tuple(n if s else min(n, 1) for n, s in zip(*self[1:3])))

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

    def of_array(self, elements: np.ndarray) -> np.ndarray:
        """The same view of a NumPy vector, which must be long enough."""
        strides = [step * elements.strides[0] for step in self.steps]
        return np.lib.stride_tricks.as_strided(elements[self.start :], self.shape, strides)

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
        # With one pick the step means nothing, but a huge one would not fit a kernel's int.
        shape[axis], steps[axis] = len(picks), steps[axis] * (picks.step if len(picks) > 1 else 1)
        start = self.start + picks.start * self.steps[axis]
        return View(self.buffer, tuple(shape), tuple(steps), start)

    def windowed(self, axis: int, count: int, stride: int, taps: int, dilation: int) -> View:
        """Has an axis count through sliding windows, and adds a last axis for their taps."""
        starts = self.sliced(axis, range(0, count * stride, stride))
        tap_step = self.steps[axis] * dilation if taps > 1 else 0
        return starts._replace(shape=(*starts.shape, taps), steps=(*starts.steps, tap_step))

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


def reindexed(wanted: View, known: View, other: View) -> View | None:
    """Views `other` with the indices by which `wanted` reaches the elements of `known`.

    `known` and `wanted` view one buffer, and `known` reaches no element twice. `other` begins with
    the axes of `known`, and keeps any further ones. Returns None if no steps will do.
    """
    rank, order = len(known.shape), known.order
    pairs = [[view.steps[axis] for axis in order] for view in (known, other)]
    axes = merged_axes([known.shape[axis] for axis in order], pairs)
    if any(ours <= 0 for _, (ours, _) in axes):
        return None
    offset, start, reaches = wanted.start - known.start, other.start, []
    for _, (ours, theirs) in axes:
        index, offset = divmod(offset, ours)
        start += index * theirs
        reaches.append([index, index])
    steps = []
    for length, step in zip(wanted.shape, wanted.steps):
        if length == 1 or not step:
            steps.append(0)
            continue
        number = next((n for n, (_, (ours, _)) in enumerate(axes) if ours <= abs(step)), None)
        if number is None or step % axes[number][1][0]:
            return None
        ours, theirs = axes[number][1]
        reaches[number][step > 0] += (length - 1) * step // ours
        steps.append(step // ours * theirs)
    if offset or any(low < 0 or high >= n for (low, high), (n, _) in zip(reaches, axes)):
        return None
    shape = *wanted.shape, *other.shape[rank:]
    return View(other.buffer, shape, (*steps, *other.steps[rank:]), start)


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
