"""Chooses how to do a convolution, from estimates in floating-point operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ...plan.tasks import Launch
from ...plan.tiles import round_up
from ...plan.views import View
from ...plan.windows import ConvShape
from . import direct, thin, winograd
from .arch import Arch, Epilogue
from .filters import Filters

# What each of these takes for one element, as the operations that a product does in that time.
MOVE_COST = 24
_DEPTHWISE_TAP_COST = 8
_PATCH_COST = 40  # transforming or restoring
_WEIGHT_COST = 16  # fetching from main memory
_NEW_WEIGHT_COST = 120  # packing or transforming
# Winograd rounds more, and its weights take more room, so it must promise a clear gain.
_WINOGRAD_MARGIN = 1.1


Convolve = Callable[
    [Arch, ConvShape, View, Filters, Epilogue], list[Launch]
]  # of channels-last images


class Method(NamedTuple):
    """A way to do a convolution, and its estimated cost."""

    convolve: Convolve
    work: float


@functools.lru_cache(maxsize=1024)
def choose_method(
    arch: Arch, layer: ConvShape, keeps_weights: bool, may_grow: bool = True
) -> Method:
    """Picks the cheapest method. `may_grow` allows weights that take up to four times the room."""
    moving = MOVE_COST * (math.prod(layer.input_shape) + math.prod(layer.output_shape))
    if layer.inputs == layer.outputs == 1:
        taps = layer.pixels * layer.depth * arch.padded(layer.groups)
        return Method(thin.convolve_depthwise, moving + _DEPTHWISE_TAP_COST * taps)
    outputs = layer.groups * round_up(layer.outputs, direct.panel_width(arch, layer.outputs))
    per_weight = _WEIGHT_COST if keeps_weights else _NEW_WEIGHT_COST

    def product(rows: int, depth: int) -> int:
        return (2 * round_up(rows, arch.variant.tile_multiple[0]) + per_weight) * depth * outputs

    method = Method(direct.convolve, moving + product(layer.pixels, layer.depth))
    if may_grow and winograd.applies_to(arch, layer):
        patches = winograd.patch_count(layer)
        channels = sum(arch.padded(layer.groups * count) for count in (layer.inputs, layer.outputs))
        each = product(patches, layer.inputs) + _PATCH_COST * patches * channels
        work = moving + winograd.POINTS * each
        if _WINOGRAD_MARGIN * work < method.work:
            return Method(winograd.convolve, work)
    return method
