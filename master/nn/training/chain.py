"""Layers with their shapes worked out, and their weights laid out in one vector."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...ops.tensor import maps
from ...ops.tensor.activations import IDENTITY, RELU, Activation
from ...ops.tensor.methods import MOVE_COST
from ...ops.training import gates
from ...plan.tasks import Scratch
from ...plan.views import Shape, View
from .layers import Batch, BatchNorm, Forward, Layer, MaxPool, Tensors, _Activating, _Product
from .tape import Place, Tape

_MOST_WEIGHTS = 2**30 - 1  # kernels index with int, and Adam keeps two moments of each


@dataclass(frozen=True)
class _Reorder(Layer):
    """Turns images to channels-last, or back."""

    to_channels_last: bool

    def _forward(self, tape: Tape, place: Place, x: Batch, activation: Activation) -> Forward:
        def copy(source: Batch, target: Any, to_channels_last: bool) -> Any:
            orders = [View.dense, View.channels_last][:: 1 if to_channels_last else -1]
            shape = tape.samples, *place.shape
            given = orders[0](source.buffer, shape)._replace(start=source.start)
            tape.add(maps.copy(tape.arch, orders[1](target, shape), given))
            return target

        y = copy(x, tape.result(place.shape, x.buffer), self.to_channels_last)
        return Batch(y), lambda dy: copy(
            Batch(dy), tape.delta(place.shape, dy), not self.to_channels_last
        )


class LayerPass(NamedTuple):
    """A layer's pass over the samples, with the activation that it applies to its results."""

    layer: Layer
    place: Place
    activation: Activation = IDENTITY


Link = LayerPass  # its name in the first release's pickles


