"""Finds attention and layer normalisation among a graph's nodes, however a file spells them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...ops.tensor.expressions import Expression, applied, load, scalar
from ...plan.views import View, merged_axes, reindexed
from .builder import Graph
from .nodes import Attention, LayerNormalize, Map, MatrixProduct, Primitive, Reduce
from .values import Constant, Value

# A pattern is a name, which stands for the same expression wherever it appears, or else an
# operation and the patterns of its arguments. Reductions are along the last axis.
_CENTRED = "subtract", "x", ("reduce mean", "x")
_VARIANCE = "reduce mean", ("multiply", "centred", "centred")
_NORMAL = "divide", "centred", ("sqrt", ("add", _VARIANCE, "epsilon"))
_LAYER_NORMS = (
    ("add", ("multiply", _NORMAL, "scale"), "shift"),
    ("multiply", _NORMAL, "scale"),
    _NORMAL,
)
_WITHOUT_NAN = "where", ("not_equal", "p", "p"), "zero", "p"
_WITHOUT_MASKED_ROWS = "where", ("equal", ("reduce maximum", "mask"), "lowest"), "zero", "p"
_SOFTMAX = "divide", "powers", ("reduce sum", "powers")
_POWERS = "exp", ("subtract", "score", ("reduce maximum", "score"))
_COMMUTING = "add", "multiply"
_MOST_SCORE_NODES = 16

Found = dict[str, Expression]


def sole_writers(nodes: Sequence[Primitive]) -> dict[Value, Primitive]:
    """The node that writes each value in scratch memory, for those that only one writes."""
    counts = Counter(view.buffer for node in nodes for view in node.writes)
    makers = ((node.y.buffer, node) for node in nodes)
    return {value: node for value, node in makers if counts[value] == 1 and not value.bound}


def read_through(wanted: View, known: View, expression: Expression) -> Expression | None:
    """Gives an expression over the view `known` the indices by which `wanted` reaches it."""
    views = {view: reindexed(wanted, known, view) for view in expression.views}
    return None if None in views.values() else expression.with_views(views.get)


class Patterns:
    """Matches patterns, looking back through the maps and reductions that made each value."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._makers = graph, sole_writers(graph.nodes)

    def fused(self, node: Primitive) -> Primitive:
        """Returns one node that does the work of this one and of some before it, or else itself."""
        if isinstance(node, Map):
            return next(self._layer_norms(node), node)
        if isinstance(node, MatrixProduct):
            # Exporters may merge the axes of samples and heads, which a mask tells apart.
            first, *rest = node.y.shape
            samples = math.gcd(self._graph.samples, first) if len(rest) > 1 else 1
            if (found := self._attention(node)) or samples == 1:
                return found or node
            lengths = samples, first // samples
            parted = node.with_views(lambda x, _: x.reshaped((*lengths, *x.shape[1:])) or x)
            return self._attention(parted) or node
        return node

    def _layer_norms(self, node: Map) -> Iterator[LayerNormalize]:
        if not node.y.shape or node.expression.dtype != self._graph.real:
            return
        for found in (
            each for form in _LAYER_NORMS for each in self._match(form, node.expression, {})
        ):
            for both in self._match(_CENTRED, found["centred"], found):
                x, epsilon = both["x"], both["epsilon"].number
                factors = [
                    self._along_rows(node.y, both.get(name), name) for name in ("scale", "shift")
                ]
                rows = _as_rows(node.y, x.leaf) if x.operation == "load" else None
                if rows and epsilon is not None and factors[0] and factors[1]:
                    yield LayerNormalize(*rows, factors[0], factors[1], float(epsilon))

    def _along_rows(self, y: View, given: Expression | None, name: str) -> View | None:
        """A scale or shift as a dense vector, if it is the same for all rows."""
        if not given or given.operation == "scalar":
            number = given.number if given else float(name == "scale")
            return self._graph.constants.dense(np.full(y.shape[-1], number))
        if given.operation != "load" or math.prod(given.leaf.distinct.shape[:-1]) > 1:
            return None
        vector = View(given.leaf.buffer, y.shape[-1:], given.leaf.steps[-1:], given.leaf.start)
        if isinstance(vector.buffer, Constant):
            return self._graph.arranged(vector)
        return vector if vector.steps == (1,) and math.prod(y.shape[:-1]) > 1 else None

    def _attention(self, node: MatrixProduct) -> Attention | None:
        real = self._graph.real
        chances = load(node.a, real)
        guarded = next(self._guards(chances), None)
        chances, zeroes_nan = guarded or chances, bool(guarded)
        if not (scores := next(self._scores(chances), None)):
            return None
        products: dict[View, tuple[View, View]] = {}
        budget = iter(range(_MOST_SCORE_NODES))

        def grown(part: Expression) -> Expression:
            """Takes in whatever would need memory for each pair of a query and a key."""
            view = part.leaf
            if view.distinct.shape[-2:] != view.shape[-2:] or next(budget, None) is None:
                return part
            if not products and (factors := self._factors(view)):
                products[view] = factors
            if view in products:
                return Expression("variable", real)
            inner = self._mapped(part)
            return inner.with_loads(grown) if inner else part

        score = scores.with_loads(grown)
        if not products:
            return None
        ((a, b),) = products.values()
        (q, q_scale), (k, k_scale) = self._unscaled(a), self._unscaled(b)
        if (scale := q_scale * k_scale) != 1:
            score = score.with_variable(
                applied("multiply", Expression("variable", real), scalar(scale, real))
            )
        rank = len(k.shape)
        k = k.transposed([*range(rank - 2), rank - 1, rank - 2])
        v = self._original(load(node.b, real))
        return Attention(
            node.y, q, k, v.leaf if v.operation == "load" else node.b, score, zeroes_nan
        )

    def _guards(self, chances: Expression) -> Iterator[Expression]:
        """The softmax within, if zeros replace the NaNs of its rows that have every key masked."""
        for found in self._match(_WITHOUT_NAN, chances, {}):
            if found["zero"].number == 0:
                yield found["p"]
        for found in self._match(_WITHOUT_MASKED_ROWS, chances, {}):
            if (found["zero"].number, found["lowest"].number) == (0, -math.inf):
                pattern = "add", "product", "mask"
                if any(
                    True for x in self._scores(found["p"]) for _ in self._match(pattern, x, found)
                ):
                    yield found["p"]

    def _scores(self, chances: Expression) -> Iterator[Expression]:
        """What they are the softmax of, if anything."""
        for found in self._match(_SOFTMAX, chances, {}):
            yield from (each["score"] for each in self._match(_POWERS, found["powers"], found))

    def _factors(self, view: View) -> tuple[View, View] | None:
        """The two stacks whose product a view reads, if it reads whole matrices of one."""
        maker = self._makers.get(view.buffer)
        if not isinstance(maker, MatrixProduct) or not _last(view, 2).is_like(_last(maker.y, 2)):
            return None
        a, b = (reindexed(_without(view, 2), _without(maker.y, 2), x) for x in (maker.a, maker.b))
        return (a, b) if a and b else None

    def _unscaled(self, view: View) -> tuple[View, float]:
        """Looks back through copies and constant factors. Also returns the factor."""
        x, scale = load(view, self._graph.real), 1.0
        while found := next(
            (f for f in self._match(("multiply", "x", "by"), x, {}) if _is_scaling(f)), None
        ):
            x, scale = found["x"], scale * float(found["by"].number)
        original = self._original(x)
        return original.leaf if original.operation == "load" else x.leaf, scale

    def _match(self, pattern: Any, given: Expression, found: Found) -> Iterator[Found]:
        """Yields each way in which the names can be chosen, beside those that are `found`."""
        if isinstance(pattern, str):
            if pattern not in found:
                yield {**found, pattern: given}
            elif _are_same(self._original(found[pattern]), self._original(given)):
                yield found
            return
        operation, *patterns = pattern
        given = self._original(given)
        given = self._mapped(given) or self._reduced(given) or given
        if given.operation == operation:
            for arguments in [given.arguments, given.arguments[::-1]][
                : 1 + (operation in _COMMUTING)
            ]:
                ways = [found]
                for part, argument in zip(patterns, arguments):
                    ways = [way for each in ways for way in self._match(part, argument, each)]
                yield from ways

    def _original(self, given: Expression) -> Expression:
        """Looks back through copies."""
        while (inner := self._mapped(given)) and not inner.arguments:
            given = inner
        return given

    def _mapped(self, given: Expression) -> Expression | None:
        """The expression that made what a load reads."""
        maker = self._makers.get(given.leaf.buffer) if given.operation == "load" else None
        return (
            read_through(given.leaf, maker.y, maker.expression) if isinstance(maker, Map) else None
        )

    def _reduced(self, given: Expression) -> Expression | None:
        """The reduction that made what a load reads, if that is repeated along the same axis."""
        maker = self._makers.get(given.leaf.buffer) if given.operation == "load" else None
        if not isinstance(maker, Reduce) or given.leaf.shape[-1:] != (maker.length,):
            return None
        if given.leaf.distinct.shape[-1] > 1:
            return None
        inner = read_through(_without(given.leaf, 1), _without(maker.y, 1), maker.expression)
        return inner and Expression(f"reduce {maker.kind}", given.dtype, (inner,))


