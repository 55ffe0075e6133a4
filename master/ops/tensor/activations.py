"""Functions that a kernel applies to each result as it writes it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_erf = np.vectorize(math.erf)

# What each must give, for known-answer checks. The first five are in every program, in the order
# of the enum in tensor_common.cl; each of the others is a CURVE there.
FORMULAS: dict[str, Callable[[Any, float, float], Any]] = {
    "identity": lambda x, alpha, beta: x,
    "clamp": lambda x, alpha, beta: np.minimum(np.maximum(x, alpha), beta),
    "leaky": lambda x, alpha, beta: np.where(x < 0, alpha * x, x),
    "hard_sigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "hard_swish": lambda x, alpha, beta: x * np.clip(alpha * x + beta, 0, 1),
    "sigmoid": lambda x, alpha, beta: 1 / (1 + np.exp(-x)),
    "swish": lambda x, alpha, beta: x / (1 + np.exp(-x)),
    "tanh": lambda x, alpha, beta: np.tanh(x),
    "elu": lambda x, alpha, beta: np.where(x < 0, alpha * np.expm1(x), x),
    "softplus": lambda x, alpha, beta: np.logaddexp(x, 0),
    "erf": lambda x, alpha, beta: _erf(x),
    "gelu": lambda x, alpha, beta: x / 2 * (1 + _erf(alpha * x)),
    "exp": lambda x, alpha, beta: np.exp(x),
    "log": lambda x, alpha, beta: np.log(x),
    "log1p": lambda x, alpha, beta: np.log1p(x),
    "sqrt": lambda x, alpha, beta: np.sqrt(x),
    "power": lambda x, alpha, beta: x**alpha,
}
_PLAIN = list(FORMULAS)[:5]


class Activation(NamedTuple):
    """One of FORMULAS, with its two constants."""

    name: str = "identity"
    alpha: float = -math.inf
    beta: float = math.inf

    @property
    def curve(self) -> str | None:
        """Its name if it needs a program built for it, or None if every program has it."""
        return None if self.name in _PLAIN else self.name

    @property
    def parameters(self) -> tuple[int, float, float]:
        code = len(_PLAIN) if self.curve else _PLAIN.index(self.name)
        return code, float(self.alpha), float(self.beta)

    def of(self, values: Any) -> Any:
        return FORMULAS[self.name](values, self.alpha, self.beta)


IDENTITY = Activation()
RELU = Activation("clamp", 0)


def examples(curve: str | None) -> list[Activation]:
    """Lists one activation of each kind that a program holds."""
    plain = [IDENTITY, *(Activation(name, 0.25, 0.75) for name in _PLAIN[1:])]
    return [*plain, Activation(curve, 0.5)] if curve else plain
