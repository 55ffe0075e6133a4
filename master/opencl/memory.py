"""One process's OpenCL buffers and images, and the shared memory that their bytes pass through."""

from __future__ import annotations

import mmap
import os

import numpy as np

from ..net.pipes import Bytes
from ..ops.arrays import ClusterArray
from ..ops.images import ShapedImage
from ..plan.images import ImageKind, ImageShape
from ..plan.regions import Region
from ..runtime.context import Context

_BYTE = np.dtype("V1")  # untyped, so that it suits any of a kernel's pointers


class MemoryObjects:
    """Buffers, images and segments, by their numbers. Queued commands keep what they use."""

    def __init__(self, context: Context) -> None:
        self.buffers: dict[int, ClusterArray] = {}  # and the bytes of images
        self._shapes: dict[int, ImageShape] = {}
        self._segments: dict[int, Bytes] = {}
        self._context = context

    def add_buffer(self, number: int, size: int) -> None:
        self.buffers[number] = ClusterArray(self._context, (size,), _BYTE, is_checked=True)

    def add_sub_buffer(self, number: int, parent: int, offset: int, size: int) -> None:
        self.buffers[number] = self.buffers[parent]._view(offset, (size,), _BYTE)

    def add_image(self, number: int, buffer: int, kind_number: int, *words: int) -> None:
        """Takes the words of MSG_IMAGE."""
        kind, (order, channel_type, pixel_bytes, *sides) = ImageKind(kind_number), words
        if kind is ImageKind.IMAGE1D_ARRAY:
            del sides[1]
        shape = ImageShape(kind, order, channel_type, tuple(sides[: len(kind.limits)]), pixel_bytes)
        self._shapes[number] = shape
        if buffer:
            self.add_sub_buffer(number, buffer, 0, shape.nbytes)
        else:
            self.add_buffer(number, shape.nbytes)

    def image(self, number: int) -> ShapedImage:
        return ShapedImage(self.buffers[number], self._shapes[number])

    def add_segment(self, number: int, size: int, descriptor: int) -> None:
        """Maps the shared memory, and closes the descriptor."""
        try:
            self._segments[number] = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        finally:
            os.close(descriptor)

    def release(self, number: int) -> None:
        self.buffers.pop(number, None)
        self._shapes.pop(number, None)
        self._segments.pop(number, None)

    def clear(self) -> None:
        self.buffers.clear()
        self._shapes.clear()
        self._segments.clear()

    def packed(self, segment: int, nbytes: int, inline: bytes | bytearray) -> Bytes:
        """A transfer's bytes: the start of the segment, or with segment 0 the `inline` ones."""
        return self._segments[segment][:nbytes] if segment else np.frombuffer(inline, np.uint8)


def box_region(
    offset: int, width: int, height: int, depth: int, row_pitch: int, slice_pitch: int
) -> Region:
    """The bytes of a rectangle, or of a stack of them, in a buffer."""
    if (height == 1 or row_pitch == width) and (depth == 1 or slice_pitch == width * height):
        return Region.span(offset, offset + width * height * depth)
    rows = np.add.outer(np.arange(depth) * slice_pitch, np.arange(height) * row_pitch).ravel()
    return Region(np.stack([rows + offset, rows + offset + width], axis=1))
