"""Finds whether a graph keeps its samples apart, and resizes it to any number of them.

In each value that depends on the inputs, an element belongs to sample

    offset // period % samples

where the period is the value's own. So samples need not be outermost in memory, nor on axis 0.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...plan.views import View
from .nodes import Primitive
from .values import Value

Place = tuple[int, int]  # the axis that runs through the samples, and its indices to each sample


class Batching:
    """How the samples lie in each value of a graph that was traced with `traced` of them."""

    def __init__(self, traced: int, periods: dict[Value, int]) -> None:
        self._traced, self._periods = traced, periods

    @classmethod
    def find(
        cls, nodes: Sequence[Primitive], ports: Sequence[View], traced: int
    ) -> Batching | None:
        """Returns None unless each sample of the outputs depends only on its own of the inputs."""
        if not all(view.shape[:1] == (traced,) for view in ports):
            return None
        periods = {view.buffer: view.size // traced for view in ports if view.size}
        found = cls(traced, periods)
        for node in nodes:
            y = node.y
            if y.buffer not in periods and (given := found._of_samples(node.reads)):
                if not (place := found._place(given[0])) or place[0] >= node.independent_axes:
                    return None
                step = y.steps[place[0]] * place[1]
                periods[y.buffer] = y.buffer.size if traced == 1 else step
        return found if all(map(found._keeps_apart, nodes)) else None

    def size(self, value: Value, samples: int) -> int:
        return value.size * samples // self._traced if value in self._periods else value.size

    def resized(self, node: Primitive, samples: int) -> Primitive:
        if not (own := self._of_samples(node.aligned)):
            return node
        place = self._place(own[0])
        assert place
        axis, each = place

        def resize(view: View, is_aligned: bool) -> View:
            if not is_aligned:
                return view
            shape, steps, start = list(view.shape), list(view.steps), view.start
            shape[axis] = shape[axis] * samples // self._traced
            if not (period := self._periods.get(view.buffer)):
                steps[axis] = 0
            elif self._traced == 1:
                steps[axis] = period // each
            else:
                old, new = period * self._traced, period * samples
                steps = [step if step % old else step // old * new for step in steps]
                start = start // old * new + start % old
            return View(view.buffer, tuple(shape), tuple(steps), start)

        return node.with_views(resize)

    def _of_samples(self, views: Sequence[View]) -> list[View]:
        return [view for view in views if view.buffer in self._periods]

    def _keeps_apart(self, node: Primitive) -> bool:
        if self._of_samples(node.shared):
            return False
        if not (places := {self._place(view) for view in self._of_samples(node.aligned)}):
            return True
        if not (place := places.pop()) or places or place[0] >= node.independent_axes:
            return False
        others = (view for view in node.aligned if view.buffer not in self._periods)
        return all(view.distinct.shape[place[0]] == 1 for view in others)

    def _place(self, view: View) -> Place | None:
        """Finds the axis that runs through the samples, if no other leads from one to another."""
        period = self._periods[view.buffer]
        if self._traced == 1:  # one sample shows nothing, so it must be axis 0
            is_even = view.shape and (view.shape[0] == 1 or view.shape[0] * view.steps[0] == period)
            return (0, view.shape[0]) if is_even else None
        block = period * self._traced
        if period <= 0 or view.buffer.size % block:
            return None
        place, reach = None, [view.start % block] * 2
        for axis, (length, step) in enumerate(zip(view.shape, view.steps)):
            if length > 1 and step % block:
                if not place and step > 0 and period % step == 0 == length * step % block:
                    length = period // step
                    place = axis, length
                reach[step > 0] += (length - 1) * step
        return place if reach[0] >= 0 and reach[1] < period else None
