"""A model's weights. The master keeps them, so that any node can be sent them, but only once."""

from __future__ import annotations

import hashlib
import weakref
from typing import Any

import numpy as np

from ...plan.tasks import Read
from ...runtime.memory.buffer import Buffer, Copy
from ...runtime.queue.engine import Engine


class Constant:
    """A read-only array for the nodes. Its copies leave them when it is garbage collected."""

    def __init__(self, values: np.ndarray, engine: Engine, origin: object = None) -> None:
        contents = values.reshape(-1).view(np.uint8)
        buffer = Buffer(len(contents))
        Copy(buffer, contents, buffer.whole, buffer.whole)
        self.buffer, self.read = buffer, Read(buffer, buffer.whole)
        self._origin = origin  # so that the address in its key is not used again
        weakref.finalize(self, engine.release, buffer).atexit = False


class Constants:
    """Lets the traces of a model at different sizes share their constants."""

    def __init__(self, dtype: np.dtype[Any], engine: Engine) -> None:
        self._dtype, self._engine = dtype, engine
        self._alive: weakref.WeakValueDictionary[Any, Constant] = weakref.WeakValueDictionary()

    def of(self, values: np.ndarray) -> Constant:
        """Returns the constant with these values, which it finds by their hash."""
        values = np.ascontiguousarray(values, self._dtype)
        key = hashlib.sha256(values.reshape(-1).data).digest()
        return self._alive.get(key) or self._alive.setdefault(key, Constant(values, self._engine))

    def of_filters(self, weights: np.ndarray, scale: np.ndarray | None) -> Constant:
        """Returns the constant for scaled filters.

        They are found by their address, since reading them all would make each trace slow.
        """
        factors = None if scale is None or (scale == 1).all() else scale.astype(self._dtype)
        place = weights.ctypes.data, weights.shape, weights.strides, weights.dtype
        key = place, None if factors is None else factors.tobytes()
        if not (constant := self._alive.get(key)):
            scaled = weights if factors is None else weights * factors.reshape(-1, 1, 1, 1)
            values = np.ascontiguousarray(scaled, self._dtype)
            constant = self._alive[key] = Constant(values, self._engine, weights)
        return constant
