"""Combines the results that several devices have for the same bytes. Masters use this too."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def reduce(total: Bytes, partial: Bytes, operation: str, dtype: str) -> bool:
    """Applies the NumPy function of that name to each pair of numbers. It always succeeds."""
    numbers, others = total.view(dtype), partial.view(dtype)
    if numbers.dtype.kind != "f":
        getattr(np, operation)(numbers, others, out=numbers)
        return True
    # What nobody added to is still -0. It keeps its bits, which may be those of an integer.
    with np.errstate(all="ignore"):
        np.add(numbers, others, out=numbers, where=(others != 0) | ~np.signbit(others))
    return True


def merge(merged: Bytes, theirs: Bytes, original: Bytes, unit: int) -> bool:
    """Copies the elements that they changed into `merged`. Returns False on a conflict.

    Whole elements are compared: merging by bytes would turn writes of 5 and 768 into 773.
    """
    word = np.dtype(f"u{min(unit & -unit, 8)}")
    ours, new, old = (
        each.view(word).reshape(-1, unit // word.itemsize) for each in (merged, theirs, original)
    )
    changed = (new != old).any(axis=1)
    if (changed & (ours != old).any(axis=1) & (ours != new).any(axis=1)).any():
        return False
    np.copyto(ours, new, where=changed[:, None])
    return True
