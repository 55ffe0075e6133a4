"""Convolutions with few outputs in a group: depthwise ones, and those of NCHW planes.

The kernels are conv_depthwise.cl, conv_strips_cpu.cl and conv_planes.cl.
"""

from __future__ import annotations

from typing import Any

from ...plan.tasks import Launch
from ...plan.tiles import ceiling
from ...plan.views import View
from ...plan.windows import ConvShape, Window1D
from .activations import IDENTITY, examples
from .answers import convolved, known_convolution, numbers
from .arch import Arch, Epilogue, image_parameters, program, window_parameters
from .expressions import Expression
from .filters import Filters, packed

_FEW_OUTPUTS = 4
_LONG_ROW_VECTORS = 8
# As in conv_strips_cpu.cl: the pixels of a strip, and the taps, stride and dilation across.
_STRIP, _STRIP_WINDOWS = 7, [(taps, stride, 1) for taps in (3, 5) for stride in (1, 2)]


def convolve_depthwise(
    arch: Arch, layer: ConvShape, x: View, filters: Filters, result: Epilogue
) -> list[Launch]:
    together, across = layer._replace(groups=1, outputs=layer.groups), layer.windows[1]
    parameters = (
        *image_parameters(x),
        packed(arch, together, filters, arch.padded(layer.groups)),
        *window_parameters(layer.input_shape, layer.output_shape, layer.windows),
        *result.parameters(x.buffer),
    )
    if arch.is_cpu and layer.groups >= arch.width and across[:3] in _STRIP_WINDOWS:
        images, channels, height, width = layer.output_shape
        source, table = (
            _strips_source(arch, result.curve),
            (images * height * ceiling(width, _STRIP), 1),
        )
        weight = _STRIP * channels * layer.depth
        return [
            arch.over_table(source, "convolve_strips", table, *parameters, channels, weight=weight)
        ]
    source, table = _depthwise_source(arch, result.curve), (layer.pixels, layer.groups)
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


def _check_strips(arch: Arch, curve: Expression | None) -> list[Launch]:
    launches = []
    for number, activation in enumerate(examples(curve)):
        windows = Window1D(2, 1, 2, 1, 0), Window1D(*_STRIP_WINDOWS[number % 4], 1, 2)
        layer = ConvShape(1, 3, 17, arch.ragged, 1, 1, windows)
        given = known_convolution(arch, layer, activation, number > 1, curve)
        launches += convolve_depthwise(arch, layer, *given)
    return launches


def _check_planes(arch: Arch) -> list[Launch]:
    windows = Window1D(2, 2, 1, 1, 0), Window1D(2, 1, 2, 1, 1)
    layer = ConvShape(1, 3, 6 * arch.width + 1, 2, 2, 1, windows)
    x, weights, bias = numbers(*layer.input_shape), numbers(*layer.filter_shape), numbers(2)
    y = arch.expected(convolved(layer, x, weights, bias))
    filters = Filters(arch.known(weights), arch.known(bias))
    return [convolve_planes(arch, layer, arch.known(x), filters, y)]


_depthwise_source = program(["conv_depthwise.cl"], _check_depthwise)
_strips_source = program(["cpu_tiles.cl", "conv_strips_cpu.cl"], _check_strips)
_planes_source = program(["conv_planes.cl"], _check_planes)
