"""How a launch's work is spread along the axis on which it is cut."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

D = TypeVar("D")


class WorkProfile(NamedTuple):
    """Relates three kinds of share: of the range, of the work, and of the arrays.

    Kernels on the same arrays agree on the last, so that each part stays on its device.
    """

    edges: tuple[float, ...] = (0, 1)  # in the range, from 0 to 1
    totals: tuple[float, ...] = (0, 1)  # the share of the work that lies before each edge
    busy: float = 1  # the part of the range that covers the arrays; the rest has nothing to do

    @classmethod
    def of_slices(cls, lengths: Sequence[float], weights: Sequence[float]) -> WorkProfile:
        """Takes the length and the work of each slice of the range, in any units."""
        edges, totals = (np.cumsum([0, *each]) / sum(each) for each in (lengths, weights))
        return cls(tuple(edges.tolist()), tuple(totals.tolist()))

    @classmethod
    def ending_at(cls, busy: float) -> WorkProfile:
        return cls((0, busy, 1), (0, 1 - 1e-6, 1), busy)

    def between(self, start: float, stop: float) -> float:
        """Gives the share of the work between two places in the range."""
        before, after = np.interp([start, stop], self.edges, self.totals)
        return float(after - before)

    def in_range(self, of_arrays: dict[D, float]) -> dict[D, float]:
        return self._mapped(of_arrays, lambda ends: ends * self.busy)

    def in_work(self, of_arrays: dict[D, float]) -> dict[D, float]:
        return self._mapped(of_arrays, lambda e: np.interp(e * self.busy, self.edges, self.totals))

    def in_arrays(self, of_work: dict[D, float]) -> dict[D, float]:
        return self._mapped(of_work, lambda e: np.interp(e, self.totals, self.edges) / self.busy)

    def _mapped(self, shares: dict[D, float], function: Callable[[Any], Any]) -> dict[D, float]:
        """Moves the borders between the shares."""
        if self == EVEN:
            return shares
        *borders, total = itertools.accumulate(shares.values())
        moved = function(np.array(borders) / total)
        return dict(zip(shares, np.diff([0, *moved, 1]).clip(1e-9).tolist()))


EVEN = WorkProfile()
