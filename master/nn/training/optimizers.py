"""Optimisers' settings. Their steps are those of PyTorch's, and of SciPy's L-BFGS-B."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Union

from ...ops.training.updates import Settings
from .arguments import number, settle, whole


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, with optional momentum."""

    learning_rate: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _moments = 1  # for each weight

    def __post_init__(self) -> None:
        settle(
            self,
            learning_rate=number("learning_rate", self.learning_rate),
            momentum=1.0 if self.momentum == 1 else number("momentum", self.momentum, below=1),
            weight_decay=number("weight_decay", self.weight_decay),
            nesterov=bool(self.nesterov),
        )

    @property
    def _rule(self) -> str:
        return "nesterov" if self.nesterov else "momentum"

    def _settings(self, step: int) -> Settings:
        return Settings(self.learning_rate, self.momentum)


@dataclass(frozen=True)
class Adam:
    """The Adam optimiser. `weight_decay` is added to the gradient, as in PyTorch's Adam."""

    learning_rate: float = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    _moments, _rule = 2, "adam"

    def __post_init__(self) -> None:
        settle(
            self,
            learning_rate=number("learning_rate", self.learning_rate),
            beta_1=number("beta_1", self.beta_1, below=1),
            beta_2=number("beta_2", self.beta_2, below=1),
            epsilon=number("epsilon", self.epsilon, positive=True),
            weight_decay=number("weight_decay", self.weight_decay),
        )

    def _settings(self, step: int) -> Settings:
        """Returns the kernel's settings for a step, counted from 1, with bias correction."""
        root = math.sqrt(1 - self.beta_2**step)
        rate = self.learning_rate * root / (1 - self.beta_1**step)
        return Settings(rate, self.beta_1, self.beta_2, 1 - self.beta_2, self.epsilon * root)


@dataclass(frozen=True)
class LBFGS:
    """L-BFGS, over the whole training set. It ends once no gradient exceeds `tolerance`."""

    tolerance: float = 1e-4
    history: int = 10
    max_evaluations: int = 15000

    def __post_init__(self) -> None:
        settle(
            self,
            tolerance=number("tolerance", self.tolerance),
            history=whole("history", self.history),
            max_evaluations=whole("max_evaluations", self.max_evaluations),
        )


Stochastic = Union[SGD, Adam]
KINDS = SGD, Adam, LBFGS
