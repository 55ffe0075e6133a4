"""One process's OpenCL buffers, and the shared memory that their bytes pass through."""

from __future__ import annotations

import mmap
import os

import numpy as np

from ..net.pipes import Bytes
from ..ops.arrays import ClusterArray
from ..plan.regions import Region
from ..runtime.context import Context

_BYTE = np.dtype("V1")  # untyped, so that it suits any of a kernel's pointers


class MemoryObjects:
    """Buffers and segments, by their numbers. Queued commands keep what they use."""

    def __init__(self, context: Context) -> None:
        self.buffers: dict[int, ClusterArray] = {}
        self._segments: dict[int, Bytes] = {}
        self._context = context

    def add_buffer(self, number: int, size: int) -> None:
        self.buffers[number] = ClusterArray(self._context, (size,), _BYTE, is_checked=True)

    def add_sub_buffer(self, number: int, parent: int, offset: int, size: int) -> None:
        self.buffers[number] = self.buffers[parent]._view(offset, (size,), _BYTE)

    def add_segment(self, number: int, size: int, descriptor: int) -> None:
        """Maps the shared memory, and closes the descriptor."""
        try:
            self._segments[number] = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        finally:
            os.close(descriptor)

    def release(self, number: int) -> None:
        self.buffers.pop(number, None)
        self._segments.pop(number, None)

    def clear(self) -> None:
        self.buffers.clear()
        self._segments.clear()

    def packed(self, segment: int, nbytes: int, inline: bytes | bytearray) -> Bytes:
        """A transfer's bytes: the start of the segment, or with segment 0 the `inline` ones."""
        return self._segments[segment][:nbytes] if segment else np.frombuffer(inline, np.uint8)


def box_region(
    offset: int, width: int, height: int, depth: int, row_pitch: int, slice_pitch: int
) -> Region:
    """The bytes of a rectangle, or of a stack of them, in a buffer."""
    if height == depth == 1:
        return Region.span(offset, offset + width)
    rows = np.add.outer(np.arange(depth) * slice_pitch, np.arange(height) * row_pitch).ravel()
    return Region(np.stack([rows + offset, rows + offset + width], axis=1))
