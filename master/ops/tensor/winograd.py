"""Convolution in fewer products: kernels/conv_winograd.cl."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...plan.tasks import OUTPUT, Derived, Launch, Source
from ...plan.tiles import ceiling, even_parts
from ...plan.views import View
from ...plan.windows import ConvShape, Window1D
from . import direct
from .activations import examples
from .answers import known_images, numbers, seen_by_windows
from .arch import Arch, Epilogue, image_parameters, window_parameters
from .expressions import Expression
from .filters import Filters

POINTS = 36
_FINITE_POINTS = 0, 0.625, -0.625, 1.5, -1.5


def applies_to(arch: Arch, layer: ConvShape) -> bool:
    """Whether it can do the layer: 3x3 or 5x5 at stride 1, and not on VC4CL.

    VC4CL cannot be trusted with the 36 vectors of a patch.
    """
    down, across = layer.windows
    return down[:3] == across[:3] in ((3, 1, 1), (5, 1, 1)) and not arch.is_videocore


def patch_count(layer: ConvShape) -> int:
    side, (images, _, height, width) = 7 - layer.windows[0].taps, layer.output_shape
    return images * ceiling(height, side) * ceiling(width, side)


def convolve(
    arch: Arch, layer: ConvShape, x: View, filters: Filters, result: Epilogue
) -> list[Launch]:
    source = _source(arch, layer.windows[0].taps, result.curve)
    panel = direct.panel_width(arch, layer.outputs)
    rows = layer.groups * ceiling(layer.outputs, panel) * (layer.inputs + 1)
    transform = _transform_filters(arch, source, layer, filters, OUTPUT, panel)
    weights = Derived(POINTS * rows * panel * arch.dtype.itemsize, transform, lasting=True)

    inputs, outputs = (POINTS * layer.groups * count for count in (layer.inputs, layer.outputs))
    round_bytes = arch.round_for(weights.nbytes)
    patches = patch_count(layer)
    count = ceiling(patches * (inputs + outputs) * arch.dtype.itemsize, round_bytes)
    rounds = even_parts(patches, count, min(arch.variant.tile_multiple[0], ceiling(patches, count)))
    before = arch.scratch("patches", len(rounds[0]) * inputs)
    after = arch.scratch("products", len(rounds[0]) * outputs)
    launches = []
    for part in rounds:
        points = ConvShape(
            len(part), 1, 1, POINTS * layer.groups, *layer[4:6], (Window1D(), Window1D())
        )
        factors = View.channels_last(before, points.input_shape)
        products = Epilogue(View.channels_last(after, points.output_shape))
        launches += [
            _transform_patches(arch, source, layer, x, before, part),
            direct.convolve_packed(arch, points, factors, weights, products),
            _restore_patches(arch, source, layer, after, filters, result, part),
        ]
    return launches


def _transform_filters(
    arch: Arch, source: Source, layer: ConvShape, filters: Filters, target: Any, panel: int
) -> Launch:
    table = layer.groups * ceiling(layer.outputs, panel) * (layer.inputs + 1), panel
    parameters = *filters.parameters(layer), target, layer.inputs, layer.outputs
    return arch.over_table(source, "transform_filters", table, *parameters, weight=POINTS)


def _transform_patches(
    arch: Arch, source: Source, layer: ConvShape, x: View, target: Any, part: range
) -> Launch:
    window = window_parameters(layer.input_shape, layer.output_shape, layer.windows)
    parameters = *image_parameters(x), target, part.start, *window
    table = len(part), layer.input_shape[1]
    return arch.over_table(source, "transform_patches", table, *parameters, weight=POINTS)


def _restore_patches(
    arch: Arch,
    source: Source,
    layer: ConvShape,
    products: Any,
    filters: Filters,
    result: Epilogue,
    part: range,
) -> Launch:
    _, channels, height, width = layer.output_shape
    bias = filters.bias_parameters(products)
    parameters = products, *bias, part.start, height, width, *result.parameters(products)
    table = len(part), channels
    return arch.over_table(source, "restore_patches", table, *parameters, weight=POINTS)


@functools.cache
def _source(arch: Arch, taps: int, curve: Expression | None) -> Source:
    return arch.source(["conv_winograd.cl"], lambda: _check(arch, taps, curve), curve, TAPS=taps)


def _matrices(taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transforms of inputs, of taps and of products, from the points alone."""
    polynomial, points = np.polynomial.polynomial, np.array(_FINITE_POINTS)
    bases = [polynomial.polyfromroots(np.delete(points, n)) for n in range(5)]
    inputs = np.array([*(np.append(each, 0) for each in bases), polynomial.polyfromroots(points)])
    scales = np.array([[polynomial.polyval(point, each)] for point, each in zip(points, bases)])
    filters = np.vstack([np.vander(points, taps, increasing=True) / scales, np.eye(taps)[-1]])
    outputs = np.vstack([np.vander(points, 7 - taps, increasing=True), np.eye(7 - taps)[-1]]).T
    return inputs, filters, outputs


def _check(arch: Arch, taps: int, curve: Expression | None) -> list[Launch]:
    """Checks two patches, one of them cut short, with more channels than a vector holds."""
    source, side, channels = _source(arch, taps, curve), 7 - taps, arch.ragged
    windows = Window1D(taps), Window1D(taps, before=1)
    layer = ConvShape(1, 6, 6, 1, channels, channels, windows)
    of_inputs, of_taps, of_products = _matrices(taps)

    weights = numbers(channels, 1, taps, taps)
    panel = np.zeros((6, 6, 2, 2 * arch.width))
    panel[:, :, 1, :channels] = np.einsum("au,ouv,bv->abo", of_taps, weights[:, 0], of_taps)
    filters = Filters(arch.known(weights)), arch.expected(panel), 2 * arch.width
    launches = [_transform_filters(arch, source, layer._replace(inputs=1), *filters)]

    x = numbers(*layer.input_shape)
    seen = seen_by_windows(x, (Window1D(6), Window1D(6, side, 1, 1, side - 1)))[0, :, 0]
    patches = arch.expected(np.einsum("au,cjuv,bv->jabc", of_inputs, seen, of_inputs))
    launches.append(
        _transform_patches(arch, source, layer, known_images(arch, x), patches, range(2))
    )

    products, bias = numbers(2, 6, 6, channels) / 256, numbers(channels) / 4
    sums = np.einsum("ua,jabc,vb->cujv", of_products, products, of_products)
    sums = sums.reshape(1, channels, side, -1)[..., : side + 1] + bias[:, None, None]
    for activation in examples(curve):
        residual = numbers(*layer.output_shape) + 3 * bool(activation.curve)
        y = known_images(arch, activation.of(sums + residual), is_expected=True)
        result = Epilogue(y, known_images(arch, residual), activation)
        given = arch.known(products), Filters(None, arch.known(bias))
        launches.append(_restore_patches(arch, source, layer, *given, result, range(2)))
    return launches
