"""Adds a graph's backward pass to it, by a rule for each kind of node.

A value's gradient has the value's layout, so a view of one is also a view of the other.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...plan.views import View
from . import nodes
from .builder import Graph
from .values import Value

# How each operation passes a gradient back to its first argument, given its result `y`.
_SLOPES: dict[str, Callable[..., View]] = {
    "add": lambda apply, dy, y, *_: dy,
    "load": lambda apply, dy, y: dy,
    "clamp": lambda apply, dy, y, low, high: apply(
        "where", apply("and", apply("less", low, y), apply("less", y, high)), dy, 0
    ),
    "sigmoid": lambda apply, dy, y: apply(
        "multiply", dy, apply("multiply", y, apply("subtract", 1, y))
    ),
    "tanh": lambda apply, dy, y: apply(
        "multiply", dy, apply("subtract", 1, apply("multiply", y, y))
    ),
}


class WeightGradients(NamedTuple):
    """Where the gradients of the weights go."""

    weights: Value
    place_of: Callable[[View], View]  # takes a view of the weights
    accumulate: bool
    zeros: Any  # a buffer of two integers


def differentiate(graph: Graph, y: View, dy: View, results: WeightGradients) -> None:
    """Adds the nodes that pass `dy`, the gradient of `y`, back to the weights.

    The graph must not be fused yet, and its nodes must read whole values.
    """
    forward, learning = [], {results.weights}
    for node in graph.nodes:
        if any(view.buffer in learning for view in node.reads):
            learning.add(node.y.buffer)
            forward.append(node)
    backward = _Backward(graph, learning, results)
    backward.add_to(y, dy)
    for node in reversed(forward):
        if gradient := backward.gradients.get(node.y.buffer):
            backward.pass_back(node, node.y._replace(buffer=gradient))


class _Backward:
    """The gradients that are known so far. Only values in `learning` depend on the weights."""

    def __init__(self, graph: Graph, learning: set[Value], results: WeightGradients) -> None:
        self._graph, self._learning, self._results = graph, learning, results
        self.gradients: dict[Value, Value] = {}

    def add_to(self, x: View, dx: View) -> None:
        """Adds to the gradient of a view."""
        if (value := x.buffer) in self._learning:
            assert x.distinct.size == value.size
            if earlier := self.gradients.get(value):
                dx = self._graph.apply("add", x._replace(buffer=earlier), dx)
            self.gradients[value] = (
                dx if dx.is_like(x) else self._graph.assign(_like(x), dx)
            ).buffer

    @functools.singledispatchmethod
    def pass_back(self, node: nodes.Primitive, dy: View) -> None:
        raise NotImplementedError(f"{type(node).__name__} has no gradient")

    @pass_back.register
    def _map(self, node: nodes.Map, dy: View) -> None:
        operation, _, arguments, _ = node.expression
        numbers = [each.number for each in arguments[1:]]
        dx = _SLOPES[operation](self._graph.apply, dy, node.y, *numbers)
        for x in node.reads:
            self.add_to(x, dx)

    @pass_back.register
    def _convolution(self, node: nodes.Convolution, dy: View) -> None:
        _, place_of, accumulate, zeros = self._results
        given = node.groups, node.windows
        self._graph.add(
            nodes.FilterGradient(place_of(node.weights), node.x, dy, *given, accumulate, zeros)
        )
        if node.x.buffer in self._learning:
            dx = self._graph.convolve_transposed(dy, node.weights, *given, node.x.shape[2:])
            self.add_to(node.x, dx)

    @pass_back.register
    def _pool(self, node: nodes.Pool, dy: View) -> None:
        if node.kind == "maximum":
            node.winners = _like(node.y)
        dx = self._graph.new_images(node.x.shape)
        self.add_to(node.x, self._graph.add(nodes.PoolGradient(dx, dy, node.winners, node.windows)))

    @pass_back.register
    def _batch_normalize(self, node: nodes.BatchNormalize, dy: View) -> None:
        assert node.batch
        _, place_of, accumulate, _ = self._results
        dx = _like(node.y) if node.x.buffer in self._learning else None
        rows = node.x.shape[0] // self._graph.samples * node.batch.samples
        given = node.x, dy, node.factors, rows, accumulate, node.weights.start
        self._graph.add(nodes.BatchNormGradient(place_of(node.weights), dx, *given))
        if dx:
            self.add_to(node.x, dx)

    @pass_back.register
    def _random_drop(self, node: nodes.RandomDrop, dy: View) -> None:
        self.add_to(node.x, self._graph.add(dataclasses.replace(node, y=_like(dy), x=dy)))


def _like(view: View) -> View:
    return view._replace(buffer=Value(view.buffer.size, view.buffer.dtype))
