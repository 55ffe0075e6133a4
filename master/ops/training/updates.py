"""An optimiser's step: kernels/train_update.cl."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...plan.tasks import Launch
from ..tensor.answers import numbers
from ..tensor.arch import Arch, program

RULES = "momentum", "nesterov", "adam"  # in the order of the enum in train_update.cl


class Settings(NamedTuple):
    """The kernel's parameters of these names, as numbers or variables."""

    rate: Any
    keep_first: Any
    keep_second: Any = 0.0
    take_second: Any = 0.0
    epsilon: Any = 0.0


class Learnt(NamedTuple):
    """The buffers that a step reads and writes."""

    buffers: Sequence[Any]  # weights, moments, and their next values, which may be the same
    size: int  # of the learnt weights


def update(
    arch: Arch,
    rule: str,
    learnt: Learnt,
    part: range,
    gradient: tuple[Any, int],
    decay: Any,
    settings: Settings,
) -> Launch:
    """Updates the weights in `part`. `gradient` is a buffer, and where in it theirs starts."""
    places = *learnt.buffers, part.start, learnt.size, *gradient
    parameters = *places, RULES.index(rule), decay, *settings
    return arch.over_table(_source(arch), "update", (1, len(part)), *parameters, weight=3)


def _check(arch: Arch) -> list[Launch]:
    size, launches = arch.ragged, []
    weights, gradient, first, second = abs(numbers(4, size)) + 0.5
    slope = gradient + weights / 4
    velocity, squares = first / 2 + slope, second * 0.75 + slope**2 / 4
    answers = [
        (velocity, velocity, second),
        (slope + velocity / 2, velocity, second),
        ((first + slope) / 2 / (np.sqrt(squares) + 1), (first + slope) / 2, squares),
    ]
    for rule, (step, *moments) in zip(RULES, answers):
        new_weights = arch.expected(weights - 2 * step, weights)
        learnt = Learnt([new_weights, arch.expected(moments, [first, second])] * 2, size)
        given = (arch.known(gradient), 0), 0.25, Settings(2.0, 0.5, 0.75, 0.25, 1.0)
        launches.append(update(arch, rule, learnt, range(size), *given))
    return launches


_source = program(["train_update.cl"], _check)
