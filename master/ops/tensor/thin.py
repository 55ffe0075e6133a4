"""Convolutions with few outputs in a group: kernels/conv_depthwise.cl and conv_planes.cl."""

from __future__ import annotations

from typing import Any

from ...plan.tasks import Launch
from ...plan.views import View
from ...plan.windows import ConvShape, Window1D
from .activations import IDENTITY, examples
from .answers import convolved, known_convolution, numbers
from .arch import Arch, Epilogue, image_parameters, program, window_parameters
from .expressions import Expression
from .filters import Filters, packed

_FEW_OUTPUTS = 4
_LONG_ROW_VECTORS = 8


def convolve_depthwise(
    arch: Arch, layer: ConvShape, x: View, filters: Filters, result: Epilogue
) -> list[Launch]:
    source = _depthwise_source(arch, result.curve)
    together = layer._replace(groups=1, outputs=layer.groups)
    parameters = (
        *image_parameters(x),
        packed(arch, source, together, filters, arch.padded(layer.groups)),
        *window_parameters(layer.input_shape, layer.output_shape, layer.windows),
        *result.parameters(x.buffer),
    )
    table = layer.pixels, layer.groups
    return [arch.over_table(source, "convolve_depthwise", table, *parameters, weight=layer.depth)]


def suits_planes(arch: Arch, layer: ConvShape) -> bool:
    is_long = layer.output_shape[3] >= _LONG_ROW_VECTORS * arch.width
    return is_long and layer.outputs <= _FEW_OUTPUTS and layer.windows[1].stride == 1


def convolve_planes(arch: Arch, layer: ConvShape, x: Any, filters: Filters, y: Any) -> Launch:
    """Convolves dense NCHW images where they lie. `x` and `y` are buffers; the filters are OIHW."""
    images, channels, height, width = layer.output_shape
    return arch.over_table(
        _planes_source(arch),
        "convolve_planes",
        (images * height * channels, width),
        *(x, filters.weights, *filters.bias_parameters(x), y, *layer[3:6]),
        *window_parameters(layer.input_shape, layer.output_shape, layer.windows),
        weight=layer.depth,
    )


def _check_depthwise(arch: Arch, curve: Expression | None) -> list[Launch]:
    windows = Window1D(2, 1, 2, 1, 0), Window1D(2, 2, 1, 0, 1)
    wide = ConvShape(1, 3, 3, 5 * arch.width + 1, 1, 1, windows)
    narrow = ConvShape(2, 2, 1, 3, 1, 1, windows)
    cases = [(wide, IDENTITY, False), *((narrow, each, True) for each in examples(curve))]
    return [
        convolve_depthwise(arch, case[0], *known_convolution(arch, *case, curve))[0]
        for case in cases
    ]


def _check_planes(arch: Arch) -> list[Launch]:
    windows = Window1D(2, 2, 1, 1, 0), Window1D(2, 1, 2, 1, 1)
    layer = ConvShape(1, 3, 6 * arch.width + 1, 2, 2, 1, windows)
    x, weights, bias = numbers(*layer.input_shape), numbers(*layer.filter_shape), numbers(2)
    y = arch.expected(convolved(layer, x, weights, bias))
    filters = Filters(arch.known(weights), arch.known(bias))
    return [convolve_planes(arch, layer, arch.known(x), filters, y)]


_depthwise_source = program(["conv_pack.cl", "conv_depthwise.cl"], _check_depthwise)
_planes_source = program(["conv_planes.cl"], _check_planes)
