"""Sums of rows and of partial results: kernels/train_sums.cl."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import OUTPUT, Launch, Scratch
from ...plan.tiles import ceiling
from ..tensor.answers import numbers
from ..tensor.arch import Arch, program

_CPU_SLICE_BYTES = 32 << 10  # it is read once for each vector across, so it should stay in cache


class Total(NamedTuple):
    """Where a sum goes. Its start may be a variable."""

    buffer: Any
    start: Any = 0
    accumulate: bool = False


class AllReduce(NamedTuple):
    """A mark among launches: here the devices add up their contents of a buffer, for all to use."""

    buffer: Scratch
    size: int
    is_moments: bool = False


def slicing(arch: Arch, pixels: int, channels: int) -> tuple[int, int]:
    """How many slices the pixels are summed in, and the length of each."""
    each = math.isqrt(pixels)
    if arch.is_cpu:
        in_cache = _CPU_SLICE_BYTES // (channels * arch.dtype.itemsize)
        each = max(min(in_cache, 8 * each), each // 2, 16)
    return ceiling(pixels, each), each


def add_parts(
    arch: Arch, parts: Any, count: int, table: tuple[int, int], total: Total, row_step: int = 0
) -> Launch:
    """Adds up `count` tables that follow one another. Their rows may be padded to `row_step`."""
    rows, columns = table
    if row_step in (0, columns):
        table, row_step = (1, rows * columns), columns
    parameters = parts, count, rows * row_step, row_step, *total
    return arch.over_table(_source(arch), "add_parts", table, *parameters, weight=count + 1)


def clear(arch: Arch, buffer: Any, size: int) -> Launch:
    return add_parts(arch, buffer, 0, (1, size), Total(buffer))


def sum_rows(arch: Arch, x: Any, table: tuple[int, int], total: Total) -> Launch:
    pixels, channels = table
    count, each = slicing(arch, pixels, channels)
    parameters = x, OUTPUT, pixels, each
    launch = arch.over_table(
        _source(arch), "sum_slices", (count, channels), *parameters, weight=each
    )
    return add_parts(arch, arch.derived(count * channels, launch), count, (1, channels), total)


def _check(arch: Arch) -> list[Launch]:
    x, parts = numbers(19, arch.ragged), numbers(2, 3, 4)
    before = numbers(7)
    after = before + np.append(0, parts[..., :2].sum(0))
    total = Total(arch.expected(after, before), 1, True)
    return [
        sum_rows(arch, arch.known(x), x.shape, Total(arch.expected(x.sum(0)))),
        add_parts(arch, arch.known(parts), 2, (3, 2), total, 4),
        clear(arch, arch.expected([0, 0, 0]), 3),
    ]


_source = program(["train_sums.cl"], _check)
