"""Merges nodes wherever one kernel can do the work of several."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...ops.tensor.activations import IDENTITY, Activation
from ...ops.tensor.expressions import Expression
from ...plan.views import View, reindexed
from .builder import Graph
from .nodes import Attention, BatchNormalize, Convolution, Map, MatrixProduct, Primitive, Reduce
from .patterns import Patterns, read_through, sole_writers
from .values import Constant, Value, contents

_MOST_TERMS, _MOST_VIEWS = 48, 8  # of one expression
_MOST_CURVES = 3  # each costs a build of the convolutions' programs


def fuse(graph: Graph, outputs: Sequence[View]) -> list[Primitive]:
    """Returns fewer nodes that write the same outputs and bound values."""
    fusion = _Fusion(graph, _needed(graph.nodes, outputs, Patterns(graph).fused), outputs)
    fusion.merge_maps()
    fusion.merge_curves()
    return _needed(list(fusion.nodes), outputs, lambda node: node)


def _needed(
    nodes: Sequence[Primitive], outputs: Sequence[View], replace: Callable[[Primitive], Primitive]
) -> list[Primitive]:
    wanted, kept = {view.buffer for view in outputs}, []
    for node in reversed(nodes):
        if any(view.buffer in wanted or view.buffer.bound for view in node.writes):
            kept.append(replace(node))
            wanted.update(view.buffer for view in kept[-1].reads)
    return kept[::-1]


class _Fusion:
    """Joins a node to the one that feeds it, if nothing else reads what passes between them.

    The joined node takes the place of the later one, where all its operands are ready.
    """

    def __init__(self, graph: Graph, nodes: list[Primitive], outputs: Sequence[View]) -> None:
        self._graph, self.nodes, self._makers = graph, dict.fromkeys(nodes), sole_writers(nodes)
        self._readers: dict[Value, set[Primitive | None]] = defaultdict(set)
        for view in outputs:
            self._readers[view.buffer].add(None)
        self._varies: dict[Value, bool] = {}
        for node in nodes:
            for view in node.reads:
                self._readers[view.buffer].add(node)
            varies = any(map(self._is_varying, node.reads))
            for view in node.writes:
                self._varies[view.buffer] = self._varies.get(view.buffer, False) or varies

    def _is_varying(self, view: View) -> bool:
        """Whether it depends on more than constants, so that each sample may have its own."""
        return self._varies.get(view.buffer, not isinstance(view.buffer, Constant))

    def merge_maps(self) -> None:
        nodes, self.nodes = self.nodes, {}
        for node in nodes:
            if not self._absorb(node, lambda activation: not activation.curve):
                inlined = self._inline(node)
                if inlined is node or not self._absorb(inlined, lambda each: not each.curve):
                    self.nodes[inlined] = None

    def merge_curves(self) -> None:
        """Lets convolutions apply the commonest functions that are not among the plain ones."""
        joins = (each for node in self.nodes for _, each in self._joins(node, lambda _: True))
        counts = Counter(getattr(each, "activation", None) for each in joins)
        chosen = {activation for activation, _ in counts.most_common(_MOST_CURVES)}
        nodes, self.nodes = self.nodes, {}
        for node in nodes:
            if not self._absorb(node, chosen.__contains__):
                self.nodes[node] = None

    def _private_makers(self, node: Primitive) -> Iterator[Primitive]:
        for value in dict.fromkeys(view.buffer for view in node.reads):
            if value in self._makers and self._readers[value] == {node}:
                yield self._makers[value]

    def _replace(self, maker: Primitive, reader: Primitive, joined: Primitive) -> None:
        del self.nodes[maker], self._makers[maker.y.buffer]
        for view in *maker.reads, *reader.reads:
            self._readers[view.buffer] -= {maker, reader}
        for view in joined.reads:
            self._readers[view.buffer].add(joined)
        if joined.y.buffer in self._makers:
            self._makers[joined.y.buffer] = joined

    def _inline(self, node: Primitive) -> Primitive:
        """Has a map or a reduction work out for itself the maps that feed it."""
        for maker in list(self._private_makers(node)):
            if isinstance(node, (Map, Reduce)) and (expression := _inlined(node, maker)):
                joined = dataclasses.replace(node, expression=expression)
                self._replace(maker, node, joined)
                node = joined
        return node

    def _absorb(self, node: Primitive, is_allowed: Callable[[Activation], bool]) -> bool:
        """Has the node that feeds a map do the map's work as it writes its results, if it can."""
        for maker, joined in self._joins(node, is_allowed):
            self._replace(maker, node, joined)
            self.nodes[joined] = None
            return True
        return False

    def _joins(
        self, node: Primitive, is_allowed: Callable[[Activation], bool]
    ) -> Iterator[tuple[Primitive, Primitive]]:
        for maker in self._private_makers(node) if isinstance(node, Map) else ():
            assert isinstance(node, Map)
            if isinstance(maker, Map) or not (found := _as_epilogue(node, maker)):
                continue
            if self._is_varying(maker.y) != self._is_varying(node.y):
                continue  # it would be worked out again for each sample
            y, expression = found
            moved = dataclasses.replace(maker, y=y)
            joined = moved if expression.operation == "variable" else None
            if isinstance(moved, (Convolution, BatchNormalize)) and moved.activation == IDENTITY:
                if isinstance(moved, Convolution) and not moved.residual:
                    joined = joined or self._linear(moved, expression)
                activation = None if joined else Activation.of_expression(expression)
                if activation and is_allowed(activation) and expression.dtype == self._graph.real:
                    joined = dataclasses.replace(moved, activation=activation)
            if joined and _can_write(maker, y):
                yield maker, joined

    def _linear(self, node: Convolution, expression: Expression) -> Convolution | None:
        """Takes in a residual, or folds a scale or shift of each channel into the weights."""
        operation, _, arguments, _ = expression
        if operation in ("add", "multiply") and arguments[1].operation == "variable":
            arguments = arguments[::-1]
        if len(arguments) != 2 or arguments[0].operation != "variable" or arguments[1].arguments:
            return None
        other, filters, constants = arguments[1], node.y.shape[1], self._graph.constants
        given = other.number
        if other.operation == "load":
            if other.leaf.distinct.size == other.leaf.distinct.shape[1]:
                given = contents(other.leaf.distinct)
            is_own = self._is_varying(other.leaf) and _can_write(node, other.leaf)
            if given is None and operation == "add" and is_own:
                return dataclasses.replace(node, residual=other.leaf)
        bias = np.zeros(filters) if node.bias is None else contents(node.bias)
        if given is None or bias is None:
            return None
        given = np.broadcast_to(np.ravel(given), filters).astype(float)
        if operation in ("add", "subtract"):
            shifted = bias + given if operation == "add" else bias - given
            return dataclasses.replace(node, bias=constants.dense(shifted))
        with np.errstate(divide="ignore"):
            factors = {"multiply": given, "divide": 1 / given}.get(operation)
        if factors is None or not isinstance(node.weights.buffer, Constant):
            return None
        if not (abs(factors) < 1e30).all():
            return None
        scaled = None if node.bias is None else constants.dense(bias * factors)
        return dataclasses.replace(
            node, weights=constants.scaled(node.weights, factors), bias=scaled
        )