@dataclass(frozen=True)
class Chain:
    """A list of layers for a given input shape.

    All the weights lie in one vector: each layer's learnt weights in turn, and then the running
    ones, such as a batch norm's statistics.
    """

    layers: tuple[Layer, ...]
    input_shape: Shape
    dtype: np.dtype[Any]

    def __post_init__(self) -> None:
        if not self.learnt_size:
            raise ValueError("the network has no weights: it needs a Dense or Conv layer")
        if self.size > _MOST_WEIGHTS:
            raise ValueError(f"the network has {self.size} weights; the most is {_MOST_WEIGHTS}")

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        """The shape that each layer takes, and then the one that the last gives."""
        shapes = [self.input_shape]
        for number, layer in enumerate(self.layers):
            try:
                shapes.append(layer._output_shape(shapes[-1]))
            except ValueError as error:
                where = f"layer {number}, {layer}, cannot take samples of shape {shapes[-1]}"
                raise ValueError(f"{where}: {error}") from None
        return shapes

    @functools.cached_property
    def _edges(self) -> tuple[list[int], list[int]]:
        """Where each layer's learnt weights start, and its running ones, and where the last end."""
        sizes = [layer._sizes(shape) for layer, shape in zip(self.layers, self.shapes)]
        learnt = list(itertools.accumulate((size for size, _ in sizes), initial=0))
        running = list(itertools.accumulate((size for _, size in sizes), initial=learnt[-1]))
        return learnt, running

    @property
    def learnt_size(self) -> int:
        return self._edges[0][-1]

    @property
    def size(self) -> int:
        return self._edges[1][-1]

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape)

    @property
    def output_size(self) -> int:
        return math.prod(self.shapes[-1])

    @functools.cached_property
    def learnt(self) -> dict[int, range]:
        """Where each layer's learnt weights lie in the vector, by the layer's number."""
        edges = self._edges[0]
        return {n: range(*ends) for n, ends in enumerate(zip(edges, edges[1:])) if range(*ends)}

    @functools.cached_property
    def penalised(self) -> list[range]:
        """The weights that an L2 penalty applies to: those of products, without their biases."""
        return [
            part[: -self.shapes[n + 1][0]]
            for n, part in self.learnt.items()
            if isinstance(self.layers[n], _Product)
        ]

    @property
    def norms(self) -> int:
        return sum(isinstance(layer, BatchNorm) for layer in self.layers)

    @functools.cached_property
    def working_size(self) -> int:
        """About how many elements a sample needs in training."""
        sizes = [math.prod(each.place.shape) for each in self.passes]
        return sum(sizes) + 2 * max([*sizes[1:], self.output_size]) + self.output_size

    @functools.cached_property
    def work(self) -> int:
        """The cost of a sample's forward pass, in floating-point operations or their like."""
        return sum(
            each.layer._work(each.place.shape) + 2 * MOVE_COST * math.prod(each.place.shape)
            for each in self.passes
        )

    @functools.cached_property
    def passes(self) -> list[LayerPass]:
        """The passes to make, each with the activation that follows it if it can apply that."""
        learnt, running = self._edges
        numbers = list(range(len(self.layers)))
        for n in numbers[1:]:  # activations never decrease, so they can wait for fewer elements
            before, after = (self.layers[number] for number in numbers[n - 1 : n + 1])
            if isinstance(before, _Activating) and isinstance(after, MaxPool):
                numbers[n - 1 : n + 1] = numbers[n], numbers[n - 1]
        passes: list[LayerPass] = []
        shape, channels_last = self.input_shape, False

        def lay_out(wanted: bool | None, place: Place) -> bool:
            if wanted in (None, channels_last):
                return channels_last
            if len(shape) == 3 and shape[0] not in (1, math.prod(shape)):
                passes.append(LayerPass(_Reorder(bool(wanted)), place))
            return bool(wanted)

        for n in numbers:
            layer, place = self.layers[n], Place(n, shape, learnt[n], running[n], learnt[n] > 0)
            place = place._replace(idle_biases=self._idle_biases(n))
            channels_last = lay_out(layer._channels_last, place)
            if not isinstance(layer, _Activating):
                passes.append(LayerPass(layer, place))
            elif passes and passes[-1].layer._activates and passes[-1].activation == IDENTITY:
                passes[-1] = passes[-1]._replace(activation=layer._activation)
            else:
                passes.append(LayerPass(layer, place, layer._activation))
            shape = layer._output_shape(shape)
        lay_out(False, Place(len(numbers), shape, learnt[-1], running[-1], True))
        return passes

    def _idle_biases(self, number: int) -> range:
        later = (layer for layer in self.layers[number + 1 :] if not layer._keeps_shifts)
        size = len(self.learnt.get(number, ())) * isinstance(next(later, None), BatchNorm)
        return range(size)[-self.shapes[number + 1][0] :]

    def forward(self, tape: Tape, x: Batch, target: Any = None) -> tuple[Batch, Any]:
        """Writes the forward pass on the tape.

        Returns the result, which may be in `target`, and a function that writes the backward pass.
        """
        passed = []
        for each in self.passes:
            tape.direct_result_to(target if each is self.passes[-1] else None)
            x, backward = each.layer._forward(tape, each.place, x, each.activation)
            passed.append((each, x, backward))

        def pass_back(dy: Scratch) -> None:
            for (layer, place, activation), y, backward in reversed(passed):
                if activation != IDENTITY:
                    result = tape.images(y.buffer, (math.prod(layer._output_shape(place.shape)),))
                    tape.add(gates.pass_back(tape.arch, activation, dy, result))
                dy = backward(dy)
                if not place.passes_back:
                    return

        return x, pass_back

    def tensors(self, weights: np.ndarray) -> Tensors:
        """Splits a vector into named views.

        A vector of only the learnt weights gives only those.
        """
        (learnt, running), found = self._edges, {}
        for n, (layer, shape) in enumerate(zip(self.layers, self.shapes)):
            parts = weights[learnt[n] : learnt[n + 1]], weights[running[n] : running[n + 1]]
            tensors = layer._tensors(shape, *parts)
            found.update({f"{n}.{name}": view for name, view in tensors.items() if view.size})
        return found

    def vector(self, tensors: Mapping[str, Any], size: int) -> np.ndarray:
        """Joins named tensors into a vector, checking their shapes.

        It is the reverse of `tensors`.
        """
        # Shapes are checked on views of one element, before any memory is taken.
        for name, view in self.tensors(np.broadcast_to(False, size)).items():
            if name not in tensors:
                raise ValueError(f"the weights lack {name!r}")
            if (shape := np.asarray(tensors[name]).shape) != view.shape:
                raise ValueError(f"{name!r} must have shape {view.shape}, not {shape}")
        weights = np.empty(size, self.dtype)
        for name, view in self.tensors(weights).items():
            view[...] = np.asarray(tensors[name])
        return weights

    def initial_weights(self, random: np.random.RandomState) -> np.ndarray:
        """Draws uniform weights, in He's range before a ReLU and otherwise in Glorot's."""
        weights = np.zeros(self.size, self.dtype)
        for name, view in self.tensors(weights).items():
            if view.ndim > 1:
                later = self.layers[int(name.partition(".")[0]) + 1 :]
                nearest = next((x for x in later if isinstance(x, (_Activating, _Product))), None)
                fan_in, fan_out = view.size // len(view), view.size // view.shape[1]
                is_he = isinstance(nearest, _Activating) and nearest._activation == RELU
                bound = math.sqrt(6 / (fan_in if is_he else fan_in + fan_out))
                view[...] = random.uniform(-bound, bound, view.shape)
            elif name.endswith((".weight", ".running_var")):
                view[...] = 1
        return weights
