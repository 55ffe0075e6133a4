"""A convolution's weights, and their packed form: kernels/conv_pack.cl."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...plan.tasks import OUTPUT, Derived, Source
from ...plan.tiles import ceiling
from ...plan.windows import ConvShape
from .arch import Arch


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


def packed(arch: Arch, source: Source, layer: ConvShape, filters: Filters, panel: int) -> Derived:
    """Packs filters into panels, with a program that includes conv_pack.cl."""
    rows = layer.groups * ceiling(layer.outputs, panel) * (layer.depth + 1)
    rows += ceiling(layer.windows[1].taps * layer.inputs, panel)
    bias = filters.bias_parameters(filters.weights)
    parameters = *filters.parameters(layer), *bias, OUTPUT, *layer[3:6], layer.taps
    launch = arch.over_table(source, "pack_filters", (rows, panel), *parameters)
    return Derived(rows * panel * arch.dtype.itemsize, launch, lasting=True)
