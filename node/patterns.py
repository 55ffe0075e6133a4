"""Fills memory with a repeating pattern. Masters use this too, so it loads no OpenCL."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_TILE_BYTES = 32 << 10  # long enough to copy at full speed, and short enough to stay in the cache


def repeat(memory: NDArray[np.uint8], spans: Iterable[Sequence[int]], pattern: bytes) -> None:
    """Gives the spans the bytes that they would get if the pattern filled all the memory."""
    if (period := len(pattern)) == 1:
        for start, stop in spans:
            memory[start:stop].fill(pattern[0])
        return
    count = min(len(memory), _TILE_BYTES) // period + 1
    tiles, size = np.frombuffer(pattern * (count + 1), np.uint8), count * period
    for start, stop in spans:
        tile = tiles[start % period :][:size]
        if (tail := stop - (stop - start) % size) > start:
            memory[start:tail].reshape(-1, size)[:] = tile
        memory[tail:stop] = tile[: stop - tail]
