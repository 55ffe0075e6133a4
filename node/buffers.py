"""A worker's view of the arena, and the commands that move bytes within it.

A reference is a buffer's id, its size and a ticket, and for a kernel's pointer perhaps an offset.
A CPU device computes in the arena itself. Any other device has its own copy of each buffer, which
`load` and `store` bring up to date.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from . import combining, extremes, patterns
from . import spans as scattered
from .arena import map_buffer, populate
from .drivers import POCL
from .wire import SPAN

Reference = tuple[int, ...]
T = TypeVar("T")

_NO_ROOM = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_RESOURCES
_HEADROOM = [128 << 10] * 4
_PARTS_KEPT = 256  # more than a kernel has parameters

# Many kernels stray a little outside an array, which does no harm in an ordinary heap. So buffers
# lie between spare pages, for as long as the system's limit on mappings is far off.
_MARGIN, _MOST_WITH_MARGINS = 1 << 20 if sys.maxsize > 1 << 32 else 64 << 10, 4096

# Changes closer than this are reported as one span, which bounds the size of the report.
_GRAIN = 4096
_COMPARE_BYTES = 256 * _GRAIN


class Mapped(NamedTuple):
    host: NDArray[np.uint8]
    device: Any
    images: dict[Any, Any]  # that have its bytes; the least recently used is first


class Refused(OSError):
    """The driver refuses a call that was made without pyopencl."""

    def __init__(self, what: str, code: int) -> None:
        super().__init__(f"{what} ({cl.status_code.to_string(code, 'error %d')})")
        self.code = code


class Buffers:
    def __init__(self, queue: Any, arena: int, shared: bool, recovering: bool) -> None:
        self._queue = queue
        self._arena = arena
        self._shared = shared
        self._recovering = recovering
        self._pages: dict[int, memoryview] = {}
        self._buffers: dict[int, Mapped] = {}  # least recently used first
        # Not in the arena, which may hold newer bytes that are yet to be loaded.
        self._swapped_out: dict[int, NDArray[np.uint8]] = {}
        self._in_use: set[int] = set()
        # Buffers that start inside others, by id and offset. The least recently used is first.
        self._parts: dict[int, dict[int, Any]] = {}
        # Whether the device can use any of the arena's bytes where they lie, for any purpose.
        self.may_wrap = shared and queue.device.platform.name == POCL

    def with_room(self, command: Callable[..., T], *arguments: Any) -> T:
        """Runs a command, swapping out other buffers for as long as the device refuses it.

        A device may hold less than it reports: other programs use it, or it limits their number.
        """
        self._in_use.clear()
        while True:
            try:
                return command(*arguments)
            except (cl.Error, Refused) as error:
                idle = [number for number in self._buffers if number not in self._in_use]
                if error.code not in _NO_ROOM or self._shared or not idle:
                    raise
            for number in idle[: len(idle) // 2 + 1]:
                contents = np.empty_like(self._buffers[number].host)
                cl.enqueue_copy(self._queue, contents, self._buffers[number].device)
                self._swapped_out[number] = contents
                del self._buffers[number]
                self._parts.pop(number, None)

    def find(self, reference: Reference) -> Mapped:
        number, nbytes = reference[:2]
        self._in_use.add(number)
        buffer = self._buffers.pop(number, None)
        # Exact sizes, so that a checking driver sees an access just past an array's end.
        if buffer is None or len(buffer.host) != nbytes:
            if number not in self._pages:
                margin = _MARGIN if self._shared and len(self._pages) < _MOST_WITH_MARGINS else 0
                self._pages[number] = map_buffer(self._arena, number, nbytes, margin)
            self._parts.pop(number, None)
            host = np.frombuffer(self._pages[number], np.uint8, nbytes)
            buffer = self._wrap(host, self._swapped_out.get(number))
            self._swapped_out.pop(number, None)
        self._buffers[number] = buffer
        return buffer

    def on_device(self, reference: Reference) -> Any:
        """The OpenCL buffer to give a kernel. One with an offset shares the whole one's memory."""
        host, device, _ = self.find(reference)
        if len(reference) < 4:
            return device
        # A pointer past the block is to an array that this piece of the launch does not touch.
        if (offset := reference[3]) >= len(host):
            return device
        parts = self._parts.setdefault(reference[0], {})
        if (part := parts.pop(offset, None)) is None:
            if len(parts) >= _PARTS_KEPT:
                del parts[next(iter(parts))]
            if self.may_wrap:  # which, unlike a sub-buffer, may start anywhere
                part = self._wrap(host[offset:], None).device
            else:
                part = device.get_sub_region(offset, len(host) - offset)
        parts[offset] = part
        return part

    def prepare(self, number: int, nbytes: int) -> None:
        populate(self.find((number, nbytes, 0)).host.ctypes.data, nbytes)

    def drop(self, number: int) -> None:
        self._parts.pop(number, None)
        self._buffers.pop(number, None)
        self._pages.pop(number, None)
        self._swapped_out.pop(number, None)

    def load(self, reference: Reference, spans: bytes) -> None:
        if not self._shared:
            host, device, _ = self.find(reference)
            self._copy_all(
                (device, host[start:stop], {"dst_offset": start})
                for start, stop in SPAN.iter_unpack(spans)
            )

    def store(self, reference: Reference, spans: bytes) -> None:
        if not self._shared:
            host, device, _ = self.find(reference)
            self._copy_all(
                (host[start:stop], device, {"src_offset": start})
                for start, stop in SPAN.iter_unpack(spans)
            )

    def write(self, reference: Reference, spans: bytes, content: bytes) -> None:
        packed = np.frombuffer(content, np.uint8)
        scattered.scatter(self.find(reference).host, scattered.unpack(spans), packed)
        self.load(reference, spans)

    def fill(self, reference: Reference, spans: bytes, pattern: bytes) -> None:
        patterns.repeat(self.find(reference).host, SPAN.iter_unpack(spans), pattern)
        self.load(reference, spans)

    def read(self, reference: Reference, spans: bytes) -> bytes:
        self.store(reference, spans)
        host = self.find(reference).host.data
        return b"".join(host[start:stop] for start, stop in SPAN.iter_unpack(spans))

    def copy(self, target: Reference, spans: bytes, origin: Reference, origins: bytes) -> None:
        """The two lists of spans hold equally many bytes, but may be cut differently."""
        to, source = self.find(target), self.find(origin)
        if self._shared:
            scattered.copy(to.host, scattered.unpack(spans), source.host, scattered.unpack(origins))
            return
        pending, position, end = SPAN.iter_unpack(origins), 0, 0
        for start, stop in SPAN.iter_unpack(spans):
            while start < stop:
                if position == end:
                    position, end = next(pending)
                size = min(stop - start, end - position)
                offsets = {"src_offset": position, "dst_offset": start}
                cl.enqueue_copy(self._queue, to.device, source.device, byte_count=size, **offsets)
                start, position = start + size, position + size

    def reduce(self, total: Reference, partial: Reference, operation: str, dtype: str) -> bool:
        return self._on_host(combining.reduce, [total, partial], operation, dtype)

    def merge(self, merged: Reference, theirs: Reference, original: Reference, unit: int) -> bool:
        return self._on_host(combining.merge, [merged, theirs, original], unit)

    def changes(self, reference: Reference, spans: bytes, original: Reference, shift: int) -> bytes:
        """Compares stored spans with the original's, which lie `shift` bytes further on."""
        new, old = self.find(reference).host, self.find(original).host
        found = (
            _differences(new[start:stop], old[start + shift : stop + shift]) + start
            for start, stop in SPAN.iter_unpack(spans)
        )
        return b"".join(each.astype("<i8").tobytes() for each in found)

    def extremes(
        self, reference: Reference, packed: bytes, stride: int, dtype: str, chunk: int
    ) -> bytes:
        """Makes a table of the least and greatest numbers in runs of the buffer."""
        runs, size = np.frombuffer(packed, "<i8").reshape(-1, 3).tolist(), np.dtype(dtype).itemsize
        spans = (SPAN.pack(at, at + stride * (count - 1) + size) for at, _, count in runs)
        self.store(reference, b"".join(spans))
        return extremes.table_of(self.find(reference).host, runs, stride, dtype, chunk).tobytes()

    def _on_host(self, function: Callable[..., T], buffers: list[Reference], *rest: Any) -> T:
        """Calls a function with the whole contents of the buffers. It may change the first."""
        wholes = [(each, SPAN.pack(0, each[1])) for each in buffers]
        for whole in wholes:
            self.store(*whole)
        result = function(*(self.find(each).host for each in buffers), *rest)
        self.load(*wholes[0])
        return result

    def _copy_all(self, copies: Iterable[tuple[Any, Any, dict[str, int]]]) -> None:
        """Waits only at the end, since a column of a matrix is thousands of tiny copies."""
        events = [
            cl.enqueue_copy(self._queue, target, source, is_blocking=False, **offset)
            for target, source, offset in copies
        ]
        for event in events:
            event.wait()

    def _wrap(self, host: NDArray[np.uint8], swapped_out: NDArray[np.uint8] | None) -> Mapped:
        flags, contents = cl.mem_flags.READ_WRITE, None
        if self._shared:
            flags, contents = flags | cl.mem_flags.USE_HOST_PTR, host
        elif swapped_out is not None and len(swapped_out) == len(host):
            flags, contents = flags | cl.mem_flags.COPY_HOST_PTR, swapped_out
        elif self._recovering:
            flags, contents = flags | cl.mem_flags.COPY_HOST_PTR, host
        buffer = cl.Buffer(self._queue.context, flags, len(host), contents)
        if not self._shared:
            # VC4CL allocates during a launch too, when it is too late to make room.
            _ = [cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, n) for n in _HEADROOM]
        return Mapped(host, buffer, {})


