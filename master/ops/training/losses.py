"""Losses and their gradients: kernels/train_loss.cl."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...plan.tasks import Launch, Source
from ...plan.views import View
from ..tensor.answers import numbers
from ..tensor.arch import Arch

_WEIGHT = 16  # an output takes as long as copying this many elements


def loss(
    arch: Arch, kind: str, y: View, targets: View, weights: View | None, scale: Any, *results: Any
) -> Launch:
    """Computes each sample's loss and its gradient, into the two `results`.

    The views are matrices with a row for each sample.
    """
    samples, outputs = y.shape
    given = (weights or targets).broadcast(y.shape)
    return arch.over_table(
        _source(arch, kind),
        "loss",
        (1, samples),
        *(y.buffer, targets.buffer, targets.start, given.buffer, given.start, *given.steps),
        *(weights is not None, outputs, scale, *results),
        weight=_WEIGHT * outputs,
    )


@functools.cache
def _source(arch: Arch, kind: str) -> Source:
    def matrix(values: np.ndarray) -> View:
        return View.dense(arch.known(values), values.shape)

    def check() -> list[Launch]:
        y, right = numbers(arch.ragged, 3), np.arange(arch.ragged)[:, None] % 3
        hot, weights = np.equal(right, range(3)), abs(y) + 1
        chances = np.exp(y) / np.exp(y).sum(1, keepdims=True)
        targets, given, losses, dy = {
            "softmax": (right, weights[:, :1], -np.log(chances) * hot, chances - hot),
            "logistic": (hot, None, np.logaddexp(y, 0) - y * hot, 1 / (1 + np.exp(-y)) - hot),
            "squared": (hot, weights, (y - hot) ** 2, 2 * (y - hot)),
        }[kind]
        factor, view = (1, None) if given is None else (given, matrix(given))
        results = arch.expected((losses * factor).sum(1)), arch.expected(dy * factor / 2)
        return [loss(arch, kind, matrix(y), matrix(targets), view, 0.5, *results)]

    return arch.source(["train_loss.cl"], check, KIND=kind.upper())
