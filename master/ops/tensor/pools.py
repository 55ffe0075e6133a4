"""Pooling: kernels/tensor_pool.cl."""

from __future__ import annotations

import numpy as np

from ...plan.tasks import Launch
from ...plan.views import View
from ...plan.windows import Window1D, Windows
from .answers import known_images, numbers, seen_by_windows
from .arch import Arch, image_parameters, program, window_parameters

KINDS = "maximum", "sum", "mean", "padded_mean"  # in the order of the enum in tensor_pool.cl


def pool(arch: Arch, kind: str, y: View, x: View, windows: Windows) -> Launch:
    """Pools `x` into `y`, which is channels-last and fills its buffer.

    The last windows may reach past the padding.
    """
    down, across = windows
    return arch.over_table(
        _source(arch),
        "pool",
        (y.size // y.shape[1], y.shape[1]),
        *(*image_parameters(x), y.buffer, KINDS.index(kind)),
        *(x.shape[2] + down.after, x.shape[3] + across.after),
        *window_parameters(x.shape, y.shape, windows),
        weight=down.taps * across.taps,
    )


def _check(arch: Arch) -> list[Launch]:
    x, windows = (
        numbers(2, arch.ragged, 3, 3),
        (Window1D(2, 2, 1, 1, 0), Window1D(2, 1, 2, 0, 1)),
    )
    seen = seen_by_windows(x, windows, np.nan)
    answers = [reduce(seen, (4, 5)) for reduce in (np.nanmax, np.nansum, np.nanmean)]
    return [
        pool(arch, kind, known_images(arch, y, True), known_images(arch, x), windows)
        for kind, y in zip(KINDS, [*answers, answers[1] / 4])
    ]


_source = program(["tensor_pool.cl"], _check)
