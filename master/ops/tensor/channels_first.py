"""Convolution of NCHW images, in rounds that turn a few images or rows channels-last and back."""

from __future__ import annotations

import functools
import math

from ...plan.tasks import Launch, Port
from ...plan.tiles import ceiling
from ...plan.views import View
from ...plan.windows import ConvShape, Cuts, cut_layer
from . import maps, thin
from .arch import Arch, Epilogue
from .filters import Filters
from .methods import Convolve


@functools.lru_cache(maxsize=256)
def convolve_channels_first(
    arch: Arch, layer: ConvShape, convolve: Convolve, has_bias: bool
) -> list[Launch]:
    """Returns the launches. Their ports are the input, the output, the weights and the bias."""
    shapes = layer.input_shape, layer.output_shape, layer.filter_shape, layer.filter_shape[:1]
    x, y, weights, bias = (
        Port(number, math.prod(shape) * arch.dtype.itemsize) for number, shape in enumerate(shapes)
    )
    filters = Filters(weights, bias if has_bias else None)
    if thin.suits_planes(arch, layer):
        return [thin.convolve_planes(arch, layer, x, filters, y)]
    rounds = ceiling(x.nbytes + y.nbytes, arch.round_for(weights.nbytes))
    launches = []
    for part in cut_layer(layer, Cuts(rounds, 1), 1):
        source = View.dense(x, layer.input_shape).sliced(0, part.images).sliced(2, part.input_rows)
        target = View.dense(y, layer.output_shape).sliced(0, part.images).sliced(2, part.rows)
        inputs, outputs = source, target
        if not source.has_inner_channels:
            inputs = View.channels_last(arch.scratch("inputs", source.size), source.shape)
            launches += maps.copy(arch, inputs, source)
        if not target.pixel_step:
            outputs = View.channels_last(arch.scratch("outputs", target.size), target.shape)
        launches += convolve(arch, part.layer, inputs, filters, Epilogue(outputs))
        if outputs is not target:
            launches += maps.copy(arch, target, outputs)
    return launches
