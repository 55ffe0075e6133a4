"""Unfolds images into their windows, and folds gradients back: kernels/tensor_windows.cl.

Views are NCHW.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...plan.tasks import Launch
from ...plan.tiles import ceiling
from ...plan.views import Shape, View
from ...plan.windows import Window1D, Windows
from .answers import known_images, numbers, seen_by_windows
from .arch import Arch, image_parameters, program, window_parameters


def pooled_shape(shape: Shape, windows: Windows) -> Shape:
    return (*shape[:2], *(window.outputs(n) for window, n in zip(windows, shape[2:])))


def unfold(arch: Arch, x: View, windows: Windows, target: Any) -> Launch:
    """Writes a row for each window, in the order of a filter's weights (im2col)."""
    (down, across), seen = windows, pooled_shape(x.shape, windows)
    table = seen[0] * seen[2] * seen[3] * down.taps, across.taps * x.shape[1]
    parameters = *image_parameters(x), target, x.shape[1]
    return arch.over_table(
        _source(arch), "unfold", table, *parameters, *window_parameters(x.shape, seen, windows)
    )


def padded_shape(shape: Shape, windows: Windows) -> Shape:
    return (*shape[:2], *(n + each.before + each.after for each, n in zip(windows, shape[2:])))


def pad(arch: Arch, x: View, windows: Windows, y: View) -> Launch:
    """Copies images into `y` with their padding, by unfolding each padded line as one window."""
    down, across = windows
    lines = Window1D(1, 1, 1, *down[3:]), Window1D(y.shape[3], 1, 1, *across[3:])
    return unfold(arch, x, lines, y.buffer)


def pool_winners(arch: Arch, x: View, windows: Windows, y: View, winners: Any) -> Launch:
    """Takes each window's maximum, and notes in `winners` which tap it was."""
    window = window_parameters(x.shape, y.shape, windows)
    parameters = *image_parameters(x), y.buffer, winners, x.shape[1], *window
    taps = windows[0].taps * windows[1].taps
    return arch.over_table(_source(arch), "pool_winners", _lines(arch, y), *parameters, weight=taps)


def fold(arch: Arch, rows: Any, windows: Windows, dx: View) -> Launch:
    """Adds each row back into its window (col2im), which is the gradient of `unfold`."""
    channels = dx.shape[1]
    steps = windows[0].taps * windows[1].taps * channels, channels
    return _fold(arch, (rows, *steps, rows, False, 1.0), windows, dx)


def unpool(arch: Arch, dy: Any, winners: Any, windows: Windows, dx: View) -> Launch:
    """The gradient of a maximum, or if there are no `winners`, of a mean that counts padding."""
    scale = 1.0 if winners else 1 / (windows[0].taps * windows[1].taps)
    return _fold(arch, (dy, dx.shape[1], 0, winners or dy, bool(winners), scale), windows, dx)


def _fold(arch: Arch, owed: tuple[Any, ...], windows: Windows, dx: View) -> Launch:
    window = window_parameters(dx.shape, pooled_shape(dx.shape, windows), windows)
    parameters = *owed, dx.buffer, dx.shape[1], *window
    down, across = (ceiling(each.taps, each.stride) for each in windows)
    return arch.over_table(
        _source(arch), "fold", _lines(arch, dx), *parameters, weight=down * across
    )


def _lines(arch: Arch, view: View) -> tuple[int, int]:
    images, channels, height, width = view.shape
    return images * height, width * arch.padded(channels)


def _check(arch: Arch) -> list[Launch]:
    x, windows = (
        numbers(2, arch.ragged, 3, 3),
        (Window1D(2, 2, 1, 1, 0), Window1D(2, 1, 1, 0, 1)),
    )
    rows = seen_by_windows(x, windows).transpose(0, 2, 3, 4, 5, 1)
    seen = seen_by_windows(x, windows, -np.inf)
    largest = seen.max((4, 5))
    winners = seen.reshape(*largest.shape, -1).argmax(4)
    wins = (largest.reshape(2, -1, 1, 1, 6) == x[..., None]).sum(4)
    image, noted = known_images(arch, x), known_images(arch, winners).buffer
    results = known_images(arch, largest, True), known_images(arch, winners, True).buffer
    dy, dx = known_images(arch, largest).buffer, known_images(arch, x * wins, True)
    return [
        unfold(arch, image, windows, arch.expected(rows)),
        fold(arch, arch.known(rows), windows, known_images(arch, x * [1, 2, 2], True)),
        pool_winners(arch, image, windows, *results),
        unpool(arch, dy, noted, windows, dx),
    ]


_source = program(["tensor_windows.cl"], _check)
