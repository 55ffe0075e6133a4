"""The ONNX operators that are layers: convolution, dense, pooling and normalisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops.tensor.activations import Activation
from ...plan.tiles import ceiling
from ...plan.views import View
from ...plan.windows import Window1D
from ..graph.builder import MOST_ELEMENTS, Graph, Operand
from .registry import axis_of, integers, operator

_WINDOW_LIMITS: dict[str, Any] = {
    "kernel_shape": lambda taps: len(taps) <= 2,
    "auto_pad": lambda rule: rule in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
}


def _windows(
    x: View, taps: Sequence[int], strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> list[Window1D]:
    count = len(taps)
    if count not in (1, 2) or len(x.shape) != count + 2:
        raise ValueError(f"a window of {list(taps)} on shape {x.shape} is not supported")
    amounts = (auto_pad != "VALID" and integers(pads)) or [0] * 2 * count
    steps = [integers(each) or [1] * count for each in (strides, dilations)]
    if [*map(len, steps), len(amounts)] != [count, count, 2 * count]:
        raise ValueError(f"its strides, dilations or pads do not suit a window of {list(taps)}")
    windows = list(map(Window1D, taps, *steps, amounts[:count], amounts[count:]))
    for window, length in zip(windows, x.shape[2:]):
        span = length + window.before + window.after + window.reach + window.stride
        if min(window[:3]) < 1 or min(window) < 0 or max(span, window.dilation) > MOST_ELEMENTS:
            raise ValueError(f"its size, strides, dilations or pads are out of range: {window}")
    if auto_pad.startswith("SAME"):
        is_lower = auto_pad == "SAME_LOWER"
        return [each.padded_to_same(n, is_lower) for each, n in zip(windows, x.shape[2:])]
    return windows


def _matrix(weights: np.ndarray) -> np.ndarray:
    if not weights.ndim or not weights.size:
        raise ValueError(f"weights of shape {weights.shape} are not a matrix")
    return weights.reshape(len(weights), -1)


def _by_channel(values: np.ndarray, x: View) -> np.ndarray:
    return values.reshape(*values.shape, *[1] * (len(x.shape) - 1 - values.ndim))


@operator("Conv", constants=(1, 2), weights=lambda weights: weights.ndim <= 4, **_WINDOW_LIMITS)
def conv(
    graph: Graph,
    x: View,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> View:
    windows = _windows(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    if integers(kernel_shape) not in ([], list(weights.shape[2:])):
        raise ValueError(f"a kernel_shape of {kernel_shape} does not suit weights {weights.shape}")
    if bias is not None and bias.shape != weights.shape[:1]:
        raise ValueError(f"a bias of shape {bias.shape} does not suit weights {weights.shape}")
    y = graph.convolve(x, weights, group, windows)
    return y if bias is None else graph.affine(y, 1, _by_channel(bias, y))


@operator("Gemm", constants=[1])
def gemm(
    graph: Graph,
    a: Operand,
    b: np.ndarray,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> View:
    a = a if isinstance(a, View) else graph.copy(a)
    rank = len(a.shape)
    if rank > 2 and opset < 9:  # converters from Caffe2 left the flattening to Gemm
        a = graph.reshape(a, (a.shape[0], math.prod(a.shape[1:])))
    elif transA and rank > 1:
        a = a.transposed((*range(rank - 2), rank - 1, rank - 2))
    b = _matrix(b)
    y = graph.dense(a, b if transB else b.T)
    y = y if alpha == 1 else graph.affine(y, alpha, 0)
    if c is None or not beta:
        return y
    return graph.combine("add", y, graph.affine(c, beta, 0) if isinstance(c, View) else c * beta)


@operator("MatMul", constants=[1], b=lambda b: b.ndim <= 2)
def matmul(graph: Graph, a: View, b: np.ndarray) -> View:
    y = graph.dense(a, _matrix(b).T)
    return y if b.ndim == 2 else graph.reshape(y, y.shape[:-1])


def _pool(
    kind: str,
    graph: Graph,
    x: View,
    *,
    kernel_shape: Any,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> View:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    lengths = []
    for window, length in zip(windows, x.shape[2:]):
        count = window.outputs(length)
        if ceil_mode and auto_pad in ("", "NOTSET"):
            count = ceiling(length + window.before + window.after - window.reach, window.stride) + 1
            count -= (count - 1) * window.stride >= length + window.before  # it is all padding
        lengths.append(count)
    return graph.pool("padded_mean" if count_include_pad else kind, x, windows, lengths)


def _global_pool(kind: str, graph: Graph, x: View) -> View:
    return graph.reduce(kind, x, range(2, len(x.shape)))


for _name, _kind in ("MaxPool", "maximum"), ("AveragePool", "mean"):
    operator(_name, **_WINDOW_LIMITS)(functools.partial(_pool, _kind))
    operator(f"Global{_name}")(functools.partial(_global_pool, _kind))


@operator("BatchNormalization", constants=(1, 2, 3, 4), training_mode=lambda mode: not mode)
def batch_normalization(
    graph: Graph,
    x: View,
    scale: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    *,
    epsilon: float = 1e-5,
) -> View:
    shapes = [each.shape for each in (scale, bias, mean, variance)]
    if len(set(shapes)) > 1 or scale.shape != (x.shape[1:] or (1,))[: max(scale.ndim, 1)]:
        raise ValueError(f"statistics of shapes {shapes} do not suit shape {x.shape}")
    factor = scale / np.sqrt(variance.astype(float) + epsilon)
    return graph.affine(x, _by_channel(factor, x), _by_channel(bias - mean * factor, x))


@operator("LayerNormalization")
def layer_normalization(
    graph: Graph,
    x: Operand,
    scale: Operand,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    outputs: int,
) -> list[View]:
    x = x if isinstance(x, View) else graph.copy(x)
    axes = range(axis_of(axis, len(x.shape)), len(x.shape))
    mean = graph.reduce("mean", x, axes)
    centred = graph.combine("subtract", x, mean)
    variance = graph.reduce("mean", graph.combine("multiply", centred, centred), axes)
    deviation = graph.activate(graph.affine(variance, 1, epsilon), Activation("sqrt"))
    y = graph.combine("multiply", graph.combine("divide", centred, deviation), scale)
    y = y if bias is None else graph.combine("add", y, bias)
    return [y, mean, graph.combine("divide", np.ones(()), deviation)][:outputs]


@operator("LRN")
def local_response_normalization(
    graph: Graph, x: View, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> View:
    if size < 1:
        raise ValueError(f"its size is {size}, and must be at least 1")
    window = Window1D(size, before=(size - 1) // 2, after=size // 2)
    mean = graph.mean_across_channels(graph.combine("multiply", x, x), window)
    factor = graph.activate(graph.affine(mean, alpha, bias), Activation("power", -beta))
    return graph.combine("multiply", x, factor)
