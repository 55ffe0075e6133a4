"""The ONNX operators that work element by element."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ...plan.views import View
from ..graph.builder import Graph, dtype_of
from ..graph.values import contents
from .registry import among, axis_of, operator

# Of real numbers, with the attributes that each takes and their defaults.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    **{name: (name.lower(),) for name in ("Sigmoid", "Tanh", "Softplus", "Erf", "Exp", "Log")},
    **{name: (name.lower(),) for name in ("Sqrt", "Floor", "Ceil", "Sin", "Cos")},
    "Round": ("rint",),
    "LeakyRelu": ("leaky", 0.01),
    "Elu": ("elu", 1.0),
    "HardSigmoid": ("hard_sigmoid", 0.2, 0.5),
    "HardSwish": ("hard_swish", 1 / 6, 0.5),
}
_OF_ONE = {"Neg": "negative", "Abs": "absolute", "Sign": "sign"}
_OF_TWO = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"},
    **{"Equal": "equal", "Less": "less", "LessOrEqual": "less_equal"},
    **{"Greater": "greater", "GreaterOrEqual": "greater_equal"},
    **{prefix + name: name.lower() for prefix in ("", "Bitwise") for name in ("And", "Or", "Xor")},
}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_OF_MANY = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _function(
    usual: tuple[Any, ...], graph: Graph, x: View, *, alpha: Any = None, beta: Any = None
) -> View:
    name, *defaults = usual
    constants = [
        default if given is None else given for default, given in zip(defaults, (alpha, beta))
    ]
    return graph.apply(name, graph.cast(x, float), *constants)


def _of_one(operation: str, graph: Graph, x: View) -> View:
    return graph.apply(operation, x)


def _of_two(
    operation: str, graph: Graph, a: View, b: View, *, broadcast: int = 0, axis: int | None = None
) -> View:
    if broadcast and axis is not None:  # before opset 7, b lines up with that axis of a
        b = with_trailing_axes(graph, b, len(a.shape) - axis_of(axis, len(a.shape)))
    if operation in _MIRRORED:
        return graph.apply(_MIRRORED[operation], b, a)
    return graph.apply(operation, a, b)


def _of_many(operation: str, graph: Graph, *operands: View) -> View:
    return functools.reduce(functools.partial(graph.apply, operation), operands)


for _name, _usual in _FUNCTIONS.items():
    operator(_name)(functools.partial(_function, _usual))
for _table, _trace in (_OF_ONE, _of_one), (_OF_TWO, _of_two), (_OF_MANY, _of_many):
    for _name, _operation in _table.items():
        operator(_name)(functools.partial(_trace, _operation))


def numpy_type(code: Any) -> np.dtype[Any] | None:
    """The type that ONNX means by a code, or in early opsets a name, if NumPy has it."""
    from onnx import TensorProto, helper

    code = dict(TensorProto.DataType.items()).get(code, code)
    if code not in helper.get_all_tensor_dtypes():
        return None
    dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(code)
    return dtype if dtype.kind in "biuf" and dtype.type.__module__ == "numpy" else None


def type_name(code: Any) -> str:
    from onnx import TensorProto

    name = {number: name for name, number in TensorProto.DataType.items()}.get(code, code)
    return "text" if name == "STRING" else f"{str(name).lower():.40} numbers"


def type_problem(code: Any) -> str | None:
    if not code or numpy_type(code):
        return None
    return f"a conversion to {type_name(code)}, which devices lack"


@operator("Cast", to=lambda to: type_problem(to or "undefined"))
def cast(graph: Graph, x: View, *, to: Any) -> View:
    return graph.cast(x, numpy_type(to))


@operator("CastLike")
def cast_like(graph: Graph, x: View, like: View) -> View:
    return graph.cast(x, dtype_of(like))


@operator("Pow")
def power(
    graph: Graph, x: View, exponent: View, *, broadcast: int = 0, axis: int | None = None
) -> View:
    given = contents(exponent.distinct)
    number = given.item() if given is not None and given.size == 1 else None
    if number in (1, 2, 3, 4):  # these are quicker, and exact
        y = _of_many("multiply", graph, *[x] * int(number))
        return y.broadcast(np.broadcast_shapes(x.shape, exponent.shape))
    return graph.cast(
        _of_two("power", graph, x, exponent, broadcast=broadcast, axis=axis), dtype_of(x)
    )


@operator("Mod")
def modulo(graph: Graph, a: View, b: View, *, fmod: int = 0) -> View:
    return graph.apply("fmod" if fmod else "remainder", a, b)


@operator("Mean")
def mean(graph: Graph, *operands: View) -> View:
    return graph.apply("divide", _of_many("add", graph, *operands), len(operands))


@operator("Reciprocal")
def reciprocal(graph: Graph, x: View) -> View:
    return graph.apply("divide", 1.0, x)


@operator("Not")
@operator("BitwiseNot")
def invert(graph: Graph, x: View) -> View:
    return graph.apply("xor", x, -1)


@operator("IsNaN")
def is_nan(graph: Graph, x: View) -> View:
    return graph.apply("not_equal", x, x)


@operator("IsInf")
def is_infinite(
    graph: Graph, x: View, *, detect_negative: int = 1, detect_positive: int = 1
) -> View:
    low = graph.apply("equal", x, -math.inf if detect_negative else math.nan)
    return graph.apply(
        "or", low, graph.apply("equal", x, math.inf if detect_positive else math.nan)
    )


@operator("Where")
def where(graph: Graph, condition: View, a: View, b: View) -> View:
    return graph.apply("where", condition, a, b)


@operator("Relu")
def relu(graph: Graph, x: View) -> View:
    return clip(graph, x, 0)


@operator("Clip")
def clip(graph: Graph, x: View, min: Any = None, max: Any = None) -> View:
    limits = np.iinfo(dtype_of(x)) if dtype_of(x).kind in "iu" else None
    widest = (limits.min, limits.max) if limits else (-math.inf, math.inf)
    ends = [usual if given is None else given for usual, given in zip(widest, (min, max))]
    if any(getattr(each, "size", 1) != 1 for each in ends):
        raise ValueError("its min and max should each be one number")
    return graph.apply(
        "clamp", x, *(graph.reshape(graph.cast(end, dtype_of(x)), ()) for end in ends)
    )


@operator("PRelu")
def prelu(graph: Graph, x: View, slope: View, *, opset: int) -> View:
    if opset < 7 and len(slope.shape) == 1:  # one for each channel
        slope = with_trailing_axes(graph, slope, len(x.shape) - 1)
    return graph.apply("leaky", x, slope)


@operator("Selu")
def selu(
    graph: Graph, x: View, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> View:
    return graph.apply("multiply", graph.apply("elu", x, float(alpha)), gamma)


@operator("Gelu", approximate=among("the approximation", "none", "tanh"))
def gelu(graph: Graph, x: View, *, approximate: str = "none") -> View:
    apply = graph.apply
    if approximate == "none":
        gate = apply("erf", apply("multiply", x, math.sqrt(0.5)))
        return apply("multiply", x, apply("add", apply("multiply", gate, 0.5), 0.5))
    scale = math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    factor = apply("add", apply("multiply", apply("multiply", x, x), 0.044715 * scale), scale)
    return apply("multiply", x, apply("sigmoid", apply("multiply", x, factor)))


@operator("Swish")
def swish(graph: Graph, x: View, *, alpha: float = 1.0) -> View:
    return graph.apply(
        "multiply", x, graph.apply("sigmoid", graph.apply("multiply", x, float(alpha)))
    )


@operator("Mish")
def mish(graph: Graph, x: View) -> View:
    return graph.apply("multiply", x, graph.apply("tanh", graph.apply("softplus", x)))


def with_trailing_axes(graph: Graph, x: View, rank: int) -> View:
    return graph.reshape(x, (*x.shape, *[1] * (rank - len(x.shape))))
