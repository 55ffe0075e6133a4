"""Convolution as an implicit matrix product: kernels/conv_common.cl and its three families."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ...plan.tasks import Launch, Source
from ...plan.tiles import ceiling, round_up
from ...plan.views import View
from ...plan.windows import POINT, ConvShape, Window1D
from ..gemm import Variant
from ..gemm.cpu import GROUPS_PER_CORE, MOST_GROUPS, CpuVariant
from ..gemm.gpu import GpuVariant
from .activations import IDENTITY, examples
from .answers import known_convolution
from .arch import Arch, Epilogue, image_parameters, window_parameters
from .expressions import Expression
from .filters import Filters, packed

_BLOCK_BYTES = 256 << 10  # of the panels that a CPU keeps in cache


def narrowed(arch: Arch, outputs: int) -> Arch:
    """Narrows the register tile, if that spends clearly less on the padding of the last panel."""
    variant = arch.variant
    options: dict[Variant, float] = {variant: 1}  # and the speed of each
    if isinstance(variant, CpuVariant):
        for vectors in range(1, variant.vectors):
            speed = 0.6 if vectors == 1 else 0.95 ** (variant.vectors - vectors)
            options[dataclasses.replace(variant, vectors=vectors)] = speed
    elif isinstance(variant, GpuVariant):
        options.setdefault(dataclasses.replace(variant, item=(variant.item[0], 4)), 0.8)
    best = min(options, key=lambda each: round_up(outputs, each.tile_multiple[1]) / options[each])
    return dataclasses.replace(arch, variant=best)


def panel_width(arch: Arch, outputs: int) -> int:
    return narrowed(arch, outputs).variant.tile_multiple[1]


def convolve(
    arch: Arch, layer: ConvShape, x: View, filters: Filters, result: Epilogue
) -> list[Launch]:
    return [_convolve(narrowed(arch, layer.outputs), layer, x, filters, result)]


def convolve_packed(
    arch: Arch, layer: ConvShape, x: View, weights: Any, result: Epilogue
) -> Launch:
    """Convolves with weights that are already packed in panels of `panel_width`."""
    return _launch(narrowed(arch, layer.outputs), layer, x, weights, result)


def _convolve(arch: Arch, layer: ConvShape, x: View, filters: Filters, result: Epilogue) -> Launch:
    weights = packed(arch, layer, filters, arch.variant.tile_multiple[1])
    return _launch(arch, layer, x, weights, result)


def _launch(arch: Arch, layer: ConvShape, x: View, weights: Any, result: Epilogue) -> Launch:
    variant, pixels = arch.variant, layer.pixels
    if layer.windows == POINT and (step := x.pixel_step):  # one long row has fewest edges
        layer = layer._replace(images=1, height=1, width=pixels)
        x = x._replace(steps=(0, 1, 0, step))
    rows, columns = variant.tile_multiple
    panels, tiles = ceiling(layer.outputs, columns), ceiling(pixels, rows)
    groups: tuple[int, ...]
    local_size: tuple[int, ...]
    if isinstance(variant, CpuVariant):
        panel_bytes = layer.depth * columns * arch.dtype.itemsize
        wanted, deep = GROUPS_PER_CORE * variant.cores, min(layer.groups, MOST_GROUPS)
        block = min(_BLOCK_BYTES, variant.block_kib << 10)
        across = min(ceiling(panels, max(block // panel_bytes, 1)), MOST_GROUPS)
        down = min(tiles, ceiling(wanted, across * deep))
        across = max(across, min(panels, ceiling(wanted, down * deep)))
        groups, local_size = (down, across, deep), (1, 1, 1)
    elif isinstance(variant, GpuVariant):
        groups, local_size = (layer.groups * tiles * panels,), (variant.group_size,)
    else:
        groups = ceiling(pixels, arch.group_limit), panels, layer.groups
        local_size = arch.group_limit, 1, 1
    return arch.launch(
        _source(arch, result.curve),
        "convolve",
        groups,
        local_size,
        *(*image_parameters(x), weights, pixels, layer.groups, layer.inputs, layer.outputs),
        *window_parameters(layer.input_shape, layer.output_shape, layer.windows),
        *result.parameters(x.buffer),
    )


@functools.cache
def _source(arch: Arch, curve: Expression | None) -> Source:
    variant = arch.variant
    if isinstance(variant, CpuVariant):
        files = ["cpu_tiles.cl", "conv_cpu.cl"]
    else:
        files = ["conv_videocore.cl"] if arch.is_videocore else ["gpu_tiles.cl", "conv_gpu.cl"]
    files = ["conv_common.cl", *files]
    return arch.source(files, lambda: _check(arch, curve), curve, **variant.tunables())


def _check(arch: Arch, curve: Expression | None) -> list[Launch]:
    """Checks each activation, and whole and partial tiles, inside and outside the image."""
    panel, point = arch.variant.tile_multiple[1], POINT
    padded = Window1D(3, 1, 1, 1, 1), Window1D(2, 1, 1, 0, 1)
    strided = Window1D(2, 2, 1, 0, 0), Window1D(2, 1, 2, 1, 0)
    cases = [
        (ConvShape(1, 3, 13, 1, 3, panel + 1, padded), examples(None)[1], True),
        (ConvShape(2, 4, 3, 2, 4, 3, strided), IDENTITY, False),
        *((ConvShape(1, 1, 2, 1, 5, panel, point), each, True) for each in examples(curve)[2:]),
    ]
    return [_convolve(arch, case[0], *known_convolution(arch, *case, curve)) for case in cases]
