"""The gradient of a convolution's weights and biases.

It is a matrix with a column for each output and a row for each p of conv_common.cl, followed by a
row of biases.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ...plan.tasks import OUTPUT, Launch, Source
from ...plan.tiles import ceiling, round_up
from ...plan.views import View
from ...plan.windows import POINT, ConvShape, Window1D
from ..gemm import Matrices
from ..gemm.cpu import MOST_GROUPS, CpuVariant
from ..tensor import folds, maps, products, reductions
from ..tensor.answers import known_images, numbers, seen_by_windows
from ..tensor.arch import Arch, image_parameters, window_parameters
from ..tensor.direct import narrowed
from ..tensor.expressions import applied, load
from . import sums
from .sums import Total

_MOST_ROWS = 9  # each takes a general register
_CHUNK_BYTES = 16 << 10
_LEAST_SLICE = 256  # pixels; a shorter one costs more to add up than to make
_GROUPS_PER_CORE = 4


def weight_gradient(
    arch: Arch, layer: ConvShape, x: View, dy: Any, total: Total, zeros: Any
) -> list[Launch]:
    """`x` and the buffer `dy` are dense and channels-last. `zeros` is a buffer of two integers."""
    launches, size = list[Launch](), layer.depth * layer.groups * layer.outputs
    is_plain = layer.groups == 1 and all(window.dilation == 1 for window in layer.windows)
    is_product = layer.windows == POINT and layer.outputs > arch.variant.tile_multiple[1]
    in_place = arch.is_cpu and is_plain and not is_product
    if (in_place or not is_plain) and (
        shape := folds.padded_shape(x.shape, layer.windows)
    ) != x.shape:
        bare, x = x, View.channels_last(arch.scratch("padded", math.prod(shape)), shape)
        launches.append(folds.pad(arch, bare, layer.windows, x))
        down, across = (Window1D(*window[:3]) for window in layer.windows)
        layer = layer._replace(height=shape[2], width=shape[3], windows=(down, across))
    if in_place:
        return [*launches, _on_cpu(arch, layer, x, dy, total)]
    if is_plain and not total.start:  # a product starts where its buffer does
        launches += _unfolded(arch, layer, x, dy, total, zeros)
    else:
        part = Total(arch.scratch("weights' gradient", size))
        if is_plain:
            launches += _unfolded(arch, layer, x, dy, part, zeros)
        else:
            launches += _by_groups(arch, layer, x, dy, part.buffer)
        launches.append(sums.add_parts(arch, part.buffer, 1, (1, size), total))
    bias = total._replace(start=total.start + size)
    return [*launches, sums.sum_rows(arch, dy, (layer.pixels, layer.output_shape[1]), bias)]


def _unfolded(
    arch: Arch, layer: ConvShape, x: View, dy: Any, total: Total, zeros: Any
) -> list[Launch]:
    launches, rows = [], x.buffer
    if layer.windows != POINT or x.start:
        rows = arch.scratch("rows", layer.pixels * layer.depth)
        launches.append(folds.unfold(arch, x, layer.windows, rows))
    a = Matrices(rows, 1, layer.depth, layer.pixels, transposed=True)
    b = Matrices(dy, 1, layer.pixels, layer.outputs, transposed=False)
    return launches + arch.variant.multiply(a, b, total.buffer, zeros, 1, total.accumulate)


def _by_groups(arch: Arch, layer: ConvShape, x: View, dy: Any, target: Any) -> list[Launch]:
    """Takes any groups and dilation. The images must be padded already."""
    groups, depth, outputs, pixels = layer.groups, layer.depth, layer.outputs, layer.pixels
    for axis, (taps, stride, dilation, _, _) in enumerate(layer.windows, 2):
        x = x.windowed(axis, layer.output_shape[axis], stride, taps, dilation)
    seen = x.reshaped((layer.images, groups, layer.inputs, *x.shape[2:]))
    assert seen
    seen = seen.transposed((1, 5, 6, 2, 0, 3, 4))  # group, tap, input, pixel
    is_depthwise = layer.inputs == 1  # then vectors run across the groups
    rows = arch.scratch("rows", seen.size)
    order = (4, 5, 6, 1, 2, 3, 0) if is_depthwise else (0, 4, 5, 6, 1, 2, 3)
    launches = maps.copy(arch, View.dense(rows, seen.shape, order), seen)
    a = View.dense(rows, (groups, depth, pixels), (2, 1, 0) if is_depthwise else (0, 2, 1))
    b = View.dense(dy, (groups, pixels, outputs), (1, 0, 2))
    y = View.dense(target, (groups, depth, outputs), (1, 0, 2))
    if not is_depthwise:
        return launches + products.multiply(arch, y, a, b)
    shape = *y.shape, pixels
    a = View(rows, shape, (*a.steps[:2], 0, a.steps[2]))
    b = View(dy, shape, (b.steps[0], 0, b.steps[2], b.steps[1]))
    terms = applied("multiply", load(a, arch.dtype), load(b, arch.dtype))
    y = View(target, (*y.shape, 1), (*y.steps, 0))
    return launches + reductions.reduce(arch, "sum", y, terms, pixels)


def _tiled(arch: Arch, outputs: int) -> Arch:
    """Chooses the register tile. A narrow one is made taller, to have enough sums under way."""
    whole, narrow = arch.variant, narrowed(arch, outputs).variant
    assert isinstance(whole, CpuVariant) and isinstance(narrow, CpuVariant)
    rows = min(whole.rows * whole.vectors // narrow.vectors, _MOST_ROWS)
    return dataclasses.replace(arch, variant=dataclasses.replace(narrow, rows=rows))


def _on_cpu(arch: Arch, layer: ConvShape, x: View, dy: Any, total: Total) -> Launch:
    tiled = _tiled(arch, layer.outputs)
    count, launch = _slices(tiled, layer, x, dy, OUTPUT)
    table = layer.depth + 1, layer.outputs
    step = round_up(layer.outputs, tiled.variant.tile_multiple[1])
    parts = arch.derived(count * table[0] * step, launch)
    return sums.add_parts(arch, parts, count, table, total, step)


def _slices(arch: Arch, layer: ConvShape, x: View, dy: Any, parts: Any) -> tuple[int, Launch]:
    variant = arch.variant
    assert isinstance(variant, CpuVariant)
    wanted = 1 if variant.cores == 1 else _GROUPS_PER_CORE * variant.cores
    panels = min(ceiling(layer.outputs, variant.columns), MOST_GROUPS)
    count = max(min(ceiling(wanted, panels), layer.pixels // _LEAST_SLICE), 1)
    tiles = min(ceiling(layer.depth, variant.rows), ceiling(wanted, count * panels))
    return count, arch.launch(
        _source(arch),
        "filter_gradients",
        (count, tiles, panels),
        (1, 1, 1),
        *(*image_parameters(x), dy, parts, layer.pixels, layer.inputs, layer.outputs),
        *window_parameters(layer.input_shape, layer.output_shape, layer.windows),
    )


@functools.cache
def _source(arch: Arch) -> Source:
    columns = arch.variant.tile_multiple[1]

    def check() -> list[Launch]:
        layer = ConvShape(2, 5, 3, 1, 3, columns + 1, (Window1D(2, 2), Window1D(2)))
        x, dy = numbers(*layer.input_shape), numbers(*layer.output_shape)
        answer = np.zeros((layer.depth + 1, 2 * columns))
        seen = seen_by_windows(x, layer.windows)
        answer[:-1, : layer.outputs] = np.einsum("ncijuv,noij->uvco", seen, dy).reshape(
            layer.depth, -1
        )
        answer[-1, : layer.outputs] = dy.sum((0, 2, 3))
        given = known_images(arch, x), known_images(arch, dy).buffer, arch.expected(answer)
        return [_slices(arch, layer, *given)[1]]

    chunk = _CHUNK_BYTES // (columns * arch.dtype.itemsize)
    files = ["cpu_tiles.cl", "train_filters_cpu.cl"]
    return arch.source(files, check, None, **arch.variant.tunables(), CHUNK=chunk)
