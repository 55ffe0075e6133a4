"""Convolution of NCHW images: as they lie, or in rounds that turn a few channels-last and back."""

from __future__ import annotations

import functools
import math

from ...plan.tasks import Launch, Port
from ...plan.tiles import ceiling
from ...plan.views import View
from ...plan.windows import ConvShape, Cuts, cut_layer
from . import columns, maps, thin
from .arch import Arch, Epilogue
from .filters import Filters
from .methods import MOVE_COST, Convolve, choose_method

_TURNING_COST = 2 * MOVE_COST  # for each element, since it reads or writes across the planes


def choose(
    arch: Arch, layer: ConvShape, keeps_weights: bool, may_grow: bool
) -> tuple[Convolve | None, float]:
    """Picks a method for channels-last images, or None for images as they lie, with its work."""
    elements = math.prod(layer.input_shape) + math.prod(layer.output_shape)
    convolve, work = choose_method(arch, layer, keeps_weights, may_grow)
    turned, unturned = (
        work + _TURNING_COST * elements,
        columns.work(arch, layer) + MOVE_COST * elements,
    )
    return (convolve, turned) if turned <= unturned else (None, unturned)


@functools.lru_cache(maxsize=256)
def convolve_channels_first(
    arch: Arch, layer: ConvShape, convolve: Convolve | None, has_bias: bool
) -> list[Launch]:
    """Returns the launches. Their ports are the input, the output, the weights and the bias."""
    shapes = layer.input_shape, layer.output_shape, layer.filter_shape, layer.filter_shape[:1]
    x, y, weights, bias = (
        Port(number, math.prod(shape) * arch.dtype.itemsize) for number, shape in enumerate(shapes)
    )
    filters = Filters(weights, bias if has_bias else None)
    if thin.suits_planes(arch, layer):
        return [thin.convolve_planes(arch, layer, x, filters, y)]
    if not convolve:
        return [columns.convolve(arch, layer, x, filters, y)]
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
