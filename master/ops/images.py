"""Images, as users hold them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple, Union

import numpy as np
from numpy.typing import DTypeLike

from ..plan.images import ImageKind, ImageShape
from .arrays import ClusterArray

Pixels = Union[np.ndarray, ClusterArray]

_ORDERS = {1: 0x10B0, 2: 0x10B2, 4: 0x10B5}  # CL_R, CL_RG and CL_RGBA, by their channels
_NORMALIZED = {"i1": 0x10D0, "i2": 0x10D1, "u1": 0x10D2, "u2": 0x10D3}
_PLAIN = {
    **{"i1": 0x10D7, "i2": 0x10D8, "i4": 0x10D9, "u1": 0x10DA, "u2": 0x10DB, "u4": 0x10DC},
    **{"f2": 0x10DD, "f4": 0x10DE},
}


class ShapedImage(NamedTuple):
    """An array's bytes, with the kind and format in which a kernel gets them."""

    pixels: Pixels
    shape: ImageShape


class Image:
    """An array that kernels get as an image. Make one with `cluster.image`.

    It shares the array's bytes. The kernel's parameter decides how many of its axes are sides.
    """

    def __init__(self, array: Pixels, normalized: bool | None) -> None:
        code = array.dtype.str[1:]
        if code not in _PLAIN or not array.dtype.isnative:
            raise TypeError(
                "an image holds float32, float16, or integers of up to 32 bits in native byte "
                f"order, not {array.dtype}; convert the array with astype"
            )
        if normalized and code not in _NORMALIZED:
            raise TypeError(f"only integers of 8 or 16 bits can be normalized, not {array.dtype}")
        if not (1 <= array.ndim <= 4 and array.size):
            raise ValueError(f"an image has one to four axes, none empty, not shape {array.shape}")
        if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
            raise ValueError("the array is not C-contiguous; pass numpy.ascontiguousarray of it")
        self.array, self._normalized = array, normalized

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def get(self) -> np.ndarray:
        """Waits for the queued work that writes the image, and returns a copy of its pixels."""
        return self.array.get() if isinstance(self.array, ClusterArray) else self.array.copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an image cannot be viewed without a copy; use its `array`")
        return np.asarray(self.get(), dtype)

    def __repr__(self) -> str:
        return f"Image(shape={self.shape}, dtype={self.dtype})"

    def shaped(self, kind: ImageKind, suffixes: Collection[str]) -> ShapedImage:
        """Fits it to a parameter, which the kernel reads or writes as `f`, `h`, `i` or `ui`."""
        axes, code = len(kind.limits), self.dtype.str[1:]
        sides, channels = self.shape[:axes], self.shape[axes:] or (1,)
        if len(sides) < axes or len(channels) > 1 or channels[0] not in _ORDERS:
            hint = "; pad the last axis to 4" if channels == (3,) else ""
            raise ValueError(
                f"it takes {axes} axes, and perhaps one more of 1, 2 or 4 channels, "
                f"not shape {self.shape}{hint}"
            )
        wants_reals = not {"f", "h"}.isdisjoint(suffixes)
        is_normalized = self._normalized
        if is_normalized is None:
            is_normalized = wants_reals and code in _NORMALIZED
        given = "f" if is_normalized else {"f": "f", "i": "i", "u": "ui"}[code[0]]
        if suffixes and not (wants_reals if given == "f" else given in suffixes):
            raise TypeError(
                f"the kernel uses read_image{min(suffixes)} or write_image{min(suffixes)} on it, "
                f"but {'normalized ' * is_normalized}{self.dtype} pixels need read_image{given}"
            )
        channel_type = (_NORMALIZED if is_normalized else _PLAIN)[code]
        pixel_bytes = channels[0] * self.dtype.itemsize
        shape = ImageShape(kind, _ORDERS[channels[0]], channel_type, sides[::-1], pixel_bytes)
        return ShapedImage(self.array, shape)