def _differences(new: NDArray[np.uint8], old: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Spans that cover every byte in which the two differ, and end on such bytes."""
    if len(new) <= _GRAIN:
        places = np.flatnonzero(new != old)
        return places[[0, -1]] + np.arange(2) if len(places) else places
    differs = np.zeros(min(_COMPARE_BYTES, -(-len(new) // _GRAIN) * _GRAIN), bool)
    grains: list[Any] = [np.zeros(1, bool)]
    for start in range(0, len(new), _COMPARE_BYTES):
        part = slice(start, start + _COMPARE_BYTES)
        size = len(new[part])
        np.not_equal(new[part], old[part], out=differs[:size])
        differs[size:] = False
        grains.append(differs.reshape(-1, _GRAIN)[: -(-size // _GRAIN)].any(axis=1))
    changed = np.concatenate([*grains, grains[0]])
    spans = np.flatnonzero(changed[1:] != changed[:-1]).reshape(-1, 2) * _GRAIN
    for span in spans:
        first, last = slice(span[0], span[0] + _GRAIN), slice(span[1] - _GRAIN, span[1])
        span[0] = first.start + np.flatnonzero(new[first] != old[first])[0]
        span[1] = last.start + np.flatnonzero(new[last] != old[last])[-1] + 1
    return spans
