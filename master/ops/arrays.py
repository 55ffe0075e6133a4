"""Arrays that stay on the nodes."""

from __future__ import annotations

import functools
import importlib
import math
import weakref
from collections.abc import Callable
from typing import Any, Union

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
from .fetchable import Fetchable
from .fetched import marked
from .habits import takes_no_queue

Axes = Union[int, tuple[int, ...], None]


class FreedError(ClusterError, ValueError):
    """The array was used after `free`."""


@functools.cache
def _module(name: str) -> Any:
    """Imports an operation on first use. Its module is slow to load, and makes arrays in turn."""
    return importlib.import_module(f".{name}", __package__)


def _operator(function: str, name: str, is_reflected: bool = False) -> Callable[..., Any]:
    """Makes the method for an operator, from a function of arithmetic/operators.py."""

    def method(self: ClusterArray, other: Any) -> Any:
        is_number = isinstance(other, (int, float, complex)) and not isinstance(other, np.generic)
        if is_reflected and name == "multiply" and isinstance(other, np.matrix):
            return other * self.get()  # a matrix leaves its product to whatever has `__rmul__`
        if not (is_number or isinstance(other, ClusterArray)):
            if (function, name) == ("update", "power"):
                return self**other  # Python 3.9 would not try that by itself
            return NotImplemented  # NumPy then works on a fetched copy, by `__array_ufunc__`
        queue = getattr(_module("arithmetic.operators"), function)
        return queue(name, other, self) if is_reflected else queue(name, self, other)

    return method


def _arithmetic(name: str) -> list[Callable[..., Any]]:
    """Makes an operator's three methods: plain, reflected and in place."""
    return [_operator("binary", name), _operator("binary", name, True), _operator("update", name)]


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