def _is_scaling(found: Found) -> bool:
    return found["x"].operation == "load" and found["by"].operation == "scalar"


def _are_same(a: Expression, b: Expression) -> bool:
    if a.operation == b.operation == "load":
        return a.leaf.buffer is b.leaf.buffer and bool(a.leaf.is_like(b.leaf))
    return a == b


def _without(view: View, count: int) -> View:
    """The view at index 0 of its last axes."""
    return View(view.buffer, view.shape[:-count], view.steps[:-count], view.start)


def _last(view: View, count: int) -> View:
    return View(None, view.shape[-count:], view.steps[-count:])


def _as_rows(y: View, x: View) -> tuple[View, View] | None:
    """Views both as matrices whose rows are dense runs of their last axis, if steps can."""
    order = [axis for axis in y.order if axis < len(y.shape) - 1]
    steps = [[view.steps[axis] for axis in order] for view in (y, x)]
    outer = merged_axes([y.shape[axis] for axis in order], steps) or [(1, (0, 0))]
    if len(outer) > 1 or (y.steps[-1], x.steps[-1]) != (1, 1):
        return None
    ((rows, (y_step, x_step)),), length = outer, y.shape[-1]
    return View(y.buffer, (rows, length), (y_step, 1), y.start), View(
        x.buffer, (rows, length), (x_step, 1), x.start
    )
