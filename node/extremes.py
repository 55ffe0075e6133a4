"""Finds the least and greatest numbers in each chunk of an array. Masters use this too.

A *table* has a column for each chunk, and four rows: the least and the greatest number, and the
same with each integer's top bit flipped. The last two tell how far a marker such as -1 lies from
the other numbers. Integers are kept as signed ones.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[Any]


def empty_table(dtype: str, chunks: int) -> Table:
    """Makes a table that any number would change."""
    kind = np.dtype(dtype.replace("u", "i"))
    ends = (np.inf, -np.inf) if kind.kind == "f" else (np.iinfo(kind).max, np.iinfo(kind).min)
    return np.repeat(np.array(ends * 2, kind)[:, None], chunks, axis=1)


def table_of(
    memory: NDArray[np.uint8], runs: Iterable[Any], stride: int, dtype: str, chunk: int
) -> Table:
    """Makes the table of the chunks from the first run's to the last's.

    Each run is the offset of its first number in the memory, that number's index, and a count.
    """
    runs = list(runs)
    base = runs[0][1] // chunk
    table = empty_table(dtype, (sum(runs[-1][1:]) - 1) // chunk + 1 - base)
    for offset, first, count in runs:
        numbers = np.ndarray(count, table.dtype, memory.data, offset, (stride,))
        edges = np.maximum(np.arange(-(first % chunk), count, chunk), 0)
        rows = [each.reduceat(numbers, edges) for each in (np.minimum, np.maximum)] * 2
        if table.dtype.kind == "i":
            if rows[0].min() < 0:
                unsigned = numbers.view(f"u{table.itemsize}")
                rows[2:] = (each.reduceat(unsigned, edges) for each in (np.minimum, np.maximum))
            rows[2:] = (row.view(table.dtype) ^ np.iinfo(table.dtype).min for row in rows[2:])
        include(table, first // chunk - base, np.stack(rows))
    return table


def include(table: Table, start: int, part: Table) -> None:
    """Widens the table's columns, from `start` on, to hold those of `part`."""
    ours = table[:, start : start + part.shape[1]]
    np.minimum(ours[::2], part[::2], out=ours[::2])
    np.maximum(ours[1::2], part[1::2], out=ours[1::2])
