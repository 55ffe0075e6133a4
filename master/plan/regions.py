"""Sets of bytes of an array."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Union

import numpy as np
from numpy.typing import ArrayLike, NDArray

Spans = NDArray[np.int64]
Pick = Union[Sequence[int], Spans]

_FEW_SPANS = 32
_EITHER = False, True, True, True


class Region:
    """An immutable set of byte offsets, as sorted [start, stop) spans that do not touch.

    A buffer holds a region *packed*: its spans one after another, with no gaps.
    """

    __slots__ = ("_key", "nbytes", "spans", "start", "stop")

    def __init__(self, spans: ArrayLike = ()) -> None:
        """Makes a region of sorted spans that do not overlap; they may touch or be empty."""
        pairs = np.asarray(spans, np.int64).reshape(-1, 2)
        pairs = pairs[pairs[:, 0] < pairs[:, 1]]
        self._take(_merged(pairs[:, 0], pairs[:, 1]) if len(pairs) > 1 else pairs)

    def _take(self, pairs: Spans, nbytes: int | None = None) -> Region:
        """Sets the fields from spans that are sorted, and neither empty nor touching."""
        self.spans: Spans = pairs
        self.start: int = pairs.item(0) if len(pairs) else 0
        self.stop: int = pairs.item(-1) if len(pairs) else 0
        if nbytes is None:
            is_solid = len(pairs) < 2
            nbytes = self.stop - self.start if is_solid else int((pairs[:, 1] - pairs[:, 0]).sum())
        self.nbytes: int = nbytes
        self._key = pairs.tobytes()
        return self

    @staticmethod
    @functools.lru_cache(256)
    def span(start: int, stop: int) -> Region:
        return _region(np.array([(start, stop)], np.int64)) if start < stop else EMPTY

    @staticmethod
    def strided(start: int, stop: int, length: int, step: int) -> Region:
        """Makes runs of `length` bytes, `step` apart. The step is longer than a run."""
        pairs = np.arange(start, stop, step, dtype=np.int64).repeat(2).reshape(-1, 2)
        pairs[:, 1] += length
        return _region(pairs, length * len(pairs))

    @staticmethod
    def covering(starts: Spans, stops: Spans) -> Region:
        """Unites spans, none empty, that come in any order and may overlap."""
        if not len(starts):
            return EMPTY
        return _region(_merged(np.sort(starts, kind="stable"), np.sort(stops, kind="stable")))

    @classmethod
    def union(cls, regions: Sequence[Region]) -> Region:
        regions = [region for region in regions if region.nbytes]
        if len(regions) <= 2 or sum(len(each.spans) for each in regions) <= 8:
            return functools.reduce(Region.__or__, regions, EMPTY)
        return cls.covering(*np.concatenate([region.spans for region in regions]).T)

    @classmethod
    def are_disjoint(cls, regions: Sequence[Region]) -> bool:
        if all(a.stop <= b.start for a, b in zip(regions, regions[1:])) and all(regions):
            return True
        return cls.union(regions).nbytes == sum(region.nbytes for region in regions)

    @classmethod
    def box(cls, shape: Sequence[int], itemsize: int, picks: Sequence[Pick]) -> Region:
        """Selects the elements of a C-ordered array whose index on each axis is in its pick.

        Picks are ascending and without repeats. Axes past the last pick are whole.
        """
        strides = [itemsize] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * shape[axis]
        axes = len(picks)
        while axes and len(picks[axes - 1]) == shape[axes - 1]:
            axes -= 1
        if not axes:
            return cls.span(0, strides[0] * shape[0] if shape else itemsize)
        last, run = picks[axes - 1], strides[axes - 1]
        starts = np.zeros(1, np.int64)
        if len(last) and last[-1] - last[0] + 1 == len(last):
            axes -= 1
            starts += int(last[0]) * run
            run *= len(last)
        for pick, stride in zip(picks[:axes], strides):
            indices = np.arange(pick.start, pick.stop, pick.step) if type(pick) is range else pick
            starts = np.add.outer(starts, np.asarray(indices, np.int64) * stride).ravel()
        return cls(np.stack([starts, starts + run], axis=1))

    def __bool__(self) -> bool:
        return self.nbytes > 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Region({self.nbytes} bytes in {len(self.spans)} spans, {self.start}:{self.stop})"

    def __and__(self, other: Region) -> Region:
        if self._misses(other):
            return EMPTY
        if other._plainly_covers(self):
            return self
        if self._plainly_covers(other):
            return other
        if len(self.spans) == len(other.spans) == 1:
            return Region.span(max(self.start, other.start), min(self.stop, other.stop))
        return self._combine(other, keep=(False, False, False, True))

    def __sub__(self, other: Region) -> Region:
        if self._misses(other):
            return self
        if other._plainly_covers(self):
            return EMPTY
        return self._combine(other, keep=(False, True, False, False))

    def __or__(self, other: Region) -> Region:
        if not other or self._plainly_covers(other):
            return self
        if not self or other._plainly_covers(self):
            return other
        return self._combine(other, keep=_EITHER)

    def within(self, layout: Region) -> Region:
        """Finds where these bytes lie in a buffer that holds `layout` packed, and covers them."""
        if self == layout:
            return Region.span(0, self.nbytes)
        if len(layout.spans) == 1:
            return self.shifted(-layout.start)
        holder = np.searchsorted(layout.spans[:, 0], self.spans[:, 0], "right") - 1
        return Region(self.spans - layout._gaps_before()[holder, None])

    def select(self, packed: Region) -> Region:
        """Finds the bytes at `packed` in a buffer that holds this region: `within`'s inverse."""
        if len(self.spans) == 1:
            return packed.shifted(self.start)
        return self._select(packed, self._packed_ends())

    def widened(self, unit: int) -> Region:
        """Extends the region to the whole elements, of `unit` bytes, that it touches."""
        if len(self.spans) == 1:
            return Region.span(self.start // unit * unit, -(-self.stop // unit) * unit)
        starts, stops = self.spans[:, 0] // unit * unit, -(-self.spans[:, 1] // unit) * unit
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        return Region(np.stack([starts, stops], axis=1))

    def bridged(self, gap: int) -> Region:
        """Fills in the gaps of up to `gap` bytes."""
        if len(self.spans) < 2:
            return self
        edges = np.ones(self.spans.size, bool)
        edges[1:-1] = np.repeat(self.spans[1:, 0] - self.spans[:-1, 1] > gap, 2)
        return self if edges.all() else Region(self.spans.ravel()[edges])

    def shifted(self, distance: int) -> Region:
        if not (distance and self.nbytes):
            return self
        if len(self.spans) == 1:
            return Region.span(self.start + distance, self.stop + distance)
        return _region(self.spans + distance, self.nbytes)

    def pieces(self, max_bytes: int, max_spans: int) -> Iterator[Region]:
        """This region in order, cut so that each piece is within both limits."""
        if self.nbytes <= max_bytes and len(self.spans) <= max_spans:
            yield self
            return
        for first in range(0, len(self.spans), max_spans):
            group = Region(self.spans[first : first + max_spans])
            for start in range(0, group.nbytes, max_bytes):
                yield group.select(Region.span(start, min(start + max_bytes, group.nbytes)))

    def paired_pieces(
        self, other: Region, max_spans: int, max_bytes: int = 1 << 62
    ) -> Iterator[tuple[Region, Region]]:
        """Cuts this region and an equally long one alike, so that pieces are within the limits."""
        if max(len(self.spans), len(other.spans)) <= max_spans and self.nbytes <= max_bytes:
            yield self, other
            return
        ours, theirs = self._packed_ends(), other._packed_ends()
        cuts = (ends[max_spans - 1 :: max_spans].tolist() for ends in (ours, theirs))
        edges = sorted({*range(0, self.nbytes, max_bytes), self.nbytes}.union(*cuts))
        for part in map(Region.span, edges, edges[1:]):
            yield self._select(part, ours), other._select(part, theirs)

    def _packed_ends(self) -> Spans:
        return np.cumsum(self.spans[:, 1] - self.spans[:, 0])

    def _select(self, packed: Region, ends: Spans) -> Region:
        """Takes time only for the spans that `packed` reaches."""
        starts, stops = packed.spans.T
        first, last = np.searchsorted(ends, starts, "right"), np.searchsorted(ends, stops)
        counts = last - first + 1
        # For each span of the result: the span of `packed`, and the span of this region.
        given = np.repeat(np.arange(len(counts)), counts)
        own = np.arange(len(given)) + (last + 1 - np.cumsum(counts))[given]
        spans = self.spans[own]
        limits = packed.spans[given] + (spans[:, 1] - ends[own])[:, None]
        return Region(np.clip(limits, spans[:, :1], spans[:, 1:]))

    def _gaps_before(self) -> Spans:
        """Counts, for each span, the offsets below it that are outside the region."""
        return np.asarray(self.spans[:, 1] - self._packed_ends())

    def _misses(self, other: Region) -> bool:
        return self.stop <= other.start or other.stop <= self.start

    def _plainly_covers(self, other: Region) -> bool:
        solid = self.nbytes == self.stop - self.start
        return (solid and self.start <= other.start and other.stop <= self.stop) or self == other

    def _combine(self, other: Region, keep: tuple[bool, ...]) -> Region:
        """Combines two regions. `keep` says if bytes stay: in neither, self, other or both."""
        if len(self.spans) + len(other.spans) <= _FEW_SPANS:
            return _combine_few(self._key, other._key, keep)
        if keep == _EITHER:
            return Region.covering(*np.concatenate([self.spans, other.spans]).T)
        edges = np.concatenate([self.spans.ravel(), other.spans.ravel()])
        order = edges.argsort(kind="stable")  # merges the two sorted runs in linear time
        edges = edges[order]
        # Each edge enters or leaves one of the regions, and so flips its bit of the membership.
        membership = np.bitwise_xor.accumulate((order >= self.spans.size) + np.uint8(1))
        (kept,) = (np.array(keep).take(membership[:-1]) & (edges[:-1] < edges[1:])).nonzero()
        return _region(_merged(edges[kept], edges[kept + 1])) if len(kept) else EMPTY


def _region(pairs: Spans, nbytes: int | None = None) -> Region:
    return Region.__new__(Region)._take(pairs, nbytes)


@functools.lru_cache(4096)  # repeated launches ask the same few questions
def _combine_few(a: bytes, b: bytes, keep: tuple[bool, ...]) -> Region:
    """Combines two regions, given as their spans' bytes. NumPy is slow on a handful of numbers."""
    flips = dict.fromkeys(memoryview(a).cast("q"), 1)
    for edge in memoryview(b).cast("q"):
        flips[edge] = flips.get(edge, 0) | 2
    edges, inside = list[int](), 0
    for edge in sorted(flips):
        inside ^= flips[edge]
        if keep[inside] != len(edges) % 2:
            edges.append(edge)
    return _region(np.array(edges, np.int64).reshape(-1, 2), sum(edges[1::2]) - sum(edges[::2]))


def _merged(starts: Spans, stops: Spans) -> Spans:
    """Joins the spans that touch or overlap. The starts are sorted, and so are the stops."""
    (gaps,) = (starts[1:] > stops[:-1]).nonzero()
    pairs = np.empty((len(gaps) + 1, 2), np.int64)
    pairs[0, 0], pairs[1:, 0] = starts[0], starts[1:][gaps]
    pairs[:-1, 1], pairs[-1, 1] = stops[gaps], stops[-1]
    return pairs


EMPTY = Region()
