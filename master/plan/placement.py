"""How cluster arrays are divided among devices, and when that is worth changing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

D = TypeVar("D", bound=Hashable)

_CLEAR_GAIN = 0.9  # measured rates are noisy
_EXPECTED_REPEATS = 8  # what has been launched n times is likely to be launched several n more
_PATIENCE_SECONDS = 0.25  # a split that works is left alone until it has lost this much

_SAME_PART = 0.9

Part = tuple[float, float]  # of an array: its start and stop, as fractions

_numbers = itertools.count()


class Placement(Generic[D]):
    """Each device's share of the part of the arrays that is in use, in order.

    Other shares are taken up once keeping these has cost about as much as the move would. All
    kernels on the arrays have a say, so a brief one cannot undo what a long one needs.
    """

    def __init__(self, shares: dict[D, float], part: Part = (0, 1)) -> None:
        self.shares, self._part = self._wish = shares, part
        self.number = next(_numbers)
        self._regret = 0.0

    def shares_of(self, part: Part) -> dict[D, float]:
        """A launch on less than the arrays' usual part runs where its bytes lie."""
        if not _is_less(part, self._part):
            return self.shares
        (start, stop), found = self._part, {}
        length = stop - start
        for device, share in self.shares.items():
            inside = min(start + share * length, part[1]) - max(start, part[0])
            start += share * length
            if inside > (1 - _SAME_PART) / len(self.shares) * (part[1] - part[0]):
                found[device] = inside
        total = sum(found.values())
        return {device: inside / total for device, inside in found.items()} or self.shares

    def reconsider(
        self,
        ideal: dict[D, float],
        part: Part,
        seconds: Callable[[dict[D, float]], float],
        move_seconds: Callable[[dict[D, float]], float],
    ) -> None:
        """`ideal` suits this launch best. It would take `seconds`, which may be infinite."""
        if _is_less(self._part, part):
            self._part = part
        if not self._regret or _is_less(self._wish[1], part):
            self._wish, self._regret = (ideal, part), 0
        wished = Placement(*self._wish).shares_of(part)
        loss = _CLEAR_GAIN * seconds(self.shares_of(part)) - seconds(wished)
        self._regret = max(self._regret + loss, 0)
        if self._regret:
            patience = _PATIENCE_SECONDS if len(self.shares) > 1 else 0
            if self._regret > patience + move_seconds(wished) / _EXPECTED_REPEATS:
                (self.shares, self._part), self._regret = self._wish, 0


def _is_less(part: Part, other: Part) -> bool:
    return part[1] - part[0] < _SAME_PART * (other[1] - other[0])
