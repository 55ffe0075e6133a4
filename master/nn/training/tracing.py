"""What layers need to add their nodes to a graph: weights, and the state of a training step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...plan.views import Shape, View
from ..graph.builder import Graph
from ..graph.values import Value


class Training(NamedTuple):
    """What a pass needs in training, and not in inference."""

    batch: int  # the samples of all devices
    first_slot: int  # of this pass
    kept: Any  # the buffer that takes the next running weights
    key: Any  # of the step, for dropout
    is_whole_set: bool  # then its statistics replace the running ones


class TracedLayer(NamedTuple):
    """A layer as it was met in a trace."""

    name: str  # its place in the user's list, as "2" or, within a residual block, "2.0"
    layer: Any
    later: Sequence[Any]  # the layers that its results go on to, in order
    shape: Shape  # of a sample that it gives
    tensors: dict[str, View]  # its weights, with PyTorch's names and shapes


class LayerTracer:
    """Traces lists of layers, and lays their weights out in one vector.

    That has each layer's learnt weights in turn. From `running_start` on, it has the others.
    """

    def __init__(
        self, graph: Graph, weights: Value, running_start: int, training: Training | None = None
    ) -> None:
        self.graph, self.training, self._weights = graph, training, weights
        self.traced: list[TracedLayer] = []
        self.learnt_end, self.running_end = 0, running_start
        self.number = 0  # of the layer that is being traced, which no other has
        self._name, self._later = "", tuple[Any, ...]()
        self._tensors: dict[str, View] = {}
        self._numbers_taken = 0

    def trace(self, layers: Sequence[Any], x: View) -> View:
        """Traces layers one after another. A layer may call it for those within itself."""
        prefix, outer, first = self._name and f"{self._name}.", self._later, self._numbers_taken
        self._numbers_taken += len(layers)
        order = list(range(len(layers)))
        for n in order[1:]:  # activations never decrease, so they can wait for fewer elements
            if layers[order[n - 1]]._is_activation and layers[n]._takes_maximum:
                order[n - 1 : n + 1] = n, order[n - 1]
        for n in order:
            layer, name, later = layers[n], f"{prefix}{n}", (*layers[n + 1 :], *outer)
            tensors: dict[str, View] = {}
            self._name, self._later, self._tensors, self.number = name, later, tensors, first + n
            try:
                x = layer._trace(self, x)
            except ValueError as error:
                if self._name != name:  # a layer within it has been named
                    raise
                where = f"layer {name}, {layer}, cannot take samples of shape {x.shape[1:]}"
                raise ValueError(f"{where}: {error}") from None
            self.traced.append(TracedLayer(name, layer, later, x.shape[1:], tensors))
        self._name = prefix[:-1]
        return x

    def learnt(self, name: str, shape: Shape, order: Sequence[int] | None = None) -> View:
        """Gives the present layer weights to learn. `order` is their axes' in memory."""
        view = self._tensors[name] = View.dense(self._weights, shape, order)._replace(
            start=self.learnt_end
        )
        self.learnt_end += math.prod(shape)
        return view

    def running(self, name: str, length: int) -> View:
        """Gives the present layer a vector that it keeps up itself."""
        view = self._tensors[name] = View(self._weights, (length,), (1,), self.running_end)
        self.running_end += length
        return view
