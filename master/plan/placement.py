"""How cluster arrays are divided among devices, and when that is worth changing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

D = TypeVar("D", bound=Hashable)

_CLEAR_GAIN = 0.9  # measured rates are noisy
_EXPECTED_REPEATS = 8  # what has been launched n times is likely to be launched several n more
_PATIENCE_SECONDS = 0.25  # a split that works is left alone until it has lost this much

_numbers = itertools.count()


class Placement(Generic[D]):
    """Each device's share of every launch, in order along the range.

    Other shares are taken up once keeping these has cost about as much as the move would. All
    kernels on the arrays have a say, so a brief one cannot undo what a long one needs.
    """

    def __init__(self, shares: dict[D, float]) -> None:
        self.shares = self._wish = shares
        self.number = next(_numbers)
        self._regret = 0.0

    def reconsider(
        self,
        ideal: dict[D, float],
        seconds: Callable[[dict[D, float]], float],
        move_seconds: Callable[[dict[D, float]], float],
    ) -> None:
        """`ideal` suits this launch best. It would take `seconds`, which may be infinite."""
        if not self._regret:
            self._wish = ideal
        self._regret = max(
            self._regret + _CLEAR_GAIN * seconds(self.shares) - seconds(self._wish), 0
        )
        if self._regret:
            patience = _PATIENCE_SECONDS if len(self.shares) > 1 else 0
            if self._regret > patience + move_seconds(self._wish) / _EXPECTED_REPEATS:
                self.shares, self._regret = self._wish, 0
