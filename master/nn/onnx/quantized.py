"""The operators of quantised models: ONNX's own, and those that ONNX Runtime's quantiser writes.

Products are summed exactly, in 32-bit integers. The rest is worked out in real numbers.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ...plan.views import View
from ..graph.builder import Graph, dtype_of
from . import arithmetic, indexing, layers, moves, reductions
from .registry import OPERATORS, axis_of, operator

_RUNTIME = "com.microsoft."


def _spread(graph: Graph, x: View, given: View | None, axis: int, block_size: int = 0) -> Any:
    """Shapes scales or zero points for `x`: one for all, or for each index or block of an axis."""
    if given is None or given.size == 1:
        return 0 if given is None else graph.reshape(given, ())
    axis = axis_of(axis, len(x.shape))
    if block_size > 0 and len(given.shape) == len(x.shape):
        blocks = graph.positions(x.shape[axis]) // block_size
        if blocks.max(initial=0) < given.shape[axis]:
            return indexing.take_along(graph, given, axis, blocks)
    if given.shape != (x.shape[axis],):
        raise ValueError(
            f"scales or zero points of shape {given.shape} do not suit shape {x.shape}"
        )
    return arithmetic.with_trailing_axes(graph, given, len(x.shape) - axis)


def _centred(graph: Graph, x: View, zero: Any) -> View:
    """Takes the zero point from quantised numbers."""
    wide = np.int32 if dtype_of(x).kind in "iu" else float
    return graph.apply("subtract", graph.cast(x, wide), graph.cast(zero, wide))


def _rounded(graph: Graph, x: View, zero: Any, dtype: Any) -> View:
    """Quantises numbers that have been divided by their scale."""
    if np.dtype(dtype).kind not in "iu" or np.dtype(dtype).itemsize > 2:
        raise ValueError("it quantises to another type than 8-bit or 16-bit integers")
    shifted = graph.apply("add", graph.apply("rint", x), graph.cast(zero, float))
    return graph.cast(
        graph.apply("clamp", shifted, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype
    )


@operator("QuantizeLinear", output_dtype=arithmetic.type_problem)
@operator(f"{_RUNTIME}QuantizeLinear")
def quantize(
    graph: Graph,
    x: View,
    scale: View,
    zero: View | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> View:
    dtype = dtype_of(zero) if zero else arithmetic.numpy_type(output_dtype) or np.uint8
    scales, zeros = (_spread(graph, x, each, axis, block_size) for each in (scale, zero))
    return _rounded(graph, graph.apply("divide", graph.cast(x, float), scales), zeros, dtype)


@operator("DequantizeLinear", output_dtype=arithmetic.type_problem)
@operator(f"{_RUNTIME}DequantizeLinear")
def dequantize(
    graph: Graph,
    x: View,
    scale: View,
    zero: View | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> View:
    scales, zeros = (_spread(graph, x, each, axis, block_size) for each in (scale, zero))
    return graph.apply("multiply", graph.cast(_centred(graph, x, zeros), float), scales)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(graph: Graph, x: View, *, outputs: int) -> list[View]:
    apply, x = graph.apply, graph.cast(x, float)
    low, high = (
        apply(kind, graph.reshape(graph.reduce(kind, x, range(len(x.shape))), ()), 0)
        for kind in ("minimum", "maximum")
    )
    scale = apply("divide", apply("subtract", high, low), 255)
    scale = apply("where", apply("equal", high, low), 1, scale)
    zero = _rounded(graph, apply("divide", apply("negative", low), scale), 0, np.uint8)
    return [quantize(graph, x, scale, zero), scale, zero]


def _by_row(graph: Graph, given: View | None) -> Any:
    """Shapes a left factor's scales or zero points, where a vector has one for each row."""
    if given is None or given.size == 1:
        return _by_column(graph, given)
    return graph.reshape(given, (*given.shape, 1)) if len(given.shape) == 1 else given


def _by_column(graph: Graph, given: View | None) -> Any:
    return 0 if given is None else graph.reshape(given, ()) if given.size == 1 else given


@operator("MatMulInteger")
def matmul_integer(
    graph: Graph, a: View, b: View, a_zero: View | None = None, b_zero: View | None = None
) -> View:
    left = _centred(graph, a, _by_row(graph, a_zero))
    return graph.matmul(left, _centred(graph, b, _by_column(graph, b_zero)))


