"""Arrays that stay on the nodes."""

from __future__ import annotations

import importlib
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..errors import ClusterError
from ..plan.regions import Region
from ..plan.slices import Selection
from ..runtime.context import Context
from ..runtime.memory.buffer import Buffer
from ..runtime.queue.operation import Operation
from ..runtime.recovery.durable import DurableBuffer
from ..runtime.tally import Traffic
from . import transfers
from .fetched import marked


class FreedError(ClusterError, ValueError):
    """The array was used after `free`."""


def _matmul(context: Context, *operands: Any) -> Any:
    """Imports the product on first use. Its module is slow to load, and makes arrays in turn."""
    return importlib.import_module(".matmul", __package__).matmul(context, *operands)


def new_result(
    context: Context, shape: tuple[int, ...], dtype: np.dtype[Any], resident: bool
) -> tuple[Any, Buffer]:
    """A cluster array of zeros or an uninitialised NumPy array, and where a job writes it."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not resident:
        array = context.fleet.results.take(nbytes).view(dtype).reshape(shape)
        return array, Buffer.borrow(array, is_result=True)
    if nbytes > sum(device.memory.capacity for device in context.fleet.devices):
        np.empty(shape, dtype)  # the rest would spill to the master: fail now if it cannot
    result = ClusterArray(context, shape, dtype, is_checked=True)
    return result, result._buffer


class ClusterArray:
    """A C-ordered array on the nodes. Make one with `cluster.array` or `cluster.zeros`."""

    # It is a typed view of a buffer's bytes, from this offset on. One that shares another
    # array's buffer holds that array, whose end frees the buffer.
    _start = 0
    _base: ClusterArray | None = None

    def __init__(
        self, context: Context, shape: Any, dtype: DTypeLike, is_checked: bool = False
    ) -> None:
        template = np.empty((), dtype)
        if template.dtype.hasobject or not template.dtype.isnative or template.shape:
            raise TypeError(f"a cluster array holds plain values in native byte order, not {dtype}")
        context.engine.check_open()
        if not is_checked:
            shape = np.broadcast_to(template, shape).shape
        self._shape: tuple[int, ...] = shape
        self._dtype = template.dtype
        self._context = context
        self._buffer = DurableBuffer(self.nbytes)
        self._release = weakref.finalize(self, context.engine.release, self._buffer)
        self._release.atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def get(self) -> np.ndarray:
        """Waits for the queued work that writes the array, and returns its contents."""
        return self[...]  # type: ignore[no-any-return]

    def set(self, values: ArrayLike) -> None:
        """Replaces the contents with a number, or with an array of the same shape and kind."""
        is_array = isinstance(values, (np.ndarray, ClusterArray))
        if is_array or not self._dtype.names:
            given = values.dtype if is_array else np.asarray(values).dtype  # type: ignore[union-attr]
            # Python's integers have no sign or size of their own.
            is_free = not is_array and given.kind in "iu" and self._dtype.kind in "biu"
            if not (is_free or np.can_cast(given, self._dtype, "same_kind")):
                raise TypeError(f"cannot set a {self._dtype} array to {given} values")
        values = np.asarray(values, self._dtype)
        if values.shape not in ((), self._shape):
            raise ValueError(f"cannot set an array of shape {self._shape} to shape {values.shape}")
        self[...] = values

    def copy(self) -> ClusterArray:
        """Queues a copy, which is made on the nodes."""
        twin = ClusterArray(self._context, self._shape, self._dtype)
        whole = Region.span(0, self.nbytes)
        self._context.engine.submit(transfers.copy(self, whole, twin, whole))
        return twin

    def free(self) -> None:
        """Releases the memory, once queued work is done with it."""
        self._release()

    def __getitem__(self, index: Any) -> Any:
        self._buffer_for(self._context)
        selection = Selection(self._shape, self._dtype.itemsize, index)
        region = selection.region
        packed = self._context.fleet.results.take(region.nbytes)
        self._context.engine.submit(transfers.read(self, region, packed, queued=False))
        if not region:
            return np.empty(selection.shape, self._dtype)
        part = self._as_box(packed, selection)[selection.residue]
        values = np.asarray(part, order="C").reshape(selection.shape)
        return values[()] if selection.is_scalar else marked(values, self, index)

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        context, buffer = self._context, self._buffer_for(self._context)
        selection = Selection(self._shape, self._dtype.itemsize, index)
        region = selection.region
        given = np.asarray(values, self._dtype)
        if given.shape != selection.shape:
            spread = np.empty(selection.shape, self._dtype)
            spread[...] = given
            given = spread

        async def edit(_: Operation) -> None:
            packed = await buffer.read(region.shifted(self._start), Traffic())
            part = self._as_box(packed, selection)[selection.residue]
            part[...] = given.reshape(part.shape)
            await transfers.write_now(self, region, packed)

        if region and selection.fills_box:  # then the residue only flips axes, and undoes itself
            box = given.reshape(selection.box_shape)[selection.residue]
            contents = np.asarray(box, order="C").reshape(-1).view(np.uint8)
            context.engine.submit(transfers.write(self, region, contents, queued=False))
        elif region:
            context.engine.call(edit, writes=[buffer], reveals=True)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of an array with no dimensions")
        return self._shape[0]

    def __iter__(self) -> Any:
        return iter(self.get())

    def __bool__(self) -> bool:
        return bool(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __eq__(self, other: object) -> Any:
        return self.get() == other

    def __ne__(self, other: object) -> Any:
        return self.get() != other

    __hash__ = object.__hash__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a cluster array cannot be viewed without a copy")
        return np.asarray(self.get(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`ndarray @ cluster_array` runs on the cluster. NumPy does the rest on fetched copies."""
        if ufunc is np.matmul and method == "__call__" and not options:
            return _matmul(self._context, *inputs)
        written = (*options.get("out", ()), *inputs[: method == "at"])
        if any(isinstance(each, ClusterArray) for each in written):
            return NotImplemented
        fetched = (each.get() if isinstance(each, ClusterArray) else each for each in inputs)
        return getattr(ufunc, method)(*fetched, **options)

    def __matmul__(self, other: Any) -> Any:
        return _matmul(self._context, self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _matmul(self._context, other, self)

    def __copy__(self) -> ClusterArray:
        return self.copy()

    def __deepcopy__(self, memo: object) -> ClusterArray:
        return self.copy()

    def __reduce__(self) -> Any:
        raise TypeError("a cluster array cannot be pickled; pickle the result of get()")

    def __repr__(self) -> str:
        freed = "" if self._release.alive else ", freed"
        return f"ClusterArray(shape={self._shape}, dtype={self._dtype}{freed})"

    def _view(self, start: int, shape: tuple[int, ...], dtype: DTypeLike) -> ClusterArray:
        """An array that shares this one's bytes, from the offset `start` on."""
        view = object.__new__(ClusterArray)
        vars(view).update(vars(self), _shape=shape, _dtype=np.dtype(dtype), _base=self)
        view._start += start
        if not 0 <= start <= self.nbytes - view.nbytes:
            raise ValueError(f"{view.nbytes} bytes at {start} are outside {self.nbytes} bytes")
        return view

    def _whole(self) -> ClusterArray:
        """This array, or a copy if it is only part of its buffer, for the built-in operations."""
        return self if self._base is None or self.nbytes == self._buffer.nbytes else self.copy()

    def _as_box(self, packed: np.ndarray, selection: Selection) -> np.ndarray:
        return packed.view(self._dtype).reshape(selection.box_shape)

    def _buffer_for(self, context: Context) -> DurableBuffer:
        self._context.engine.check_open()
        if context.engine is not self._context.engine:
            raise ValueError("the array belongs to another cluster; pass its get() instead")
        if not self._release.alive:
            raise FreedError("the array was freed")
        return self._buffer
