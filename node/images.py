"""Gives kernels their images and samplers.

An image's pixels lie packed in an ordinary buffer. PoCL on a CPU uses those bytes as they are. On
any other device, the part that a launch uses is copied into an image before it, and back after it.
"""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import pyopencl as cl

from .buffers import Buffers, Refused

_KEPT = 2  # for each buffer, as each may take as much memory again
_KIND = cl.mem_object_type
_ARRAYS = _KIND.IMAGE1D_ARRAY, _KIND.IMAGE2D_ARRAY
_KINDS = _KIND.IMAGE1D, _KIND.IMAGE1D_BUFFER, _KIND.IMAGE2D, _KIND.IMAGE3D, *_ARRAYS


class _Description(ctypes.Structure):
    """OpenCL's `cl_image_desc`."""

    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("sides", ctypes.c_size_t * 3),
        ("layers", ctypes.c_size_t),
        ("pitches", ctypes.c_size_t * 2),
        ("levels_and_samples", ctypes.c_uint32 * 2),
        ("buffer", ctypes.c_void_p),
    )


class Images:
    """Makes the arguments that docs/protocol.md describes as maps."""

    def __init__(self, queue: Any, buffers: Buffers) -> None:
        self._queue, self._buffers = queue, buffers
        self._samplers = functools.cache(functools.partial(cl.Sampler, queue.context))
        self._in_use: list[Any] = []
        self._written: list[tuple[Any, ...]] = []

    def argument(self, given: dict[str, Any]) -> Any:
        """Finds or makes the image or the sampler. Call `release` after the launch."""
        if "sampler" in given:
            return self._samplers(*given["sampler"])
        reference, shape, is_written = given["buffer"], given["image"], given["is_written"]
        mapped, lead = self._buffers.find(reference), sum(reference[3:])
        kind, _, _, size, pixel_bytes = shape
        buffer = self._buffers.on_device(reference) if kind == _KIND.IMAGE1D_BUFFER else None
        is_copied = buffer is None and not self._buffers.may_wrap
        if (image := mapped.images.pop(key := (lead, shape, is_written), None)) is None:
            if len(mapped.images) >= _KEPT:
                del mapped.images[next(iter(mapped.images))]
            host = mapped.host[lead:].ctypes.data if buffer is None and not is_copied else None
            image = _create(self._queue.context, shape, is_written, host, buffer)
        mapped.images[key] = image
        self._in_use.append(image)
        if is_copied and given["bytes"]:
            unit = pixel_bytes * math.prod(size[:-1])  # a row, a slice or a layer
            first, stop = given["bytes"][0] // unit, -(-given["bytes"][1] // unit)
            box = (*[0] * (len(size) - 1), first), (*size[:-1], stop - first)
            start, nbytes = lead + first * unit, (stop - first) * unit
            # enqueue_copy knows only some kinds of image.
            cl._cl._enqueue_copy_buffer_to_image(self._queue, mapped.device, image, start, *box)
            if is_written:
                # Rusticl 25 copies from an image to the wrong place, unless the offset is 0.
                staging = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, nbytes)
                self._written.append((image, box, staging, mapped.device, start))
        return image

    def store(self) -> None:
        """Queues the copies of what the launch that was just queued may write."""
        for image, box, staging, buffer, start in self._written:
            cl._cl._enqueue_copy_image_to_buffer(self._queue, image, staging, *box, 0)
            cl.enqueue_copy(self._queue, buffer, staging, byte_count=staging.size, dst_offset=start)

    def release(self) -> None:
        self._in_use.clear()
        self._written.clear()


def formats(device: Any) -> dict[int, list[list[tuple[int, int]]]]:
    """Lists, for each kind of image, the formats that can be read, and those to write too."""
    if not device.image_support:
        return {}
    context = functools.cache(lambda: cl.Context([device]))

    def listed(kind: int, flags: int) -> list[tuple[int, int]]:
        try:
            found = cl.get_supported_image_formats(context(), flags, kind)
        except cl.Error:  # OpenCL 1.1 knows only two kinds, and a busy device may give no context
            return []
        return [(int(each.channel_order), int(each.channel_data_type)) for each in found]

    accesses = cl.mem_flags.READ_ONLY, cl.mem_flags.READ_WRITE
    return {int(kind): [listed(kind, flags) for flags in accesses] for kind in _KINDS}


def _create(
    context: Any,
    shape: Any,
    is_written: bool,
    host: int | None,
    buffer: Any,
) -> Any:
    """Calls the driver itself, as pyopencl before 2024.3 cannot make an array of 1-D images."""
    kind, order, channel_type, size, _ = shape
    sides, layers = (size[:-1], size[-1]) if kind in _ARRAYS else (size, 0)
    described = _Description(kind, sides, layers, buffer=buffer and buffer.int_ptr)
    flags = int(cl.mem_flags.READ_WRITE if is_written else cl.mem_flags.READ_ONLY)
    flags |= int(cl.mem_flags.USE_HOST_PTR) if host else 0
    status, pointer = ctypes.c_int32(), ctypes.c_void_p
    create = ctypes.CDLL(cl._cl.__file__).clCreateImage
    create.restype, create.argtypes = ctypes.c_ssize_t, (pointer, ctypes.c_uint64, *[pointer] * 4)
    given = (ctypes.c_uint32 * 2)(order, channel_type), ctypes.byref(described), host
    handle = create(context.int_ptr, flags, *given, ctypes.byref(status))
    if status.value:
        raise Refused(f"it cannot make an image of {size}", status.value)
    return cl.Image.from_int_ptr(handle, False)
