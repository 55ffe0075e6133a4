"""Memory on the master for the NumPy arrays that calls return."""

from __future__ import annotations

import time
import weakref
from collections import deque

import numpy as np

from ..net.pipes import Bytes

_SMALLEST = 512 << 10  # malloc reuses smaller ones by itself
_SPARE_SECONDS = 5


class Results:
    """Reuses the memory of results that the user has dropped.

    The first touch of fresh pages can take as long as receiving their contents.
    """

    def __init__(self) -> None:
        self._spares: deque[tuple[Bytes, float]] = deque(maxlen=2)
        self._is_open = True

    def take(self, nbytes: int) -> Bytes:
        """Uninitialised bytes. Any thread may call this."""
        if nbytes < _SMALLEST:
            return np.empty(nbytes, np.uint8)
        memory = self._spare_of(nbytes)
        if memory is None:
            memory = np.empty(nbytes, np.uint8)
        # Through a memoryview, so that every view of the result keeps `lent` itself alive.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, self._keep, memory).atexit = False
        return lent

    def release_stale(self) -> None:
        if all(at < time.monotonic() - _SPARE_SECONDS for _, at in list(self._spares)):
            self._spares.clear()

    def close(self) -> None:
        self._is_open = False
        self._spares.clear()

    def _spare_of(self, nbytes: int) -> Bytes | None:
        """Frees those of other sizes on the way, so that spares never raise the peak."""
        try:
            while len(memory := self._spares.pop()[0]) != nbytes:
                pass
        except IndexError:
            return None
        return memory

    def _keep(self, memory: Bytes) -> None:
        if self._is_open:
            self._spares.append((memory, time.monotonic()))
