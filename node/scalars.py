"""Converts numbers to the types of kernels' parameters. Masters use this too."""

from __future__ import annotations

import numbers
import operator
import struct
from typing import Any

import numpy as np


class DoesNotFit(ValueError):
    """A number is outside the range of the type that it is to have."""


def packed(dtype: np.dtype[Any], number: Any) -> bytes:
    """Gives the number's bytes in that type. Raises TypeError if it is of the wrong kind."""
    if isinstance(number, np.generic):
        given = number.dtype
        if given == dtype or (
            given.kind + dtype.kind in ("iu", "ui") and given.itemsize == dtype.itemsize
        ):
            return number.tobytes()
        number = number.item()
    wanted: Any = (float, numbers.Real) if dtype.kind == "f" else (int, numbers.Integral)
    if not isinstance(number, wanted):
        kind = "a number" if dtype.kind == "f" else "an integer"
        raise TypeError(f"it takes {kind}, not {type(number).__name__}")
    try:
        if dtype.kind == "f":
            return struct.pack(f"<{dtype.char}", number)
        return operator.index(number).to_bytes(dtype.itemsize, "little", signed=dtype.kind == "i")
    except (OverflowError, struct.error):
        raise DoesNotFit(f"{number!r:.40} is out of range for {dtype}") from None


def converted(content: bytes, stored: str, declared: str, parameter: str) -> bytes:
    """Converts the bytes of a number from one NumPy type to another, for the named parameter."""
    if stored == declared:
        return content
    try:
        return packed(np.dtype(declared), np.frombuffer(content, stored)[0])
    except DoesNotFit as error:
        raise DoesNotFit(f"{parameter}: {error}") from None