@operator("ConvInteger", **layers.WINDOW_LIMITS)
def conv_integer(
    graph: Graph,
    x: View,
    weights: View,
    x_zero: View | None = None,
    w_zero: View | None = None,
    *,
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> View:
    """Multiplies a row for each window by a column for each filter, group by group."""
    windows = layers.windows_on(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    (images, channels), (filters, inputs), count = x.shape[:2], weights.shape[:2], len(windows)
    if not 0 < channels == inputs * group or not filters or filters % group:
        raise ValueError(f"shape {x.shape} does not suit weights {weights.shape} in {group} groups")
    lengths = [window.outputs(length) for window, length in zip(windows, x.shape[2:])]
    seen = layers.seen_by(
        graph, _centred(graph, x, _spread(graph, x, x_zero, 1)), windows, lengths, 0
    )
    seen = graph.reshape(seen, (images, group, inputs, *seen.shape[2:]))
    seen = seen.transposed([0, 1, *range(3, 3 + count), 2, *range(3 + count, 3 + 2 * count)])
    depth = weights.size // filters
    rows = graph.reshape(graph.arranged(seen), (images, group, math.prod(lengths), depth))
    columns = _centred(graph, weights, _spread(graph, weights, w_zero, 0))
    columns = graph.reshape(columns, (group, filters // group, depth)).transposed((0, 2, 1))
    y = graph.matmul(rows, graph.arranged(columns)).transposed((0, 1, 3, 2))
    return graph.reshape(y, (images, filters, *lengths))


def _with_absent(given: Any, count: int) -> list[Any]:
    return [*given, *[None] * (count - len(given))]


def _requantized(graph: Graph, sums: View, scales: list[Any], zero: View | None) -> View:
    """`scales` are those of the two factors, and of the result."""
    factor = graph.apply("divide", graph.apply("multiply", *scales[:2]), scales[2])
    y = graph.apply("multiply", graph.cast(sums, float), factor)
    return y if zero is None else _rounded(graph, y, graph.reshape(zero, ()), dtype_of(zero))


@operator("QLinearMatMul")
def quantized_matmul(graph: Graph, *given: View) -> View:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = given
    scales = [_by_row(graph, a_scale), _by_column(graph, b_scale), graph.reshape(scale, ())]
    return _requantized(graph, matmul_integer(graph, a, b, a_zero, b_zero), scales, zero)


@operator(f"{_RUNTIME}QGemm")
def quantized_gemm(
    graph: Graph, *given: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> View:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _with_absent(given, 9)
    a, b = (x.transposed((1, 0)) if turn else x for x, turn in ((a, transA), (b, transB)))
    sums = matmul_integer(graph, a, b, a_zero, b_zero)
    sums = graph.apply("add", sums, bias) if bias else sums
    scales = [
        graph.apply("multiply", a_scale, float(alpha)),
        _by_column(graph, b_scale),
        scale or 1,
    ]
    return _requantized(graph, sums, scales, zero)


@operator("QLinearConv", **layers.WINDOW_LIMITS)
def quantized_conv(
    graph: Graph,
    *given: Any,
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    pads: Any = None,
    strides: Any = None,
) -> View:
    x, x_scale, x_zero, weights, w_scale, w_zero, scale, zero, bias = _with_absent(given, 9)
    window = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    sums = conv_integer(graph, x, weights, x_zero, w_zero, group=group, **window)
    sums = graph.apply("add", sums, _spread(graph, sums, bias, 1))
    scales = [_spread(graph, sums, each, 1) for each in (x_scale, w_scale, scale)]
    return _requantized(graph, sums, scales, zero)


def _real_operands(graph: Graph, given: Any) -> list[View]:
    """Dequantises operands, each of which is followed by its scale and its zero point."""
    return [dequantize(graph, *given[n : n + 3]) for n in range(0, len(given), 3)]


def _quantized_like(graph: Graph, x: View, y: View, scale: View, zero: View | None = None) -> View:
    return quantize(graph, y, scale, zero or graph.cast(0, dtype_of(x)))


def _through_reals(
    name: str,
    count: int,
    graph: Graph,
    *given: Any,
    alpha: Any = None,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> View:
    """Applies the plain operator of that name to `count` quantised operands."""
    window = {"auto_pad": auto_pad, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    settings = {"alpha": alpha, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    (y,) = OPERATORS[name].apply(
        graph, _real_operands(graph, given[: 3 * count]), window | settings, 13, 1
    )
    return _quantized_like(graph, given[0], y, *given[3 * count :])


for _name in "Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool":
    _limits = {**layers.WINDOW_LIMITS, "channels_last": lambda is_last: is_last and "NHWC images"}
    _trace = functools.partial(_through_reals, _name, 2 if _name in ("Add", "Mul") else 1)
    operator(f"{_RUNTIME}QLinear{_name}", **_limits)(_trace)


@operator(f"{_RUNTIME}QLinearSoftmax")
def quantized_softmax(graph: Graph, *given: Any, axis: int = -1, opset: int) -> View:
    y = reductions.softmax(graph, dequantize(graph, *given[:3]), axis=axis, opset=opset)
    return _quantized_like(graph, given[0], y, *given[3:])


@operator(f"{_RUNTIME}QLinearConcat")
def quantized_concat(graph: Graph, scale: View, zero: View, *given: Any, axis: int) -> View:
    return quantize(
        graph, moves.concat(graph, *_real_operands(graph, given), axis=axis), scale, zero
    )


@operator(f"{_RUNTIME}QLinearWhere")
def quantized_where(graph: Graph, condition: View, *given: Any) -> View:
    y = graph.apply("where", condition, *_real_operands(graph, given[:6]))
    return _quantized_like(graph, given[0], y, *given[6:])
