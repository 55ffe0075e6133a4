"""Lets Python and NumPy work on fetched copies of cluster arrays, and warns where that is slow."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from ..runtime.context import Context

_LARGE_BYTES = 1 << 20
_LIBRARIES = tuple(str(Path(each).parent) for each in (np.__file__, Path(__file__).parent))

# NumPy would call a cluster array's own method of that name, and so return a cluster array.
_METHODS: dict[Callable[..., Any], str] = {
    **{np.sum: "sum", np.mean: "mean", np.reshape: "reshape"},
    **{np.min: "min", np.amin: "min", np.max: "max", np.amax: "max"},
}
_FORMS: dict[Any, str] = {
    **{function: f"x.{name}()" for function, name in _METHODS.items()},
    operator.setitem: "y.view[index] = x",
    np.reshape: "x.reshape(shape)",
    np.ravel: "x.reshape(-1)",
    np.copy: "x.copy()",
    np.dot: "x @ y",
    np.vdot: "x @ y",
    np.linalg.norm: "(x @ x) ** 0.5, for a vector,",
    np.negative: "-x",
    np.absolute: "abs(x)",
    np.square: "x ** 2",
    np.where: 'cluster.evaluate("c ? x : y", c=c, x=x, y=y)',
    np.clip: 'cluster.evaluate("clamp(x, low, high)", x=x, low=low, high=high)',
    np.equal: 'cluster.evaluate("x == y", x=x, y=y)',
    np.not_equal: 'cluster.evaluate("x != y", x=x, y=y)',
}
_OPERATORS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//"},
    **{"remainder": "%", "power": "**", "less": "<", "less_equal": "<=", "greater": ">"},
    **{"greater_equal": ">="},
}
_OPENCL_NAMES = {"maximum": "max", "minimum": "min"}
_IN_OPENCL = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p floor ceil rint trunc sin cos tan sinh
    cosh tanh asin acos atan atan2 hypot fabs fmax fmin max min isnan isinf isfinite"""


class Fetchable:
    """The methods of a cluster array that work on a fetched copy, and so wait for it."""

    # Not an abstract class, which would slow the `isinstance` tests of every launch.
    _context: Context
    _matmul: Callable[..., Any]
    get: Callable[..., np.ndarray]
    nbytes: Any
    _is_number: Any

    def item(self) -> Any:
        """Fetches the only element, as a Python number."""
        return self.get().item()

    def __iter__(self) -> Any:
        return iter(self.get())

    def __bool__(self) -> bool:
        return bool(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __format__(self, spec: str) -> str:
        """Shows the value of a 0-d array, as `str` does."""
        return format(self.get()[()], spec) if self._is_number else super().__format__(spec)

    def __str__(self) -> str:
        return str(self.get()) if self._is_number else repr(self)

    @staticmethod
    def _assigned(values: Any) -> Any:
        """Passes on what is to be assigned to an array by way of the master."""
        if isinstance(values, Fetchable):
            _note_fetch(values._context, operator.setitem, values.nbytes)
        return values

    if not TYPE_CHECKING:  # or no misspelt attribute would be found

        def __getattr__(self, name: str) -> Any:
            is_numpys = hasattr(np.ndarray, name) and not name.startswith("_")
            hint = f"; x.get().{name} has NumPy work on a fetched copy" * is_numpys
            raise AttributeError(f"a cluster array has no attribute {name!r}{hint}")

    def __eq__(self, other: object) -> Any:
        _note_fetch(self._context, np.equal, self.nbytes)
        return self.get() == _fetched(other)

    def __ne__(self, other: object) -> Any:
        _note_fetch(self._context, np.not_equal, self.nbytes)
        return self.get() != _fetched(other)

    __hash__ = object.__hash__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a cluster array cannot be viewed without a copy")
        return np.asarray(self.get(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`ndarray @ cluster_array` runs on the cluster. NumPy does the rest on fetched copies."""
        if ufunc is np.matmul and method == "__call__" and not options:
            return self._matmul(*inputs)
        written = (*options.get("out", ()), *inputs[: method == "at"])
        if any(isinstance(each, Fetchable) for each in written):
            return NotImplemented
        if method == "__call__":
            nbytes = sum(each.nbytes for each in inputs if isinstance(each, Fetchable))
            others = (each for each in inputs if not isinstance(each, Fetchable))
            _note_fetch(self._context, ufunc, nbytes, others)
        return getattr(ufunc, method)(*_fetched(inputs), **_fetched(options))

    def __array_function__(self, function: Any, types: Any, given: Any, options: Any) -> Any:
        """Does what NumPy would, but keeps it from calling the array's own methods."""
        _note_fetch(self._context, function, self.nbytes)
        usual = np.ndarray.__array_function__
        if any(each is not type(self) and each.__array_function__ is not usual for each in types):
            return function(*_fetched(given), **_fetched(options))  # such as a Dask array's own
        if function in _METHODS:
            given = (*_fetched(given[:1]), *given[1:])
            options = {**options, "a": _fetched(options["a"])} if "a" in options else options
        return usual(np.empty(0), function, (), given, options)


def _fetched(value: Any) -> Any:
    """Replaces the cluster arrays in it with NumPy copies."""
    if type(value) in (list, tuple):
        return type(value)(map(_fetched, value))
    if type(value) is dict:
        return {key: _fetched(each) for key, each in value.items()}
    return value.get() if isinstance(value, Fetchable) else value


def _note_fetch(
    context: Context, function: Callable[..., Any], nbytes: int, others: Iterable[Any] = ()
) -> None:
    """Warns, the first time, that the function fetches much that could stay on the nodes.

    `others` are its operands that are not cluster arrays.
    """
    if nbytes < _LARGE_BYTES or not (form := _form(function, list(others))):
        return
    if form not in (warned := context.memos.setdefault(Fetchable, set())):
        warned.add(form)
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame, level = frame.f_back, level + 1
        warnings.warn(
            f"{function.__name__} fetches {nbytes / 1e6:.1f} MB of a cluster array to work "
            f"on it here. {form} stays on the nodes. To fetch it without a warning, use x.get().",
            RuntimeWarning,
            level,
        )


def _form(function: Any, others: list[Any]) -> str | None:
    """How to write the same thing so that it runs on the nodes, if that can be done."""
    if symbol := _OPERATORS.get(function.__name__):
        if any(np.ndim(each) for each in others):
            return f"x {symbol} cluster.array(y)"
        if any(isinstance(each, (np.generic, np.ndarray)) for each in others):
            return f"x {symbol} y.item(), with a Python number in place of NumPy's,"
        return f"x {symbol} y"
    name = _OPENCL_NAMES.get(function.__name__, function.__name__.replace("arc", "a"))
    if isinstance(function, np.ufunc) and name in _IN_OPENCL.split():
        rest = '(x)", x=x)' if function.nin == 1 else '(x, y)", x=x, y=y)'
        return f'cluster.evaluate("{name}{rest}'
    return _FORMS.get(function)
