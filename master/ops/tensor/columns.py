"""Convolution of NCHW images as they lie, on a CPU: kernels/conv_columns_cpu.cl."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...plan.tasks import Launch, Source
from ...plan.tiles import ceiling, round_up
from ...plan.windows import POINT, ConvShape, Window1D
from ..gemm.cpu import MOST_GROUPS, CpuVariant
from .answers import convolved, numbers
from .arch import Arch, window_parameters
from .filters import Filters

_ROOM = 5120  # vectors of unfolded windows, which stay in the second cache
_GROUPS_PER_CORE = 16  # more would leave each too few pixels for a block
_MOST_TILES = 8  # of pixels in a block
# As the operations that a product does in that time: for each lane that is unfolded, and each run.
_LANE_COST, _RUN_COST = 20, 150
# Each block of pixels reads all the filters, which is slower once they outgrow the caches.
_CACHED_FILTER_BYTES, _UNCACHED_FACTOR = 2 << 20, 1.3


def work(arch: Arch, layer: ConvShape) -> float:
    """Estimates its cost as `choose_method` does. It is endless if it cannot do the layer."""
    variant = arch.variant
    if not isinstance(variant, CpuVariant) or layer.taps * (variant.vectors + 1) > _ROOM:
        return math.inf
    layer = _flattened(layer)
    run = min(layer.output_shape[3], variant.columns)
    is_gathered = layer.windows[1].stride > 2
    unfolding = (_LANE_COST * arch.padded(run) * (1 + 7 * is_gathered) + _RUN_COST) / run
    is_cached = layer.outputs * layer.depth * arch.dtype.itemsize <= _CACHED_FILTER_BYTES
    products = 2 * round_up(layer.outputs, variant.rows) * (1 if is_cached else _UNCACHED_FACTOR)
    return (
        layer.groups
        * round_up(layer.pixels, variant.columns)
        * layer.depth
        * (products + unfolding)
    )


def convolve(arch: Arch, layer: ConvShape, x: Any, filters: Filters, y: Any) -> Launch:
    """`x` and `y` are buffers of dense NCHW images, and the filters are dense and OIHW."""
    variant = arch.variant
    assert isinstance(variant, CpuVariant)
    most = _ROOM // (layer.taps * (variant.vectors + 1))
    channels = ceiling(layer.inputs, ceiling(layer.inputs, most))
    tiles = min((_ROOM // (channels * layer.taps) - 1) // variant.vectors, _MOST_TILES)
    return _launch(arch, _flattened(layer), (x, filters, y), tiles * variant.columns, channels)


def _flattened(layer: ConvShape) -> ConvShape:
    """Has a layer without windows take each plane as one long row."""
    is_pointwise = layer.windows == POINT
    return layer._replace(height=1, width=layer.height * layer.width) if is_pointwise else layer


def _launch(arch: Arch, layer: ConvShape, buffers: Any, block: int, channels: int) -> Launch:
    (x, filters, y), variant = buffers, arch.variant
    assert isinstance(variant, CpuVariant)
    wanted, deep = _GROUPS_PER_CORE * variant.cores, min(layer.groups, MOST_GROUPS)
    down = min(ceiling(layer.pixels, variant.columns), ceiling(wanted, deep))
    # Groups that share pixels each unfold them, so there are only as many as cores need.
    across = min(ceiling(layer.outputs, variant.rows), ceiling(2 * variant.cores, down * deep))
    return arch.launch(
        _source(arch),
        "convolve_columns",
        (down, across, deep),
        (1, 1, 1),
        *(x, filters.weights, *filters.bias_parameters(x), y, layer.images, *layer[3:6]),
        *(
            block,
            channels,
            *window_parameters(layer.input_shape, layer.output_shape, layer.windows),
        ),
    )


@functools.cache
def _source(arch: Arch) -> Source:
    rows, columns = arch.variant.tile_multiple

    def check() -> list[Launch]:
        """Checks whole tiles and those across images, each stride, and two blocks of channels."""
        launches = []
        for stride, width in (1, columns + 3), (2, 2 * arch.ragged), (3, 5):
            windows = Window1D(2, 1, 1, 1, 0), Window1D(2, stride, 1, 1, 1)
            layer = ConvShape(2, 2, width, 1, 3, rows + 1, windows)
            x, weights, bias = (
                numbers(*layer.input_shape),
                numbers(*layer.filter_shape),
                numbers(rows + 1),
            )
            filters = Filters(arch.known(weights), arch.known(bias))
            y = arch.expected(convolved(layer, x, weights, bias))
            launches.append(_launch(arch, layer, (arch.known(x), filters, y), columns, 2))
        return launches

    files = ["cpu_tiles.cl", "conv_columns_cpu.cl"]
    return arch.source(files, check, None, **arch.variant.tunables(), ROOM=_ROOM)
