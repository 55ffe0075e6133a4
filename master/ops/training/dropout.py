"""Dropout: kernels/train_dropout.cl."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...plan.tasks import Launch
from ...plan.views import View
from ..tensor.answers import numbers
from ..tensor.arch import Arch, program

_DRAWS = 1 << 24
_GOLDEN = 0x9E3779B9


def drop_out(arch: Arch, rate: float, x: View, y: Any, key: Any, layer: int, slot: int) -> Launch:
    """Applies dropout. `slot` is the place of the first sample in the whole batch."""
    table = x.shape[0], x.size // x.shape[0]
    parameters = x.buffer, x.start, y, key, layer, slot, float(round(rate * _DRAWS)), 1 / (1 - rate)
    return arch.over_table(_source(arch), "drop_out", table, *parameters, weight=2)


def kept(rate: float, key: int, layer: int, slots: range, size: int) -> np.ndarray:
    """Works out on the master which elements `drop_out` keeps."""

    def mixed(words: np.ndarray) -> np.ndarray:
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            words = (words ^ words >> np.uint32(shift)) * np.uint32(factor)
        return words

    own = mixed(np.array([(key + layer * _GOLDEN) % 2**32], np.uint32))
    own = mixed(own + np.array(slots, np.uint32)[:, None])
    draws = mixed(np.arange(size, dtype=np.uint32) * np.uint32(_GOLDEN) ^ own)
    return np.asarray(draws >> np.uint32(8) >= round(rate * _DRAWS))


def _check(arch: Arch) -> list[Launch]:
    y = numbers(2, arch.ragged)
    given = View.dense(arch.known(y), y.shape)
    dropped = arch.expected(2 * y * kept(0.5, 7, 3, range(4, 6), y.shape[1]))
    return [drop_out(arch, 0.5, given, dropped, 7, 3, 4)]


_source = program(["train_dropout.cl"], _check)