def _inlined(node: Map | Reduce, maker: Primitive) -> Expression | None:
    """The node's expression with a map's in place of its loads, unless that would cost more."""
    if not isinstance(maker, Map):
        return None
    is_copy = not maker.expression.arguments

    def inline(part: Expression) -> Expression:
        view = part.leaf
        if view.buffer is not maker.y.buffer or not (is_copy or view.distinct.size == view.size):
            return part
        if not (inner := read_through(view, maker.y, maker.expression)):
            return part
        if isinstance(node, Reduce) or (is_copy and not node.expression.arguments):
            return inner
        # A transposition has a faster kernel of its own.
        is_turned = _transposes(node.y, view) or (is_copy and _transposes(view, inner.leaf))
        return part if is_turned else inner

    expression = node.expression.with_loads(inline)
    views = set(expression.views)
    is_small = expression.size <= _MOST_TERMS and len(views) <= _MOST_VIEWS
    is_complete = all(view.buffer is not maker.y.buffer for view in views)
    return expression if is_small and is_complete else None


def _transposes(y: View, x: object) -> bool:
    """Whether `x` is a view that has another innermost axis than `y`."""
    if not isinstance(x, View):
        return False
    ours, theirs = ([a for a in v.order if v.distinct.shape[a] > 1][-1:] for v in (y, x))
    return bool(ours and x.steps[ours[0]]) and ours != theirs


def _as_epilogue(node: Map, maker: Primitive) -> tuple[View, Expression] | None:
    """The map's result and expression, by the maker's indices and with its result as the variable.

    That needs the map to read each of the maker's results exactly once.
    """
    value = maker.y.buffer
    view, *others = {each for each in node.reads if each.buffer is value}
    is_whole = view.size == value.size and view.is_like(View.dense(value, view.shape, view.order))
    if others or not is_whole or maker.y.size != value.size or view.shape != node.y.shape:
        return None
    expression = node.expression.with_loads(
        lambda part: Expression("variable", part.dtype) if part.leaf == view else part
    )
    if view in expression.views:  # as a take's indices
        return None
    y, moved = reindexed(maker.y, view, node.y), read_through(maker.y, view, expression)
    return (y, moved) if y and moved else None


def _can_write(maker: Primitive, y: View) -> bool:
    """Whether the node's kernel can write to a view that is laid out as `y`."""
    if isinstance(maker, Convolution):
        if y.shape[0] == 1:  # its pixels must stay evenly spaced when there are more samples
            y = y._replace(shape=(2, *y.shape[1:]), steps=(y.buffer.size, *y.steps[1:]))
        return bool(y.pixel_step)
    is_same = y.is_like(maker.y) and y.buffer.size == y.size
    return is_same or isinstance(maker, (Attention, MatrixProduct, Reduce))
