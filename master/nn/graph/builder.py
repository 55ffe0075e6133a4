"""Records array operations as nodes. Those that only rearrange elements give views, at no cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Union

import numpy as np

from ...ops.tensor.activations import Activation
from ...plan.views import View
from ...plan.windows import Window1D, Windows
from .nodes import Affine, Convolution, Map, Node, Pool, Value, as_images

Operand = Union[View, np.ndarray]
MOST_AXES = 64  # as in NumPy
MOST_ELEMENTS = 2**31 - 1  # in one sample of a value, since kernels index with int


class Graph:
    """A list of nodes, with a method to add each operation. Unsuitable shapes raise ValueError."""

    def __init__(self, samples: int = 1) -> None:
        self.nodes: list[Node] = []
        self._samples = max(samples, 1)

    def new(self, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        return View.dense(self._value(shape), shape, order)

    def copy(self, x: Operand, order: Sequence[int] | None = None) -> View:
        return self._add(Map(self.new(x.shape, order), _view(x)))

    def reshape(self, x: View, shape: Sequence[int]) -> View:
        if math.prod(shape) != x.size or min(shape, default=0) < 0 or len(shape) > MOST_AXES:
            raise ValueError(f"shape {x.shape} cannot become {tuple(shape)}")
        if not x.size:
            return self.new(shape)
        if same := x.reshaped(shape):
            return same
        # Images most likely go on to a convolution, as after a channel shuffle.
        y = View.channels_last(Value(x.size), shape) if len(shape) == 4 else None
        if not y or not (target := y.reshaped(x.shape)):
            y = self.new(shape)
            target = View.dense(y.buffer, x.shape)
        self._add(Map(target, x))
        return y

    def activate(self, x: View, activation: Activation) -> View:
        return self._add(Map(self.new(x.shape, x.order), x, activation=activation))

    def affine(self, x: View, scale: Any, shift: Any) -> View:
        scale, shift = np.broadcast_arrays(np.asarray(scale, float), np.asarray(shift, float))
        y = self._like(np.broadcast_shapes(x.shape, scale.shape), x)
        padded = (1,) * (len(y.shape) - scale.ndim) + scale.shape
        return self._add(
            Affine(y, x.broadcast(y.shape), scale.reshape(padded), shift.reshape(padded))
        )

    def combine(self, operation: str, a: Operand, b: Operand) -> View:
        """Adds an element-wise operation on two operands.

        One with a constant becomes affine where it can, so that it may be folded into a layer.
        """
        if isinstance(b, View) and not isinstance(a, View):
            if operation == "subtract":
                return self.affine(b, -1, a)
            if operation in ("add", "multiply"):
                a, b = b, a
        if isinstance(a, View) and not isinstance(b, View):
            given = np.asarray(b, float)
            if operation in ("add", "subtract"):
                return self.affine(a, 1, given if operation == "add" else -given)
            if operation == "multiply" or (operation == "divide" and (abs(given) > 1e-30).all()):
                return self.affine(a, given if operation == "multiply" else 1 / given, 0)
        a, b = _view(a), _view(b)
        y = self._like(np.broadcast_shapes(a.shape, b.shape), a, b)
        return self._add(Map(y, a.broadcast(y.shape), operation, b.broadcast(y.shape)))

    def concatenate(self, parts: Sequence[Operand], axis: int) -> View:
        views = [_view(part) for part in parts]
        if len({(len(v.shape), v.shape[:axis], v.shape[axis + 1 :]) for v in views}) > 1:
            raise ValueError(f"shapes {[view.shape for view in views]} do not meet on axis {axis}")
        shape = list(views[0].shape)
        shape[axis] = sum(view.shape[axis] for view in views)
        y, start = self.new(shape, max(views, key=lambda view: view.shape[axis]).order), 0
        for view in views:
            self._add(Map(y.sliced(axis, range(start, start + view.shape[axis])), view))
            start += view.shape[axis]
        return y

    def pad(self, x: View, pads: Sequence[tuple[int, int]], value: float) -> View:
        """Surrounds `x` with a constant. Negative amounts crop."""
        for axis, (before, after) in enumerate(pads):
            kept = range(max(-before, 0), x.shape[axis] - max(-after, 0))
            if kept.stop < kept.start:
                raise ValueError(f"{(before, after)} crops more than there is of {x.shape}")
            x = x.sliced(axis, kept)
        pads = [(max(before, 0), max(after, 0)) for before, after in pads]
        if not any(map(any, pads)):
            return x
        y = inner = self.new([sum(pad, length) for pad, length in zip(pads, x.shape)], x.order)
        for axis, (before, _) in enumerate(pads):
            end = before + x.shape[axis]
            for border in range(before), range(end, y.shape[axis]):
                strip = inner.sliced(axis, border)
                self._add(Map(strip, _view(np.array(value)).broadcast(strip.shape)))
            inner = inner.sliced(axis, range(before, end))
        self._add(Map(inner, x))
        return y

    def convolve(
        self, x: View, weights: np.ndarray, groups: int, windows: Sequence[Window1D]
    ) -> View:
        """Adds a convolution over one or two axes."""
        if len(x.shape) != weights.ndim or not 0 < x.shape[1] == weights.shape[1] * groups:
            raise ValueError(f"shape {x.shape} does not suit weights {weights.shape}")
        if not len(weights) or len(weights) % groups:
            raise ValueError(f"{groups} groups do not divide {len(weights)} filters")
        lengths = [window.outputs(length) for window, length in zip(windows, x.shape[2:])]
        y = self._images((x.shape[0], len(weights), *lengths))
        filters = weights if weights.ndim == 4 else weights[..., None]
        return self._add(Convolution(y, self._inner(x, 1), 1, filters, groups, _pair(windows)))

    def dense(self, x: View, weights: np.ndarray) -> View:
        """Adds x @ weights.T, for a matrix of weights."""
        if x.shape[-1:] != weights.shape[1:] or not weights.size:
            raise ValueError(f"shape {x.shape} does not suit weights of {weights.shape[1]} inputs")
        rows = x if len(x.shape) > 1 else self.reshape(x, (1, x.size))
        axis, y = len(rows.shape) - 1, self.new((*rows.shape[:-1], len(weights)))
        filters = weights[..., None, None]
        self._add(Convolution(y, self._inner(rows, axis), axis, filters, 1, _pair([])))
        return self.reshape(y, (*x.shape[:-1], len(weights)))

    def pool(self, kind: str, x: View, windows: Sequence[Window1D], lengths: Sequence[int]) -> View:
        """Adds pooling over one or two axes, with `lengths` outputs along them."""
        if not x.size:
            raise ValueError(f"shape {x.shape} is empty")
        y = self._images((*x.shape[:2], *lengths))
        source, target = as_images(self._inner(x, 1), 1), as_images(y, 1)
        assert source and target
        self._add(Pool(target, source, kind, _pair(windows)))
        return y

    def reduce(self, kind: str, x: View, axes: Sequence[int]) -> View:
        """Adds a sum, mean or maximum over some axes, which stay with length 1."""
        if not x.size:
            raise ValueError(f"shape {x.shape} is empty")
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        lead = kept[:1] if 0 in kept else []
        inner = [axis for axis in kept[len(lead) :] if x.steps[axis] == 1 < x.shape[axis]][:1]
        middle = [axis for axis in kept if axis not in lead + inner]
        order = [*lead, *inner, *middle, *axes]
        sizes = [math.prod(x.shape[axis] for axis in each) for each in (lead, inner, middle, axes)]
        table = self.reshape(x.transposed(order), sizes)
        y = self.pool(kind, table, (Window1D(), Window1D(sizes[3])), (sizes[2], 1))
        y = self.reshape(y, [1 if axis in axes else x.shape[axis] for axis in order])
        return y.transposed(np.argsort(order).tolist())

    def mean_across_channels(self, x: View, window: Window1D) -> View:
        """Each channel's mean over its neighbours, counting those past the ends as zeros."""
        if len(x.shape) < 2 or not x.size:
            raise ValueError(f"shape {x.shape} has no channels, or is empty")
        images, channels, *rest = x.shape
        pads = [(0, 0), (window.before, window.after), (0, 0)]
        padded = self.pad(
            self.reshape(self._inner(x, 1), (images, channels, math.prod(rest))), pads, 0
        )
        padded = self._inner(padded, 1)
        # A window's taps are one channel apart, so a vector still holds neighbouring channels.
        shape, steps = (images, channels, padded.shape[2], window.taps), (*padded.steps, 1)
        overlapping = View(padded.buffer, shape, steps, padded.start)
        y = self.pool("mean", overlapping, (Window1D(), Window1D(window.taps)), (shape[2], 1))
        return self.reshape(y, x.shape)

    def _value(self, shape: Sequence[int]) -> Value:
        size = math.prod(filter(None, shape))
        if size > MOST_ELEMENTS * self._samples or len(shape) > MOST_AXES:
            limit = f"a sample may have {MOST_ELEMENTS:,} elements, on {MOST_AXES} axes"
            raise ValueError(f"shape {tuple(shape)} is too large: {limit}")
        return Value(math.prod(shape))

    def _add(self, node: Node) -> View:
        if node.y.size:
            self.nodes.append(node)
        return node.y

    def _images(self, shape: Sequence[int]) -> View:
        if min(shape[2:]) < 1:
            raise ValueError("the window is larger than the padded image")
        return View.channels_last(self._value(shape), shape)

    def _inner(self, x: View, channel_axis: int) -> View:
        """Returns `x` with its channels innermost in memory, copying it if need be."""
        if as_images(x, channel_axis):
            return x
        others = (axis for axis in range(len(x.shape)) if axis != channel_axis)
        return self.copy(x, [*others, channel_axis])

    def _like(self, shape: Sequence[int], *operands: View) -> View:
        """Makes a value that is laid out as the first computed operand of that shape is."""
        computed = (x for x in operands if x.shape == shape and isinstance(x.buffer, Value))
        return self.new(shape, next((x.order for x in computed), None))


def _view(x: Operand) -> View:
    return x if isinstance(x, View) else View.dense(x, x.shape)


def _pair(windows: Sequence[Window1D]) -> Windows:
    down, across, *_ = *windows, Window1D(), Window1D()
    return down, across
