"""A convolution forwards and backwards, mostly by the kernels of inference and of matmul.

Its weights are a matrix with a column for each output and a row for each p of conv_common.cl,
followed by a row of biases. That is the order in which their gradient comes out.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import OUTPUT, Launch, Source
from ...plan.tiles import ceiling, round_up
from ...plan.views import View
from ...plan.windows import ConvShape, Window1D
from ..gemm import Matrices
from ..gemm.cpu import MOST_GROUPS, CpuVariant
from ..tensor.answers import known_images, numbers, seen_by_windows
from ..tensor.arch import Arch, Epilogue, image_parameters, window_parameters
from ..tensor.direct import narrowed
from ..tensor.filters import Filters
from ..tensor.methods import MOVE_COST, choose_method
from . import folds, sums
from .sums import Total

POINT = Window1D(), Window1D()
_MOST_ROWS = 9  # each takes a general register
_CHUNK_BYTES = 16 << 10
_LEAST_SLICE = 256  # pixels; a shorter one costs more to add up than to make
_GROUPS_PER_CORE = 4


class Weights(NamedTuple):
    buffer: Any
    start: int


def forward(
    arch: Arch, layer: ConvShape, x: View, weights: Weights, result: Epilogue
) -> list[Launch]:
    (buffer, start), outputs = weights, layer.outputs
    steps, bias = (1, outputs, layer.inputs * outputs), start + layer.depth * outputs
    filters = Filters(buffer, buffer, start, steps, bias)
    return choose_method(arch, layer, False).convolve(arch, layer, x, filters, result)


def input_gradient(
    arch: Arch, layer: ConvShape, dy: View, weights: Weights, dx: View
) -> list[Launch]:
    """Computes dx, by a convolution with the filters turned round or by a product and a fold."""
    images, _, height, width = layer.output_shape
    spread = ConvShape(images, height, width, 1, layer.outputs, layer.depth, POINT)
    method = choose_method(arch, spread, False)
    turned = tuple(
        Window1D(n, 1, 1, n - 1 - before, n - 1 - after) for n, _, _, before, after in layer.windows
    )
    if all(each.stride == 1 for each in layer.windows) and min(map(min, turned)) >= 0:
        back = spread._replace(outputs=layer.inputs, windows=(turned[0], turned[1]))
        direct = choose_method(arch, back, False)
        # A CPU skips the taps that a whole tile has in the padding.
        share = min(height / layer.height, 1) if arch.is_cpu else 1
        if share * direct.work <= method.work + MOVE_COST * layer.pixels * layer.depth:
            tap = layer.inputs * layer.outputs
            last = weights.start + (layer.taps - 1) * tap
            filters = Filters(weights.buffer, None, last, (layer.outputs, 1, -tap))
            return direct.convolve(arch, back, dy, filters, Epilogue(dx))
    filters = Filters(weights.buffer, None, weights.start, (layer.outputs, 1, 0))
    rows = View.channels_last(arch.scratch("rows", layer.pixels * layer.depth), spread.output_shape)
    launches = method.convolve(arch, spread, dy, filters, Epilogue(rows))
    return [*launches, folds.fold(arch, rows.buffer, layer.windows, dx)]


def reads_windows_in_place(arch: Arch, layer: ConvShape) -> bool:
    """Whether `weight_gradient` skips unfolding. Its images must then be padded already."""
    is_product = layer.windows == POINT and layer.outputs > arch.variant.tile_multiple[1]
    return arch.is_cpu and not is_product


def weight_gradient(
    arch: Arch, layer: ConvShape, x: View, dy: Any, total: Total, zeros: Any
) -> list[Launch]:
    """Computes the gradient of the weights and biases. `zeros` is a buffer of two integers."""
    if reads_windows_in_place(arch, layer):
        return [_on_cpu(arch, layer, x, dy, total)]
    launches, rows, size = [], x.buffer, layer.depth * layer.outputs
    if layer.windows != POINT or x.start:
        rows = arch.scratch("rows", layer.pixels * layer.depth)
        launches.append(folds.unfold(arch, x, layer.windows, rows))
    a = Matrices(rows, 1, layer.depth, layer.pixels, transposed=True)
    b = Matrices(dy, 1, layer.pixels, layer.outputs, transposed=False)
    if total.start:  # a product starts where its buffer does
        part = arch.scratch("product", size)
        launches += arch.variant.multiply(a, b, part, zeros, 1, False)
        launches.append(sums.add_parts(arch, part, 1, (1, size), total))
    else:
        launches += arch.variant.multiply(a, b, total.buffer, zeros, 1, total.accumulate)
    bias = total._replace(start=total.start + size)
    return [*launches, sums.sum_rows(arch, dy, (layer.pixels, layer.outputs), bias)]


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
