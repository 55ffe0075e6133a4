"""Builds regions from strides, and charges the budget for the work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...plan.regions import EMPTY, Region
from ..steps import spend

FAR = 1 << 60  # NumPy's integers hold a few of these
EVERYTHING = Region.span(-FAR, FAR)
CALL_STEPS = 20  # of each call that NumPy works in
SPANS_PER_STEP = 16  # that NumPy sorts
_MOST_SPANS = 1 << 17
_SCATTERED = "it touches too many scattered bytes to list"


class Reach(NamedTuple):
    """The bytes that an access may reach."""

    region: Region
    flaw: str | None = None  # why it may hold bytes that are never reached

    def proven(self, base: Region) -> Region:
        """Finds the bytes that are sure to be reached. `base` is the one that was solved for."""
        if self.flaw != _SCATTERED:
            return EMPTY if self.flaw else self.region
        start, stop = self.region.start, self.region.stop  # only gaps were filled in
        return base.shifted(start - base.start) | base.shifted(stop - base.stop)


WRAPS = Reach(EVERYTHING, "the index may wrap around")


def worst_flaw(flaws: Iterable[str | None]) -> str | None:
    """Picks the first flaw, but any other before that of gaps which were filled in."""
    return max(filter(None, flaws), key=lambda flaw: flaw != _SCATTERED, default=None)


def spend_on(*regions: Region) -> None:
    """Charges for sorting or merging their spans."""
    spend(CALL_STEPS + sum(len(each.spans) for each in regions) // SPANS_PER_STEP + len(regions))


def union(regions: Sequence[Region]) -> Region:
    if len(regions) > 1:
        spend_on(*regions)
    return Region.union(regions)


def spread(base: Region, step: int, multiples: Region) -> Reach:
    """Unites copies of `base`, moved by `step` times each of `multiples`."""
    if not multiples:
        return Reach(EMPTY)
    start = base.start + multiples.start * step
    stop = base.stop + (multiples.stop - 1) * step
    if base == EVERYTHING or max(-start, stop, step) > FAR:
        return WRAPS
    if len(base.spans) == len(multiples.spans) == 1:
        if base.nbytes >= step or multiples.nbytes == 1:
            spend(4)
            return Reach(Region.span(start, stop))
        if multiples.nbytes <= _MOST_SPANS:
            spend(CALL_STEPS + multiples.nbytes // SPANS_PER_STEP)
            return Reach(Region.strided(start, stop, base.nbytes, step))
    firsts, lasts = multiples.spans[:, 0], multiples.spans[:, 1] - 1
    is_solid = bool((base.spans[:, 1] - base.spans[:, 0] >= step).all())
    count = len(base.spans) * (len(firsts) if is_solid else multiples.nbytes)
    spend(2 * CALL_STEPS + min(count, _MOST_SPANS) // SPANS_PER_STEP)
    if count > _MOST_SPANS and len(base.spans) > 1:
        # The narrow gaps go first, so that a block of a checkerboard keeps to its columns.
        coarse = _coarsened(base, max(_MOST_SPANS * len(base.spans) // count, 1))
        return Reach(spread(coarse, step, multiples).region, _SCATTERED)
    if count > _MOST_SPANS:
        runs = _coarsened(multiples, _MOST_SPANS).spans
        ends = base.start + runs[:, 0] * step, base.stop + (runs[:, 1] - 1) * step
        return Reach(Region.covering(*ends), _SCATTERED)
    if not is_solid:
        lengths = lasts - firsts + 1
        firsts = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
        firsts = lasts = firsts + np.arange(len(firsts))
    starts = np.add.outer(base.spans[:, 0], firsts * step).ravel()
    return Reach(Region.covering(starts, np.add.outer(base.spans[:, 1], lasts * step).ravel()))


def _coarsened(region: Region, most_spans: int) -> Region:
    gaps = np.sort(region.spans[1:, 0] - region.spans[:-1, 1])
    return region.bridged(gaps[-most_spans]) if len(gaps) >= most_spans else region
