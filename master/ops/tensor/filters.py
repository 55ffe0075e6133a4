"""A convolution's weights, and their packed form: kernels/conv_pack.cl."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import OUTPUT, Derived, Known, Launch
from ...plan.tiles import ceiling, round_up
from ...plan.windows import ConvShape, Window1D
from .arch import Arch, program


class Filters(NamedTuple):
    """Buffers that hold weights, and a bias for each output or none."""

    weights: Any
    bias: Any = None
    start: int = 0
    steps: tuple[int, ...] | None = None  # between filters, inputs and taps, if not OIHW
    bias_start: int = 0

    def parameters(self, layer: ConvShape) -> tuple[Any, ...]:
        """The kernels' FILTER_PARAMETERS."""
        return self.weights, self.start, *(self.steps or (layer.depth, layer.taps, 1))

    def bias_parameters(self, stand_in: Any) -> tuple[Any, int, bool]:
        """The kernels' BIAS_PARAMETERS."""
        return self.bias or stand_in, self.bias_start, self.bias is not None


def packed(arch: Arch, layer: ConvShape, filters: Filters, panel: int) -> Derived | Known:
    """Packs filters into panels. The master does so for another program's known-answer check."""
    if isinstance(filters.weights, Known):
        return arch.known(_packed_here(arch, layer, filters, panel))
    launch = _pack(arch, layer, filters, panel, OUTPUT)
    return Derived(_rows(layer, panel) * panel * arch.dtype.itemsize, launch, lasting=True)


def _rows(layer: ConvShape, panel: int) -> int:
    zeros = ceiling(layer.windows[1].taps * layer.inputs, panel)
    return layer.groups * ceiling(layer.outputs, panel) * (layer.depth + 1) + zeros


def _pack(arch: Arch, layer: ConvShape, filters: Filters, panel: int, target: Any) -> Launch:
    bias = filters.bias_parameters(filters.weights)
    parameters = *filters.parameters(layer), *bias, target, *layer[3:6], layer.taps
    return arch.over_table(_source(arch), "pack_filters", (_rows(layer, panel), panel), *parameters)


def _packed_here(arch: Arch, layer: ConvShape, filters: Filters, panel: int) -> np.ndarray:
    """Packs known OIHW filters."""
    groups, inputs, outputs = layer[3:6]
    weights = np.frombuffer(filters.weights.before, arch.dtype).reshape(groups, outputs, inputs, -1)
    table = np.zeros((groups, round_up(outputs, panel), layer.depth + 1))
    table[:, :outputs, 1:] = weights.swapaxes(2, 3).reshape(groups, outputs, -1)
    if filters.bias:
        table[:, :outputs, 0] = np.frombuffer(filters.bias.before, arch.dtype).reshape(groups, -1)
    rows = table.reshape(-1, panel, layer.depth + 1).swapaxes(1, 2).reshape(-1, panel)
    return np.pad(rows, [(0, _rows(layer, panel) - len(rows)), (0, 0)])


def _check(arch: Arch) -> list[Launch]:
    layer = ConvShape(1, 2, 2, 2, 3, arch.ragged, (Window1D(2), Window1D(2)))
    weights, bias = (arch.known(np.sin(np.arange(2 * arch.ragged * n))) for n in (layer.depth, 1))
    return [
        _pack(arch, layer, each, panel, arch.expected(_packed_here(arch, layer, each, panel)))
        for each, panel in (
            (Filters(weights, bias), arch.width),
            (Filters(weights), 2 * arch.width),
        )
    ]


_source = program(["conv_pack.cl"], _check)
