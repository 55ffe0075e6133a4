"""Layers with their shapes worked out, and their weights laid out in one vector."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...plan.views import Shape, View
from ..graph.builder import Graph
from ..graph.fusion import fuse
from ..graph.network import Network
from ..graph.nodes import Primitive
from ..graph.values import Constants, Value
from ..moved import Discarded
from .layers import BatchNorm, Layer, ReLU, Tensors
from .tracing import LayerTracer, TracedLayer, Training

_MOST_WEIGHTS = 2**30 - 1  # kernels index with int, and Adam keeps two moments of each

Link = LayerPass = _Reorder = Discarded  # older pickles hold these beside a chain's fields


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

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.__dataclass_fields__})

    def trace(
        self, graph: Graph, x: View, weights: Value, training: Training | None = None
    ) -> View:
        """Adds the forward pass to a graph. Returns the results, dense and in C order."""
        y = LayerTracer(graph, weights, self.learnt_size, training).trace(self.layers, x)
        return graph.arranged(y)

    def network(self, weights: Any) -> Network:
        """The forward pass for any number of samples, with its weights in that buffer."""
        graph = Graph(Constants(self.dtype), 2)
        x = graph.new((2, *self.input_shape))
        return Network(graph, [x], [self.trace(graph, x, Value(self.size, self.dtype, weights))])

    @functools.cached_property
    def _one_sample(self) -> tuple[LayerTracer, View]:
        """A trace of one sample, and its result."""

        def trace(running_start: int) -> tuple[LayerTracer, View]:
            graph = Graph(Constants(self.dtype))
            tracer = LayerTracer(graph, Value(0, self.dtype), running_start)
            return tracer, tracer.trace(self.layers, graph.new((1, *self.input_shape)))

        return trace(trace(0)[0].learnt_end)

    @property
    def traced(self) -> list[TracedLayer]:
        """Every layer, with those within a residual block before the block itself."""
        return self._one_sample[0].traced

    @functools.cached_property
    def nodes(self) -> list[Primitive]:
        """The forward pass of one sample, fused."""
        tracer, y = self._one_sample
        return fuse(tracer.graph, [y])

    @property
    def learnt_size(self) -> int:
        return self._one_sample[0].learnt_end

    @property
    def size(self) -> int:
        return self._one_sample[0].running_end

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape)

    @property
    def output_shape(self) -> Shape:
        return self._one_sample[1].shape[1:]

    @property
    def output_size(self) -> int:
        return math.prod(self.output_shape)

    @functools.cached_property
    def learnt(self) -> list[range]:
        """Where each layer's learnt weights lie in the vector."""
        return [range(_span(x, "weight").start, _span(x, "bias").stop) for x in self._learning]

    @functools.cached_property
    def penalised(self) -> list[range]:
        """The weights that an L2 penalty applies to: those of products, without their biases."""
        return [_span(each, "weight") for each in self._learning if each.layer._is_product]

    @functools.cached_property
    def idle_biases(self) -> list[range]:
        """The biases that a later batch norm cancels."""
        return [
            _span(each, "bias")
            for each in self._learning
            if isinstance(next((x for x in each.later if not x._keeps_shifts), None), BatchNorm)
        ]

    @functools.cached_property
    def norms(self) -> int:
        return sum(isinstance(each.layer, BatchNorm) for each in self.traced)

    @functools.cached_property
    def working_size(self) -> int:
        """About how many elements a sample needs in training."""
        sizes = [node.y.size for node in self.nodes]
        return self.input_size + sum(sizes) + 2 * max(sizes)

    @functools.cached_property
    def work(self) -> float:
        """The cost of a sample's forward pass, in floating-point operations or their like."""
        return sum(node.work for node in self.nodes)

    @property
    def _learning(self) -> list[TracedLayer]:
        return [each for each in self.traced if each.tensors]

    def tensors(self, weights: np.ndarray) -> Tensors:
        """Splits a vector into named views.

        A vector of only the learnt weights gives only those.
        """
        assert len(weights) in (self.learnt_size, self.size)
        return {
            f"{each.name}.{name}": view.of_array(weights)
            for each in self._learning
            for name, view in each.tensors.items()
            if view.start < len(weights)
        }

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
        for each in self._learning:
            for name, place in each.tensors.items():
                view = place.of_array(weights)
                if view.ndim > 1:
                    nearest = next(
                        (x for x in each.later if x._is_activation or x._is_product), None
                    )
                    fan_in, fan_out = view.size // len(view), view.size // view.shape[1]
                    bound = math.sqrt(
                        6 / (fan_in if isinstance(nearest, ReLU) else fan_in + fan_out)
                    )
                    view[...] = random.uniform(-bound, bound, view.shape)
                elif name in ("weight", "running_var"):
                    view[...] = 1
        return weights


def _span(layer: TracedLayer, name: str) -> range:
    view = layer.tensors[name]
    return range(view.start, view.start + view.size)
