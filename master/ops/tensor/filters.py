"""A convolution's weights, and their packed form: kernels/conv_pack.cl."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...plan.tasks import OUTPUT, Derived, Source
from ...plan.tiles import ceiling
from ...plan.windows import Layer
from .kit import Kit


class Filters(NamedTuple):
    """Buffers that hold dense OIHW weights, and a bias for each output or none."""

    weights: Any
    bias: Any = None

    @property
    def bias_parameters(self) -> tuple[Any, bool]:
        return self.bias or self.weights, self.bias is not None


def packed(kit: Kit, source: Source, layer: Layer, filters: Filters, panel: int) -> Derived:
    """`source` is a program that includes conv_pack.cl."""
    taps = layer.depth // layer.inputs
    rows = layer.groups * ceiling(layer.outputs, panel) * (layer.depth + 1)
    rows += ceiling(layer.windows[1].taps * layer.inputs, panel)
    parameters = filters.weights, *filters.bias_parameters, OUTPUT, *layer[3:6], taps
    launch = kit.over_table(source, "pack_filters", (rows, panel), *parameters)
    return Derived(rows * panel * kit.dtype.itemsize, launch, lasting=True)
