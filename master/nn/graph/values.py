"""The buffers that a graph's views look into: computed values, and constants such as weights."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ...plan.tasks import Read
from ...plan.views import View
from ...runtime.memory.buffer import Buffer, Copy

_HASHED_BYTES = 4096

Release = Callable[[Buffer], None]


class Value:
    """Elements of one type. It lies in scratch memory, unless it is `bound` to another buffer."""

    def __init__(self, size: int, dtype: np.dtype[Any], bound: Any = None) -> None:
        self.size, self.dtype, self.bound = size, dtype, bound


class Constant(Value):
    """Elements that the master keeps, so that any node can be sent them, but only once.

    Their copies leave the nodes when it is garbage collected.
    """

    def __init__(self, elements: np.ndarray, key: Hashable, release: Release | None) -> None:
        super().__init__(elements.size, elements.dtype)
        self.elements, self.key, self._release = elements, key, release

    @functools.cached_property
    def read(self) -> Read:
        """What a launch names it by. Most constants are only scalars, and never need this."""
        assert self._release
        buffer = Buffer(self.elements.nbytes)
        Copy(buffer, self.elements.view(np.uint8), buffer.whole, buffer.whole)
        weakref.finalize(self, self._release, buffer).atexit = False
        return Read(buffer, buffer.whole)


def contents(view: View) -> np.ndarray | None:
    """A view's elements, if they are constants."""
    return view.of_array(view.buffer.elements) if isinstance(view.buffer, Constant) else None


def owner(array: np.ndarray) -> np.ndarray:
    """The array whose memory this one views."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Constants:
    """Lets the traces of a model at different sizes share their constants.

    All floating-point numbers become `real`.
    """

    def __init__(self, real: np.dtype[Any], release: Release | None = None) -> None:
        self.real, self._release = real, release
        self._alive: weakref.WeakValueDictionary[Any, Constant] = weakref.WeakValueDictionary()

    def stored_type(self, dtype: Any) -> np.dtype[Any]:
        given: np.dtype[Any] = np.dtype(dtype)
        return given if given.kind in "biu" else self.real

    def view(self, array: np.ndarray) -> View:
        """Views an array as a constant. An axis that only repeats its elements gets a step of 0."""
        distinct = array
        for axis in range(array.ndim):
            first, second = (distinct[(slice(None),) * axis + (slice(n, n + 1),)] for n in (0, 1))
            if second.size and (not distinct.strides[axis] or _repeats(distinct, first, second)):
                distinct = first
        whole, itemsize = owner(distinct), distinct.itemsize
        is_lasting = whole.nbytes > _HASHED_BYTES and not whole.flags.writeable
        is_ready = whole.dtype == distinct.dtype == self.stored_type(distinct.dtype)
        if not (is_lasting and is_ready and whole.flags.forc and distinct.size > 1):
            return self.dense(distinct).broadcast(array.shape)
        # A file's weights are known by their address, since reading them would make tracing slow.
        constant = self._shared((whole.ctypes.data, whole.nbytes), lambda: whole)
        start = (distinct.ctypes.data - whole.ctypes.data) // itemsize
        steps = tuple(stride // itemsize for stride in distinct.strides)
        return View(constant, distinct.shape, steps, start).broadcast(array.shape)

    def dense(self, array: np.ndarray) -> View:
        """Views an array as a constant that has its elements in C order."""
        with np.errstate(over="ignore"):
            elements = np.array(array, self.stored_type(array.dtype), order="C").reshape(-1)
        key = elements.dtype, hashlib.sha256(elements.data).digest()
        return View.dense(self._shared(key, lambda: elements), array.shape)

    def scaled(self, weights: View, factors: np.ndarray) -> View:
        """Multiplies constants by a factor for each index of axis 0."""
        factors = factors.astype(self.real).reshape(-1, *[1] * (len(weights.shape) - 1))

        def multiply() -> np.ndarray:
            product = contents(weights) * factors
            return np.ascontiguousarray(product.transpose(weights.order))

        constant = self._shared((weights.buffer.key, weights[1:], factors.tobytes()), multiply)
        return View.dense(constant, weights.shape, weights.order)

    def _shared(self, key: Hashable, make: Callable[[], np.ndarray]) -> Constant:
        if not (constant := self._alive.get(key)):
            constant = self._alive[key] = Constant(make().ravel("K"), key, self._release)
        return constant


def _repeats(array: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether each slice has the bits of the first. The second usually settles that it has not."""
    if first.tobytes() != second.tobytes():
        return False
    bits = f"u{array.itemsize}"
    return bool((np.ascontiguousarray(array).view(bits) == first.copy().view(bits)).all())
