"""`torch.nn.functional.conv2d`'s rules for arguments, in front of the convolution job."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from ..plan.windows import ConvShape, Window1D, Windows
from ..runtime.context import Context
from ..runtime.memory.buffer import Buffer
from .arrays import ClusterArray, new_result
from .convolution import ConvolutionJob
from .tuning import Tuner

_MOST = 1 << 24  # of a stride, dilation or padding, so that the kernels' indices cannot overflow


def conv2d(
    context: Context,
    x: Any,
    w: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Any:
    context.engine.check_open()
    given = {"x": x, "w": w} if bias is None else {"x": x, "w": w, "bias": bias}
    arrays = {name: _floats(name, array) for name, array in given.items()}
    x, w, bias = arrays["x"], arrays["w"], arrays.get("bias")
    options = stride, padding, dilation, groups
    is_plain = {*map(type, options)} <= {int, str}
    layer = (_known_layer if is_plain else _layer)(x.shape, w.shape, *options)
    if bias is not None and bias.shape != w.shape[:1]:
        raise ValueError(
            f"bias must have shape {w.shape[:1]}, one for each filter, not {bias.shape}"
        )
    dtype = np.dtype(f"f{max(x.dtype.itemsize, w.dtype.itemsize)}")
    resident = any(isinstance(array, ClusterArray) for array in arrays.values())
    typed = [_as_type(array, dtype) for array in arrays.values()]  # kept until the job is queued
    buffers = [_buffer(context, array) for array in typed]
    result, target = new_result(context, layer.output_shape[4 - x.ndim :], dtype, resident)
    if result.size:
        tuner = Tuner.of(context, dtype)
        job = ConvolutionJob(layer, buffers, target, dtype, tuner, context.scope.always_split)
        context.run(job, "conv2d", set(buffers), [target])
    else:
        context.skip("conv2d", buffers)
    return result


def _floats(name: str, array: Any) -> Any:
    array = array._whole() if isinstance(array, ClusterArray) else np.asarray(array)
    if array.dtype.kind != "f" or array.dtype.itemsize not in (4, 8):
        raise TypeError(
            f"conv2d takes float32 and float64, but {name} is {array.dtype}; "
            f"pass {name}.astype(np.float32)"
        )
    return array


def _as_type(array: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(array, ClusterArray):
        return array.astype(dtype, copy=False)
    return np.ascontiguousarray(array, dtype)


def _buffer(context: Context, array: Any) -> Buffer:
    if isinstance(array, ClusterArray):
        return array._buffer_for(context)
    return Buffer.borrow(array)


def _layer(
    x: tuple[int, ...], w: tuple[int, ...], stride: Any, padding: Any, dilation: Any, groups: Any
) -> ConvShape:
    if len(x) not in (3, 4):
        raise ValueError(f"x must be (images, channels, height, width) or one image, not {x}")
    if len(w) != 4:
        raise ValueError(f"w must be (filters, channels in a group, height, width), not {w}")
    if 0 in x[-3:] or 0 in w:
        raise ValueError(f"only the number of images may be 0, but x is {x} and w is {w}")
    try:
        groups = operator.index(groups)
    except TypeError:
        raise TypeError(f"groups must be an integer, not {groups!r:.80}") from None
    if groups < 1 or w[0] % groups:
        raise ValueError(f"groups={groups} must be positive and divide the {w[0]} filters")
    images, channels, height, width = (1, *x)[-4:]
    if channels != w[1] * groups:
        raise ValueError(
            f"x of shape {x} has {channels} channels, but w of shape {w} "
            f"with groups={groups} takes {w[1] * groups}"
        )
    windows = _windows((height, width), w[2:], stride, padding, dilation)
    layer = ConvShape(images, height, width, groups, w[1], w[0] // groups, windows)
    if min(layer.output_shape[2:]) < 1:
        reach = tuple(window.reach for window in windows)
        padded = tuple(n + each.before + each.after for n, each in zip(x[-2:], windows))
        raise ValueError(
            f"the filters span {reach}, which is larger than the padded image {padded}"
        )
    return layer


_known_layer = functools.lru_cache(256)(_layer)


def _windows(
    lengths: tuple[int, int], taps: tuple[int, ...], stride: Any, padding: Any, dilation: Any
) -> Windows:
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise ValueError(f"padding must be numbers, 'same' or 'valid', not {padding!r:.80}")
    pads = (0, 0) if isinstance(padding, str) else _pair("padding", padding, 0)
    down, across = map(
        Window1D, taps, _pair("stride", stride, 1), _pair("dilation", dilation, 1), pads, pads
    )
    if isinstance(padding, str) and padding == "same":
        if (down.stride, across.stride) != (1, 1):
            raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
        return down.padded_to_same(lengths[0]), across.padded_to_same(lengths[1])
    return down, across


def _pair(name: str, given: Any, least: int) -> tuple[int, int]:
    try:
        numbers = [operator.index(each) for each in (given if np.iterable(given) else [given])]
    except TypeError:
        raise TypeError(f"{name} must be an integer or a pair of them, not {given!r:.80}") from None
    if len(numbers) not in (1, 2) or not least <= min(numbers) <= max(numbers) <= _MOST:
        raise ValueError(
            f"{name} must be one or two integers from {least} to {_MOST}, not {given!r:.80}"
        )
    return numbers[0], numbers[-1]
