"""Bytes that repeat, which describe a filled region without taking its memory."""

from __future__ import annotations

import numpy as np

from .regions import Region, Spans


class Pattern:
    """An endless run of bytes, which repeats `unit` from offset 0 on."""

    __slots__ = ("unit",)

    def __init__(self, unit: bytes) -> None:
        self.unit = unit

    @staticmethod
    def of(unit: bytes) -> Pattern:
        """The pattern with the shortest unit that gives the same bytes. For zeros it is `ZEROS`."""
        unit = unit[: (unit + unit).index(unit, 1)]
        return ZEROS if unit == ZEROS.unit else Pattern(unit)

    def starting_at(self, offset: int) -> Pattern:
        """The pattern whose bytes are this one's from `offset` on."""
        phase = offset % len(self.unit)
        return Pattern(self.unit[phase:] + self.unit[:phase]) if phase else self

    def fills(self, to: Region, origin: Region) -> list[tuple[Region, bytes]]:
        """Says how to give `to`, in order, the bytes at `origin`.

        Returns parts of `to`, each with a unit that is to repeat from offset 0 of its buffer.
        """
        if len(self.unit) == 1 or len(to.spans) == len(origin.spans) == 1:
            return [(to, self.starting_at(origin.start - to.start).unit)]
        starts = np.union1d(_packed_starts(to), _packed_starts(origin))
        lengths, there = np.diff(starts, append=to.nbytes), _offsets(to, starts)
        phases = (_offsets(origin, starts) - there) % len(self.unit)
        spans = np.stack([there, there + lengths], axis=1)
        return [
            (Region(spans[phases == phase]), self.starting_at(phase).unit)
            for phase in np.unique(phases).tolist()
        ]


ZEROS = Pattern(b"\0")


def _packed_starts(region: Region) -> Spans:
    lengths = region.spans[:, 1] - region.spans[:, 0]
    return np.asarray(np.cumsum(lengths) - lengths)


def _offsets(region: Region, packed: Spans) -> Spans:
    """Finds the offsets of the region's bytes that have these places in its order."""
    starts = _packed_starts(region)
    holder = np.searchsorted(starts, packed, "right") - 1
    return np.asarray(region.spans[holder, 0] + packed - starts[holder])
