"""Memory on the master that is used again once it is dropped."""

from __future__ import annotations

import time
import weakref

import numpy as np

from ..net.pipes import Bytes

_SMALLEST = 512 << 10  # smaller ones gain too little
_SPARE_SECONDS = 5


class Recycler:
    """Hands out arrays of bytes, and keeps the memory of those that are dropped for a while.

    Filling fresh pages takes up to ten times as long. Any thread may call it, and so may the
    garbage collector, so it takes no lock.
    """

    def __init__(self, most_spares: int) -> None:
        self._most_spares = most_spares
        self._spares: dict[int, tuple[Bytes, float]] = {}  # by id, oldest first

    def take(self, nbytes: int) -> Bytes:
        """Uninitialised bytes."""
        if nbytes < _SMALLEST:
            return np.empty(nbytes, np.uint8)
        memory = self._spare_of(nbytes)
        if memory is None:
            self._release(nbytes)  # so that spares never raise the peak
            memory = np.empty(nbytes, np.uint8)
        # Through a memoryview, so that every view of the result keeps `lent` itself alive.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, self._keep, memory).atexit = False
        return lent

    def release_stale(self) -> None:
        cutoff = time.monotonic() - _SPARE_SECONDS
        for key, (_, dropped_at) in self._spares.copy().items():
            if dropped_at < cutoff:
                self._spares.pop(key, None)

    def close(self) -> None:
        self._most_spares = 0
        self._spares.clear()

    def _spare_of(self, nbytes: int) -> Bytes | None:
        for key, (memory, _) in reversed(self._spares.copy().items()):
            if len(memory) == nbytes and self._spares.pop(key, None) is not None:
                return memory
        return None

    def _release(self, nbytes: int) -> None:
        """Frees the oldest spares, until they add up to so many bytes."""
        for key in list(self._spares):
            if nbytes > 0 and (spare := self._spares.pop(key, None)):
                nbytes -= len(spare[0])

    def _keep(self, memory: Bytes) -> None:
        self._spares[id(memory)] = memory, time.monotonic()
        keys = list(self._spares)
        for key in keys[: max(len(keys) - self._most_spares, 0)]:
            self._spares.pop(key, None)
