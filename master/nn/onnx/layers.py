"""The ONNX operators that are layers: convolution, dense, pooling and batch norm."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...plan.tiles import ceiling
from ...plan.views import View
from ...plan.windows import POINT, Window1D, Windows
from ..graph.builder import MOST_ELEMENTS, Graph, dtype_of
from . import indexing, reductions
from .arithmetic import with_trailing_axes
from .registry import among, axis_of, integers, operator

WINDOW_LIMITS: dict[str, Any] = {
    "kernel_shape": lambda taps: len(taps) > 2 and f"a {len(taps)}-D window, of {taps!r:.80}",
    "auto_pad": among("the padding", "", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
}


def windows_on(
    x: View, taps: Sequence[int], strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> list[Window1D]:
    count = len(taps)
    if count not in (1, 2) or len(x.shape) != count + 2:
        raise ValueError(f"a {count}-D window of {list(taps)} on shape {x.shape} is not supported")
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


def seen_by(
    graph: Graph, x: View, windows: Sequence[Window1D], lengths: Sequence[int], padding: Any
) -> View:
    """Views each window's elements, with an axis for the taps of each window after the others."""
    if min(lengths) < 1:
        raise ValueError("the window is larger than the padded image")
    pads = [
        (each.before, max((count - 1) * each.stride + each.reach - each.before - length, 0))
        for each, count, length in zip(windows, lengths, x.shape[2:])
    ]
    x = indexing.padded(graph, x, [(0, 0), (0, 0), *pads], padding)
    for axis, (window, count) in enumerate(zip(windows, lengths), 2):
        x = x.windowed(axis, count, window.stride, window.taps, window.dilation)
    graph.check_size(x.shape)
    return x


def _pair(windows: Sequence[Window1D]) -> Windows:
    """Takes the windows of one or two axes. One axis is that of an image's rows."""
    down, across, *_ = *windows, *POINT
    return down, across


def _check_taps(kernel_shape: Any, weights: View) -> None:
    if integers(kernel_shape) not in ([], list(weights.shape[2:])):
        raise ValueError(f"a kernel_shape of {kernel_shape} does not suit weights {weights.shape}")