class ClusterArray(Fetchable):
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

    @takes_no_queue
    def get(self) -> np.ndarray:
        """Waits for the queued work that writes the array, and returns its contents."""
        return self[...]  # type: ignore[no-any-return]

    @takes_no_queue
    def set(self, values: ArrayLike) -> None:
        """Replaces the contents with a number, or with an array of the same shape and kind."""
        is_array = isinstance(values, (np.ndarray, ClusterArray))
        if is_array or not self._dtype.names:
            given = values.dtype if is_array else np.asarray(values).dtype  # type: ignore[union-attr]
            # Python's integers have no sign or size of their own.
            is_free = not is_array and given.kind in "iu" and self._dtype.kind in "biu"
            if not (is_free or np.can_cast(given, self._dtype, "same_kind")):
                raise TypeError(f"cannot set a {self._dtype} array to {given} values")
        values = np.asarray(self._assigned(values), self._dtype)
        if values.shape not in ((), self._shape):
            raise ValueError(f"cannot set an array of shape {self._shape} to shape {values.shape}")
        self[...] = values

    @takes_no_queue
    def copy(self) -> ClusterArray:
        """Queues a copy, which is made on the nodes."""
        twin = ClusterArray(self._context, self._shape, self._dtype)
        whole = Region.span(0, self.nbytes)
        self._context.engine.submit(transfers.copy(self, whole, twin, whole))
        return twin

    @takes_no_queue
    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> ClusterArray:
        """Queues a copy of another type. Without `copy`, it returns itself if it has that type."""
        if np.dtype(dtype) == self._dtype and not copy:
            return self
        converted: ClusterArray = _module("arithmetic.operators").convert(self, np.dtype(dtype))
        return converted

    @takes_no_queue
    def fill(self, value: Any) -> None:
        """Queues setting every element to a number, or to the value of a 0-d cluster array."""
        if np.ndim(value) and not (self._dtype.names and isinstance(value, tuple)):
            raise ValueError(f"fill() takes one value, not shape {np.shape(value)}; use set()")
        if isinstance(value, ClusterArray):
            return _module("arithmetic.operators").assign(self, value)  # type: ignore[no-any-return]
        (element := np.zeros((), self._dtype)).fill(value)
        if element.nbytes > transfers.MAX_PATTERN_BYTES:
            return self.set(element)
        self._context.submit(transfers.fill(self, Region.span(0, self.nbytes), element.tobytes()))

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> ClusterArray:
        """Queues the sum over some axes. Over all of them, it is a 0-d cluster array."""
        return self._reduced("sum", axis, dtype, keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> ClusterArray:
        """Queues the mean over some axes, or over all."""
        return self._reduced("mean", axis, dtype, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> ClusterArray:
        """Queues the least element along some axes, or of all."""
        return self._reduced("min", axis, None, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> ClusterArray:
        """Queues the greatest element along some axes, or of all."""
        return self._reduced("max", axis, None, keepdims)

    def reshape(self, *shape: Any, order: str = "C") -> ClusterArray:
        """An array of another shape that shares this one's bytes. One length may be -1."""
        if order != "C":
            raise ValueError(f"a cluster array's order is 'C', not {order!r}")
        self._buffer_for(self._context)
        outline = np.empty(self._shape, np.dtype([]))  # its elements have no bytes
        return self._view(0, outline.reshape(*shape).shape, self._dtype)

    @property
    def view(self) -> ViewIndexer:
        """`x.view[index]` shares the bytes of a contiguous run, of which `x[index]` is a copy."""
        return ViewIndexer(self)

    def free(self) -> None:
        """Releases the memory, which its views share, once queued work is done with it."""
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
        given = np.asarray(self._assigned(values), self._dtype)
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

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("power")
    __lt__, __gt__ = _operator("compare", "less"), _operator("compare", "less", True)
    __le__, __ge__ = _operator("compare", "less_equal"), _operator("compare", "less_equal", True)

    def __neg__(self) -> Any:
        return _module("arithmetic.operators").unary("negative", self)

    def __pos__(self) -> ClusterArray:
        return self.copy()

    def __abs__(self) -> Any:
        return _module("arithmetic.operators").unary("absolute", self)

    def __matmul__(self, other: Any) -> Any:
        return self._matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self._matmul(other, self)

    def __copy__(self) -> ClusterArray:
        return self.copy()

    def __deepcopy__(self, memo: object) -> ClusterArray:
        return self.copy()

    def __reduce__(self) -> Any:
        raise TypeError("a cluster array cannot be pickled; pickle the result of get()")

    def __repr__(self) -> str:
        freed = "" if self._release.alive else ", freed"
        return f"ClusterArray(shape={self._shape}, dtype={self._dtype}{freed})"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """Has a notebook's cell that ends in `x.sum()` show the sum."""
        is_number = self._is_number
        printer.text(f"ClusterArray({self!s}, dtype={self._dtype})" if is_number else repr(self))

    @property
    def _is_number(self) -> bool:
        return not self._shape and self._release.alive and not self._context.engine.closed

    def _matmul(self, a: Any, b: Any) -> Any:
        return _module("matmul").matmul(self._context, a, b)

    def _reduced(self, *arguments: Any) -> ClusterArray:
        result: ClusterArray = _module("arithmetic.reducing").reduce(self, *arguments)
        return result

    def _view(self, start: int, shape: tuple[int, ...], dtype: DTypeLike) -> ClusterArray:
        """An array that shares this one's bytes, from the offset `start` on."""
        view = object.__new__(ClusterArray)
        base = self if self._base is None else self._base
        vars(view).update(vars(self), _shape=shape, _dtype=np.dtype(dtype), _base=base)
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


class ViewIndexer:
    """What `x.view` gives. Indexing it makes a cluster array that shares the bytes of `x`."""

    def __init__(self, array: ClusterArray) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> ClusterArray:
        array = self._array
        array._buffer_for(array._context)
        selection = Selection(array.shape, array.dtype.itemsize, index)
        if not selection.is_one_run:
            raise ValueError(
                f"a view is a contiguous run of elements, in order, and this index of shape "
                f"{array.shape} does not pick one; x[index] fetches a copy of any slice"
            )
        return array._view(selection.region.start, selection.shape, array.dtype)

    def __setitem__(self, index: Any, values: Any) -> None:
        """Copies a cluster array on the nodes. Python also ends `x.view[index] += y` with this."""
        if isinstance(values, ClusterArray):
            _module("arithmetic.operators").assign(self[index], values)
        else:
            self[index][...] = values

    def __call__(self, *_: Any, **__: Any) -> None:
        raise TypeError("view takes an index, as in x.view[2:5]; for another type, use astype()")

    __iter__ = None
