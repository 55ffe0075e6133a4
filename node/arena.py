"""Shared memory: one sparse file per master, in which a buffer's id is its offset."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import tempfile
import threading
import weakref
from typing import Any

from .wire import ProtocolError

_MADV_POPULATE_WRITE, _MAP_FIXED = 23, 0x10


def whole_pages(nbytes: int, page: int = mmap.PAGESIZE) -> int:
    return max(-(-nbytes // page), 1) * page


@functools.cache
def _libc() -> Any:
    libc: Any = ctypes.CDLL(None, use_errno=True)
    libc.map = getattr(libc, "mmap64", None) or libc.mmap  # 64-bit offsets on a 32-bit Pi too
    libc.map.restype = ctypes.c_void_p
    libc.map.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def map_buffer(descriptor: int, buffer: int, nbytes: int, margin: int = 0) -> memoryview:
    """Maps one buffer until the last view of it is gone, between margins of private pages.

    The mmap module would hold a file descriptor for each, and run out of them.
    """
    libc, size = _libc(), whole_pages(nbytes)
    access, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

    def place(at: int | None, length: int, access: int, flags: int, *file: int) -> int:
        address: int = libc.map(at, length, access, flags | _MAP_FIXED * bool(at), *file or (-1, 0))
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"cannot map {size} bytes of shared memory")
        return address

    # Addresses that cannot be accessed are not charged as memory.
    start = place(None, size + 2 * margin, 0, private) if margin else 0
    try:
        address = place(start + margin or None, size, access, mmap.MAP_SHARED, descriptor, buffer)
        for at in (start, address + size) if margin else ():
            place(at, margin, access, private)
    except OSError:
        if start:
            libc.munmap(start, size + 2 * margin)
        raise
    pages = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(pages, libc.munmap, address - margin, size + 2 * margin).atexit = False
    return memoryview(pages).cast("B")


def populate(address: int, nbytes: int) -> None:
    """Gets mapped pages in one call, not a fault for each. Before Linux 5.14 it does nothing."""
    if sys.platform == "linux":
        _libc().madvise(address, nbytes, _MADV_POPULATE_WRITE)


class Budget:
    """The memory that all masters together may hold on this node."""

    def __init__(self, total: int) -> None:
        self.total = self.free = total
        self.refusals = 0  # masters watch this, and give up what they only keep as a cache
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> bool:
        with self._lock:
            if nbytes > self.free:
                self.refusals += 1
                return False
            self.free -= nbytes
            return True

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self.free += nbytes


class Arena:
    """One master's buffers. Ids are never reused, so a late message cannot reach a new buffer."""

    def __init__(self, budget: Budget) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("clspan")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        self._budget = budget
        self._end = 0
        self._sizes: dict[int, int] = {}
        self._charges: dict[int, int] = {}
        self._views: dict[int, memoryview] = {}
        self._lock = threading.Lock()

    def lease(self, nbytes: int, used: int) -> int | None:
        """Only the `used` bytes are charged, since a page that is never touched costs nothing."""
        size, charge = whole_pages(nbytes), whole_pages(used)
        if not self._budget.take(charge):
            return None
        buffer, self._end = self._end, self._end + size
        self._sizes[buffer], self._charges[buffer] = size, charge
        os.ftruncate(self.descriptor, self._end)
        return buffer

    def view(self, buffer: int) -> memoryview:
        with self._lock:
            if buffer not in self._sizes:
                raise ProtocolError(f"buffer {buffer} is not leased")
            if buffer not in self._views:
                self._views[buffer] = map_buffer(self.descriptor, buffer, self._sizes[buffer])
            return self._views[buffer]

    def release(self, buffer: int) -> None:
        with self._lock:
            size, charge = self._sizes.pop(buffer), self._charges.pop(buffer)
            self._views.pop(buffer, None)
        if hasattr(mmap, "MADV_REMOVE"):
            # The mmap module would hold the GIL, and so the pulses, while gigabytes are freed.
            _libc().madvise(map_buffer(self.descriptor, buffer, size).obj, size, mmap.MADV_REMOVE)
        self._budget.give_back(charge)

    def close(self) -> None:
        with self._lock:
            self._budget.give_back(sum(self._charges.values()))
            self._charges.clear()
            self._sizes.clear()
            self._views.clear()
            os.close(self.descriptor)