@operator("Conv", **WINDOW_LIMITS)
def conv(
    graph: Graph,
    x: View,
    weights: View,
    bias: View | None = None,
    *,
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> View:
    windows = windows_on(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    _check_taps(kernel_shape, weights)
    images, filters = (with_trailing_axes(graph, each, 4) for each in (x, weights))
    y = graph.convolve(images, filters, group, _pair(windows), bias)
    return graph.reshape(y, y.shape[: len(x.shape)])


@operator("ConvTranspose", **WINDOW_LIMITS)
def conv_transpose(
    graph: Graph,
    x: View,
    weights: View,
    bias: View | None = None,
    *,
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> View:
    is_same = auto_pad.startswith("SAME")
    given = windows_on(
        x, weights.shape[2:], strides, dilations, pads, "VALID" * is_same or auto_pad
    )
    _check_taps(kernel_shape, weights)
    extras, wanted = (
        integers(output_padding) or [0] * len(given),
        integers(output_shape)[-len(given) :],
    )
    if len(extras) != len(given) or len(wanted) not in (0, len(given)):
        raise ValueError(f"its output's shape or padding does not suit shape {x.shape}")
    windows, lengths = [], []
    for number, (window, length, extra) in enumerate(zip(given, x.shape[2:], extras)):
        full, before = (length - 1) * window.stride + window.reach, window.before
        size = full + extra - before - window.after
        if wanted or is_same:
            size = wanted[number] if wanted else length * window.stride
            before = (max(full + extra - size, 0) + (auto_pad != "SAME_UPPER")) // 2
        windows.append(window._replace(before=before, after=full - before - size))
        lengths.append(size)
    images, filters = (with_trailing_axes(graph, each, 4) for each in (x, weights))
    y = graph.convolve_transposed(images, filters, group, _pair(windows), (*lengths, 1)[:2])
    y = graph.reshape(y, y.shape[: len(x.shape)])
    if bias and bias.shape != y.shape[1:2]:
        raise ValueError(f"a bias of shape {bias.shape} does not suit weights {weights.shape}")
    return graph.apply("add", y, with_trailing_axes(graph, bias, len(x.shape) - 1)) if bias else y


@operator("Gemm")
def gemm(
    graph: Graph,
    a: View,
    b: View,
    c: View | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> View:
    def scaled(x: View, factor: float) -> View:
        return x if factor == 1 else graph.apply("multiply", x, factor)

    rank = len(a.shape)
    if rank > 2 and opset < 9:  # converters from Caffe2 left the flattening to Gemm
        a = graph.reshape(a, (a.shape[0], math.prod(a.shape[1:])))
    elif transA and rank > 1:
        a = a.transposed((*range(rank - 2), rank - 1, rank - 2))
    b = graph.reshape(b, (b.shape[axis_of(0, len(b.shape))], math.prod(b.shape[1:])))
    y = scaled(graph.matmul(a, b.transposed((1, 0)) if transB else b), alpha)
    return graph.apply("add", y, scaled(c, beta)) if c and beta else y


@operator("MatMul")
def matmul(graph: Graph, a: View, b: View) -> View:
    return graph.matmul(a, b)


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
    storage_order: int = 0,
    strides: Any = None,
    outputs: int,
) -> list[View]:
    windows = windows_on(x, kernel_shape, strides, dilations, pads, auto_pad)
    lengths = []
    for window, length in zip(windows, x.shape[2:]):
        count = window.outputs(length)
        if ceil_mode and auto_pad in ("", "NOTSET"):
            count = ceiling(length + window.before + window.after - window.reach, window.stride) + 1
            count -= (count - 1) * window.stride >= length + window.before  # it is all padding
        lengths.append(count)
    kind, images = "padded_mean" if count_include_pad else kind, with_trailing_axes(graph, x, 4)
    y = graph.pool(kind, images, _pair(windows), (*lengths, 1)[:2])
    y = graph.cast(graph.reshape(y, y.shape[: len(x.shape)]), dtype_of(x))
    return [y, _winners(graph, x, windows, lengths, storage_order)] if outputs > 1 else [y]


def _winners(
    graph: Graph, x: View, windows: list[Window1D], lengths: list[int], is_column_major: int
) -> View:
    """Where in all of `x` each window's maximum lies."""
    rank, plane = len(x.shape), math.prod(x.shape[2:])
    places = graph.view(graph.positions(plane).reshape(1, 1, *x.shape[2:]))
    seen = seen_by(graph, graph.cast(x, float), windows, lengths, -math.inf)
    ranks = seen_by(graph, places, windows, lengths, MOST_ELEMENTS)
    first = reductions.first_extreme(graph, "maximum", seen, ranks, range(rank, len(seen.shape)))
    first = graph.cast(graph.reshape(first, first.shape[:rank]), np.int64)
    if is_column_major and rank == 4:
        row, column = (graph.apply(name, first, x.shape[3]) for name in ("divide", "remainder"))
        first = graph.apply("add", graph.apply("multiply", column, x.shape[2]), row)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (rank - 2))
    return graph.apply("add", first, planes * plane)


def _global_pool(kind: str, graph: Graph, x: View) -> View:
    return graph.reduce(kind, x, range(2, len(x.shape)))


for _name, _kind in ("MaxPool", "maximum"), ("AveragePool", "mean"):
    operator(_name, **WINDOW_LIMITS)(functools.partial(_pool, _kind))
    operator(f"Global{_name}")(functools.partial(_global_pool, _kind))


def _training(mode: int) -> Any:
    return mode and "batch norm as in training (training_mode); export the model in eval mode"


@operator("BatchNormalization", training_mode=_training)
def batch_normalization(
    graph: Graph,
    x: View,
    scale: View,
    bias: View,
    mean: View,
    variance: View,
    *,
    epsilon: float = 1e-5,
) -> View:
    apply, shapes = graph.apply, [each.shape for each in (scale, bias, mean, variance)]
    if len(set(shapes)) > 1 or scale.shape != (x.shape[1:] or (1,))[: max(len(scale.shape), 1)]:
        raise ValueError(f"statistics of shapes {shapes} do not suit shape {x.shape}")
    factor = apply("divide", scale, apply("sqrt", apply("add", variance, float(epsilon))))
    shift = apply("subtract", bias, apply("multiply", mean, factor))
    factor, shift = (with_trailing_axes(graph, each, len(x.shape) - 1) for each in (factor, shift))
    return apply("add", apply("multiply", x, factor), shift)


@operator("LRN")
def local_response_normalization(
    graph: Graph, x: View, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> View:
    if size < 1:
        raise ValueError(f"its size is {size}, and must be at least 1")
    apply, pads = graph.apply, [(0, 0)] * len(x.shape)
    pads[axis_of(1, len(x.shape))] = (size - 1) // 2, size // 2
    squares = indexing.padded(graph, apply("multiply", x, x), pads, 0)
    mean = graph.reduce("mean", squares.windowed(1, x.shape[1], 1, size, 1), [len(x.shape)])
    base = apply("add", apply("multiply", graph.reshape(mean, x.shape), float(alpha)), bias)
    return apply("multiply", x, apply("power", base, -beta))
