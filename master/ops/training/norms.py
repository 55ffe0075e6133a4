"""Batch normalisation: kernels/train_norm.cl, which says what the buffers hold."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import OUTPUT, Derived, Launch
from ...plan.views import View
from ..tensor.answers import numbers
from ..tensor.arch import Arch, program
from .sums import slicing

MOMENTS, FACTORS, SUMS = 3, 4, 2  # rows


class Norm(NamedTuple):
    """A layer's weights: their buffer, and where its learnt and running ones start."""

    weights: Any
    start: int
    running: int
    channels: int
    momentum: float
    epsilon: float


def moments(arch: Arch, x: View, total: Any) -> Launch:
    parts, count = _by_slices(arch, "slice_moments", MOMENTS, x)
    return merge_moments(arch, parts, count, x.shape[1], total, False)


def merge_moments(
    arch: Arch, parts: Any, count: int, channels: int, total: Any, accumulate: bool
) -> Launch:
    parameters = parts, count, total, accumulate
    return arch.over_table(_source(arch), "merge_moments", (1, channels), *parameters, weight=count)


def factors(arch: Arch, norm: Norm, target: Any, batch: tuple[Any, Any] | None) -> Launch:
    """Computes each channel's scale and shift.

    In training, `batch` is its moments, and the buffer for the next running ones.
    """
    training = batch is not None, *(batch or (norm.weights, norm.weights))
    parameters = *norm[:3], *training, float(norm.momentum), float(norm.epsilon), target
    return arch.over_table(_source(arch), "norm_factors", (1, norm.channels), *parameters)


def partial_sums(arch: Arch, x: View, dy: Any, factors: Any) -> tuple[Derived, int]:
    """Sums the gradients over slices of the pixels. Returns the parts, and their number."""
    return _by_slices(arch, "slice_norm_sums", SUMS, x, dy, factors)


def pass_back(
    arch: Arch, x: View, dy: Any, factors: Any, sums: Any, pixels: int, dx: Any
) -> Launch:
    """Computes dx. `pixels` are those of the whole batch."""
    table = x.size // x.shape[1], x.shape[1]
    parameters = x.buffer, x.start, dy, factors, sums, 1 / pixels, dx
    return arch.over_table(_source(arch), "norm_back", table, *parameters, weight=2)


def _by_slices(arch: Arch, kernel: str, rows: int, x: View, *others: Any) -> tuple[Derived, int]:
    pixels, channels = x.size // x.shape[1], x.shape[1]
    count, each = slicing(arch, pixels, channels)
    parameters = x.buffer, x.start, *others, OUTPUT, pixels, each
    launch = arch.over_table(_source(arch), kernel, (count, channels), *parameters, weight=2 * each)
    return arch.derived(count * rows * channels, launch), count


def _check(arch: Arch) -> list[Launch]:
    channels = arch.ragged
    (x, dy), weights = numbers(2, 19, channels), abs(numbers(4, channels)) + 0.5
    view, mean, inverse = View.dense(arch.known(x), x.shape), x.mean(0), (x.var(0) + 1) ** -0.5
    summary = [np.full(channels, 19), mean, 19 * x.var(0)]
    answer = [weights[0] * inverse, weights[1] - mean * weights[0] * inverse, mean, inverse]
    running = [*weights[:2], (weights[2] + mean) / 2, (weights[3] + x.var(0, ddof=1)) / 2]
    normal = (x - mean) * inverse
    sums = [(dy * normal).sum(0), dy.sum(0)]
    dx = (dy - (sums[1] + normal * sums[0]) / 19) * answer[0]

    norm = Norm(arch.known(weights), 0, 2 * channels, channels, 0.5, 1)
    batch = arch.known(summary), arch.expected(running, weights)
    one_slice = view.buffer, 0, arch.known(dy), arch.known(answer), arch.expected(sums), 19, 19
    given = arch.known(dy), arch.known(answer), arch.known(sums)
    return [
        moments(arch, view, arch.expected(summary)),
        factors(arch, norm, arch.expected(answer), batch),
        arch.over_table(_source(arch), "slice_norm_sums", (1, channels), *one_slice),
        pass_back(arch, view, *given, 19, arch.expected(dx)),
    ]


_source = program(["train_norm.cl"], _check)
