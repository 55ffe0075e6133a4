"""How cluster arrays are divided among devices, and when that is worth changing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from .ndrange import NDRange

D = TypeVar("D", bound=Hashable)

_CLEAR_GAIN = 0.9  # measured rates are noisy
_EXPECTED_REPEATS = 8  # what has been launched n times is likely to be launched several n more
_PATIENCE_SECONDS = 0.25  # a split that works is left alone until it has lost this much
# Each move makes the next wait this much longer. The extra wears off by a part of the time run.
_BACKOFF, _CALMING = 4, 0.02
_SAME_PART = 0.9
_FEWEST_GROUPS = 16  # for each device, or following a kernel would unbalance the others
_FEWEST_FOLLOWED = 4  # likewise, for work that can be cut anywhere, and so follows at no cost

Part = tuple[float, float]  # of an array: its start and stop, as fractions

_numbers = itertools.count()


@dataclass(frozen=True)
class Split(Generic[D]):
    """Each device's share of the part of the arrays that is in use, in order.

    Other shares are taken up once keeping these has lost about as much time as the move would
    take. All kernels on the arrays have a say, so a brief one cannot undo what a long one needs.
    """

    shares: dict[D, float]
    part: Part = (0, 1)
    rival: Split[D] | None = None  # one that has lately been better
    lost: float = 0.0  # seconds, beside the rival
    patience: float = _PATIENCE_SECONDS
    grain: float = math.inf  # the shares are whole numbers of so many equal parts

    def snapped(self, groups: int) -> Split[D]:
        """Moves the borders to those of so many work-groups, if no kernel had coarser ones.

        Kernels with finer groups can then be cut in the same places.
        """
        if not _FEWEST_GROUPS * len(self.shares) <= groups < self.grain:
            return self
        return replace(self, shares=_rounded(self.shares, groups), grain=groups)

    def shares_of(self, part: Part) -> dict[D, float]:
        """The shares of a launch. One on less than the usual part runs where its bytes lie."""
        if not _is_less(part, self.part):
            return self.shares
        (start, stop), found = self.part, {}
        length = stop - start
        for device, share in self.shares.items():
            inside = min(start + share * length, part[1]) - max(start, part[0])
            start += share * length
            if inside > (1 - _SAME_PART) / len(self.shares) * (part[1] - part[0]):
                found[device] = inside
        total = sum(found.values())
        return {device: inside / total for device, inside in found.items()} or self.shares

    def reviewed(
        self,
        ideal: Split[D],
        launches: float,
        seconds: Callable[[dict[D, float]], float],
        move_seconds: Callable[[dict[D, float]], float],
    ) -> Split[D]:
        """The split to go on with, now that `launches` more launches of a kernel have been timed.

        At the rates that they showed, `ideal` is best, and a launch takes `seconds`, which may be
        infinite. The launches may be reviewed one by one or many at once, with the same effect.
        """
        kept = replace(self, part=ideal.part) if _is_less(self.part, ideal.part) else self
        if not launches:
            return kept
        rival = self.rival if self.rival and not _is_less(self.rival.part, ideal.part) else ideal
        shares = rival.shares_of(ideal.part)
        ours, theirs = seconds(kept.shares_of(ideal.part)), seconds(shares)
        loss = _CLEAR_GAIN * ours - theirs
        if is_among_same := shares.keys() <= self.shares.keys():
            loss = min(loss, seconds(ideal.shares))  # or one stall would count as a lasting change
        lost = max(self.lost + launches * loss, 0)
        patience = max(self.patience - _CALMING * launches * ours, _PATIENCE_SECONDS)
        if not lost:
            return replace(kept, rival=None, lost=0, patience=patience)
        excess = lost - patience * (len(self.shares) > 1)
        if excess > 0 and excess > move_seconds(shares) / _EXPECTED_REPEATS:
            return replace(rival, patience=patience * (_BACKOFF if is_among_same else 1))
        return replace(kept, rival=rival, lost=lost, patience=patience)


class Placement(Generic[D]):
    """The split of some cluster arrays that are used together. They all refer to this object."""

    def __init__(self, split: Split[D]) -> None:
        self.split = split
        self.number = next(_numbers)  # older ones have lower numbers
        self.groups = 0  # of the latest kernel that was cut by it

    @property
    def kernel_shares(self) -> dict[D, float]:
        """The shares as that kernel rounded them, unless its work-groups were very coarse."""
        shares = self.split.shares
        is_coarse = self.groups < _FEWEST_FOLLOWED * len(shares)
        return (
            shares if is_coarse or self.split.grain < self.groups else _rounded(shares, self.groups)
        )

    def change_to(self, split: Split[D]) -> None:
        self.split = split


def _rounded(shares: dict[D, float], groups: int) -> dict[D, float]:
    blocks = NDRange((groups,), (1,), (0,)).divide(0, list(shares.values()))
    return {device: block.size[0] / groups for device, block in zip(shares, blocks)}


def _is_less(part: Part, other: Part) -> bool:
    return part[1] - part[0] < _SAME_PART * (other[1] - other[0])
