"""Transposed convolution, which is also the gradient of a convolution's input."""

from __future__ import annotations

import math

from ...plan.graphs import inline_derived
from ...plan.tasks import Launch
from ...plan.tiles import ceiling
from ...plan.views import View
from ...plan.windows import POINT, ConvShape, Window1D
from . import folds, maps
from .arch import Arch, Epilogue
from .expressions import scalar
from .filters import Filters
from .methods import MOVE_COST, choose_method

WEIGHT_ORDER = 2, 3, 1, 0  # of the OIHW axes in memory, from the outermost


def convolve_transposed(
    arch: Arch, layer: ConvShape, y: View, x: View, weights: View
) -> list[Launch]:
    """Spreads `x`, which has the shape of the layer's outputs, over `y`, which has its inputs'.

    `y` is channels-last and fills its buffer. The weights are dense, in WEIGHT_ORDER.
    """
    if layer.groups > 1 or any(each.dilation > 1 or each.before < 0 for each in layer.windows):
        return _through_zeros(arch, layer, y, x, weights)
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
            return direct.convolve(arch, back, x, filters, Epilogue(y))
    filters = Filters(weights.buffer, None, weights.start, (layer.outputs, 1, 0))
    rows = View.channels_last(arch.scratch("rows", layer.pixels * layer.depth), spread.output_shape)
    launches = method.convolve(arch, spread, x, filters, Epilogue(rows))
    return [*launches, folds.fold(arch, rows.buffer, layer.windows, y)]


def _through_zeros(arch: Arch, layer: ConvShape, y: View, x: View, weights: View) -> list[Launch]:
    """Puts zeros between and around the pixels, and convolves with the filters turned round."""
    lengths = [n + window.reach - 1 for n, window in zip(y.shape[2:], layer.windows)]
    shape = *x.shape[:2], *lengths
    spaced = pixels = View.channels_last(arch.scratch("rows", math.prod(shape)), shape)
    for axis, (window, length) in enumerate(zip(layer.windows, lengths), 2):
        first, stride = window.reach - 1 - window.before, window.stride
        kept = range(x.shape[axis])[max(ceiling(-first, stride), 0) :]
        kept = range(kept.start, min(kept.stop, ceiling(length - first, stride)))
        x = x.sliced(axis, kept)
        pixels = pixels.sliced(
            axis, range(first + kept.start * stride, length, stride)[: len(kept)]
        )
    launches = maps.apply(arch, spaced, scalar(0, arch.dtype))
    launches += maps.copy(arch, pixels, x) if x.size else []

    given = weights.reshaped((layer.groups, layer.outputs, layer.inputs, layer.taps))
    assert given
    given = given.transposed((3, 1, 0, 2)).sliced(0, range(layer.taps)[::-1])
    turned = View.dense(arch.scratch("turned filters", given.size), given.shape)
    launches += maps.copy(arch, turned, given)
    filters = Filters(turned.buffer, None, 0, (1, turned.steps[1], turned.steps[0]))
    down, across = (Window1D(window.taps, 1, window.dilation) for window in layer.windows)
    sizes = layer.groups, layer.outputs, layer.inputs
    back = ConvShape(layer.images, lengths[0], lengths[1], *sizes, (down, across))
    convolution = choose_method(arch, back, False).convolve(
        arch, back, spaced, filters, Epilogue(y)
    )
    return launches + inline_derived(convolution, {})
