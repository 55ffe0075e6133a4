"""What is known of the numbers in an array: the least and the greatest in each chunk of them."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import numpy as np

from node.extremes import Table

from .regions import Region

_MOST_CHUNKS = 4096
_FEW_CHUNKS, _SHORT_CHUNK = 512, 64  # so that a summary is much smaller than a large array


class Column(NamedTuple):
    """Numbers at even steps in an array, such as its elements, or one field of its structs."""

    dtype: str
    start: int
    stride: int  # 0 for a single number
    length: int = 0  # how many there are; 0 until it is `within` an array

    @property
    def itemsize(self) -> int:
        return int(self.dtype[2:])

    @property
    def chunk(self) -> int:
        """How many numbers share a pair of bounds."""
        least = min(self.length // _FEW_CHUNKS, _SHORT_CHUNK)
        return max(-(-self.length // _MOST_CHUNKS), least, 1)

    def within(self, start: int, nbytes: int) -> Column:
        """Places it in a buffer, for an array that has these of the buffer's bytes."""
        room = nbytes - self.start - self.itemsize
        length = 0 if min(room, self.start) < 0 else room // self.stride + 1 if self.stride else 1
        return Column(self.dtype, start + self.start, self.stride or self.itemsize, length)

    def runs_in(self, region: Region) -> list[list[int]]:
        """Finds, for each span that holds whole numbers, the index of the first and of the next."""
        firsts, stops = (region.spans - self.start).T
        ends = -(-firsts // self.stride), (stops - self.itemsize) // self.stride + 1
        runs = np.stack(ends, axis=1).clip(0, self.length)
        return list(runs[runs[:, 0] < runs[:, 1]].tolist())


class Summary:
    """The bounds of a column's numbers. Summaries with the same contents are equal."""

    def __init__(self, column: Column, table: Table) -> None:
        self._column, self._table, self.nbytes = column, table, table.nbytes
        layout = repr((column.dtype, column.stride, column.length)).encode()
        self._digest = hashlib.blake2b(layout + table.tobytes(), digest_size=16).hexdigest()
        self.overall = self._intervals(table)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Summary) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Summary({self._digest})"

    def intervals(self, region: Region) -> list[tuple[Any, Any]]:
        """Bounds the numbers that start in a region, which counts from the first of them."""
        column, count = self._column, self._table.shape[1]
        step = column.stride * column.chunk
        chunks = region & Region.span(0, column.stride * column.length)
        firsts, stops = chunks.spans[:, 0] // step, (chunks.spans[:, 1] - 1) // step + 1
        depth = np.bincount(firsts, minlength=count + 1) - np.bincount(stops, minlength=count + 1)
        return self._intervals(self._table[:, depth.cumsum()[:-1] > 0])

    def _intervals(self, table: Table) -> list[tuple[Any, Any]]:
        """Gives one interval in order, or two if some integers have their top bit set."""
        if not table.size:
            return []
        (low, flipped_low), (high, flipped_high) = (
            each.tolist() for each in (table[::2].min(axis=1), table[1::2].max(axis=1))
        )
        kind, half = self._column.dtype[1], 1 << 8 * self._column.itemsize - 1
        if kind == "f":
            return [(low, high)]
        wrap = 2 * half if kind == "u" else 0
        clear = [(flipped_low + half, high)] if high >= 0 else []
        marked = [(low + wrap, flipped_high - half + wrap)] if low < 0 else []
        return sorted(clear + marked)
