"""The ONNX operators that work element by element, or reduce."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...ops.tensor.activations import RELU, Activation
from ...plan.views import View
from ..graph.builder import Graph, Operand
from .registry import axis_of, integers, operator, scalar

_ACTIVATIONS = {
    "Relu": RELU,
    "HardSwish": Activation("hard_swish", 1 / 6, 0.5),
    "HardSigmoid": Activation("hard_sigmoid", 0.2, 0.5),
    "LeakyRelu": Activation("leaky", 0.01),
    "Elu": Activation("elu", 1.0),
    "Abs": Activation("leaky", -1),
    **{name: Activation(name.lower()) for name in ("Sigmoid", "Tanh", "Softplus")},
    **{name: Activation(name.lower()) for name in ("Erf", "Exp", "Log", "Sqrt")},
}
_OPERATIONS = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "maximum"}


def _activate(
    usual: Activation, graph: Graph, x: View, *, alpha: Any = None, beta: Any = None
) -> View:
    alpha, beta = scalar("alpha", alpha, usual.alpha), scalar("beta", beta, usual.beta)
    return graph.activate(x, Activation(usual.name, alpha, beta))


def _combine(
    operation: str,
    graph: Graph,
    a: Operand,
    b: Operand,
    *,
    broadcast: int = 0,
    axis: int | None = None,
) -> View:
    if broadcast and axis is not None:  # before opset 7, b lines up with that axis of a
        b = _with_trailing_axes(graph, b, len(a.shape) - axis_of(axis, len(a.shape)))
    return graph.combine(operation, a, b)


def _reduce(
    kind: str,
    graph: Graph,
    x: View,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> View:
    rank = len(x.shape)
    reduced = sorted({axis_of(axis, rank) for axis in integers(axes)})
    if not reduced and noop_with_empty_axes:
        return x
    reduced = reduced or list(range(rank))
    y = graph.reduce(kind, x, reduced)
    kept = [n for axis, n in enumerate(y.shape) if keepdims or axis not in reduced]
    return graph.reshape(y, kept)


for _name, _activation in _ACTIVATIONS.items():
    operator(_name)(functools.partial(_activate, _activation))
for _name, _operation in _OPERATIONS.items():
    operator(_name)(functools.partial(_combine, _operation))
for _name, _kind in _REDUCTIONS.items():
    operator(_name, constants=[1])(functools.partial(_reduce, _kind))


@operator("Gelu", approximate=lambda kind: kind in ("none", "tanh"))
def gelu(graph: Graph, x: View, *, approximate: str = "none") -> View:
    if approximate == "none":
        return graph.activate(x, Activation("gelu", math.sqrt(0.5)))
    scale = math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    factor = graph.affine(graph.combine("multiply", x, x), 0.044715 * scale, scale)
    gate = graph.activate(graph.combine("multiply", x, factor), Activation("sigmoid"))
    return graph.combine("multiply", x, gate)


@operator("Clip", constants=(1, 2))
def clip(graph: Graph, x: View, min: Any = None, max: Any = None) -> View:
    low, high = scalar("min", min, -math.inf), scalar("max", max, math.inf)
    return graph.activate(x, Activation("clamp", low, high))


@operator("PRelu")
def prelu(graph: Graph, x: Operand, slope: Operand, *, opset: int) -> View:
    if opset < 7 and len(slope.shape) == 1:  # one for each channel
        slope = _with_trailing_axes(graph, slope, len(x.shape) - 1)
    return graph.combine("slope", x, slope)


@operator("Neg")
def negate(graph: Graph, x: View) -> View:
    return graph.affine(x, -1, 0)


@operator("Sum")
def sum_(graph: Graph, first: Operand, *others: Operand) -> Operand:
    return functools.reduce(functools.partial(graph.combine, "add"), others, first)


@operator("Softmax")
def softmax(graph: Graph, x: View, *, axis: int | None = None, opset: int) -> View:
    _, powers, axes = _exponentials(graph, x, axis, opset)
    return graph.combine("divide", powers, graph.reduce("sum", powers, axes))


@operator("LogSoftmax")
def log_softmax(graph: Graph, x: View, *, axis: int | None = None, opset: int) -> View:
    lowered, powers, axes = _exponentials(graph, x, axis, opset)
    # The maximum's power of 1 is summed apart, or the small ones would be rounded away.
    ones = graph.activate(lowered, Activation("hard_sigmoid", 1e30, 1))
    small = graph.reduce("sum", graph.combine("subtract", powers, ones), axes)
    excess = graph.combine("add", small, graph.affine(graph.reduce("sum", ones, axes), 1, -1))
    return graph.combine("subtract", lowered, graph.activate(excess, Activation("log1p")))


def _exponentials(
    graph: Graph, x: View, axis: int | None, opset: int
) -> tuple[View, View, list[int]]:
    """x less its maximum, the exponentials of that, and the axes that they are summed over."""
    rank = len(x.shape)
    if opset < 13:  # then it spans all later axes too
        axes = list(range(axis_of(1 if axis is None else axis, rank), rank))
    else:
        axes = [axis_of(-1 if axis is None else axis, rank)]
    lowered = graph.combine("subtract", x, graph.reduce("maximum", x, axes))
    powers = graph.activate(lowered, Activation("exp"))
    return lowered, powers, axes


def _with_trailing_axes(graph: Graph, x: Operand, rank: int) -> Operand:
    shape = (*x.shape, *[1] * (rank - len(x.shape)))
    return graph.reshape(x, shape) if isinstance(x, View) else x.reshape(shape)
