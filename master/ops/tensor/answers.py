"""Small examples for the known-answer checks, worked out on the master."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...plan.views import View
from ...plan.windows import ConvShape, Windows
from .activations import Activation
from .arch import Arch, Epilogue
from .expressions import Expression
from .filters import Filters


def numbers(*shape: int) -> np.ndarray:
    return np.random.RandomState(shape).uniform(-1, 1, shape)


def seen_by_windows(x: np.ndarray, windows: Windows, padding: float = 0) -> np.ndarray:
    """Lists each window's elements.

    They are indexed by image, channel, output row and column, and tap down and across.
    """
    down, across = windows
    padded = np.pad(x, [(0, 0), (0, 0), down[3:], across[3:]], constant_values=padding)
    seen = np.lib.stride_tricks.sliding_window_view(padded, (down.reach, across.reach), (2, 3))
    return seen[:, :, :: down.stride, :: across.stride, :: down.dilation, :: across.dilation]


def convolved(layer: ConvShape, x: np.ndarray, weights: np.ndarray, bias: Any) -> np.ndarray:
    seen = seen_by_windows(x, layer.windows)
    seen = seen.reshape(layer.images, layer.groups, layer.inputs, *seen.shape[2:])
    grouped = weights.reshape(layer.groups, layer.outputs, *weights.shape[1:])
    sums = np.einsum("ngcijuv,gocuv->ngoij", seen, grouped).reshape(layer.output_shape)
    return np.asarray(sums + np.reshape(bias, (-1, 1, 1)))


def known_images(arch: Arch, values: np.ndarray, is_expected: bool = False) -> View:
    encode = arch.expected if is_expected else arch.known
    return View.channels_last(encode(values.transpose(0, 2, 3, 1)), values.shape)


def known_convolution(
    arch: Arch, layer: ConvShape, activation: Activation, is_full: bool, curve: Expression | None
) -> tuple[View, Filters, Epilogue]:
    """Makes the operands and the answer of a check. If `is_full`, it has a bias and a residual."""
    x, weights = numbers(*layer.input_shape), numbers(*layer.filter_shape) / layer.depth**0.5
    bias, residual = numbers(len(weights)) * is_full, numbers(*layer.output_shape) * is_full
    if activation.curve:  # some take only positive numbers
        x, weights, bias, residual = abs(x), abs(weights), abs(bias), abs(residual) + is_full
    y = activation.of(convolved(layer, x, weights, bias) + residual)
    filters = Filters(arch.known(weights), arch.known(bias) if is_full else None)
    added = known_images(arch, residual) if is_full else None
    result = Epilogue(known_images(arch, y, True), added, activation, curve)
    return known_images(arch, x), filters, result
