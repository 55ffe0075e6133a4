"""Python's operators on cluster arrays, with NumPy's rules for types and broadcasting."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Union

import numpy as np

from ...plan.regions import Region
from ...runtime.tally import Tally
from .. import transfers
from ..arrays import ClusterArray
from ..tensor.expressions import BOOL, HALF, Expression, applied, cast, scalar
from .calls import (
    Input,
    apart_from,
    array_input,
    broadcast_shapes,
    check_type,
    compute,
    number_input,
)

Side = Union[ClusterArray, int, float, complex]

_SINGLE, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)
_SIGNED, _UNSIGNED = np.dtype(np.int64), np.dtype(np.uint64)
# NumPy's name for each operator, and that of Python's `operator` module.
_ARITHMETIC = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"},
    **{"floor_divide": "floordiv", "remainder": "mod", "power": "pow"},
}
_OF_BOOLEANS = {"add": "or", "multiply": "and"}


def binary(name: str, a: Side, b: Side, in_place: bool = False) -> ClusterArray:
    """Queues `a + b` or the like. If it is `in_place`, the result is `a`."""
    function = getattr(operator, f"__{'i' * in_place}{_ARITHMETIC[name]}__")
    given = [
        np.ones(1, check_type(x.dtype, name)) if type(x) is ClusterArray else x for x in (a, b)
    ]
    # NumPy itself says what type the result has, and what is wrong with a number or a cast.
    with np.errstate(all="ignore"):
        dtype = check_type(getattr(operator, f"__{_ARITHMETIC[name]}__")(*given).dtype, name)
        stored = function(*given).dtype if in_place else dtype
        inputs = [_input(each, dtype) for each in (a, b)]
    exponent = b if name == "power" and type(b) is not ClusterArray and b in (2, 0.5, -1) else None
    expression = _arithmetic(name, _dtype_of(a), _dtype_of(b), dtype, stored, exponent)
    return _queue(name, expression, inputs, in_place)


def update(name: str, a: ClusterArray, b: Side) -> ClusterArray:
    """Queues `a += b` or the like."""
    return binary(name, a, b, in_place=True)


def compare(name: str, a: Side, b: Side) -> ClusterArray:
    """Queues `a < b` if the name is "less", and `a <= b` if it is "less_equal"."""
    label, types = name, [_loop_type(each, name) for each in (a, b)]
    left, right, _ = getattr(np, name).resolve_dtypes((*types, None))
    check_type(left, name)
    number, array = (b, a) if isinstance(a, ClusterArray) else (a, b)
    if left.kind in "iu" and isinstance(number, int):
        low, high = np.iinfo(left).min, np.iinfo(left).max
        if not low <= number <= high:  # so every element gives the same answer
            is_true = getattr(operator, "lt" if name == "less" else "le")(
                *(0 if each is array else each for each in (a, b))
            )
            name, a, b = ("less_equal", array, high) if is_true else ("less", array, low)
    with np.errstate(all="ignore"):
        inputs = [_input(a, left), _input(b, right)]
    return _queue(label, _comparison(name, _dtype_of(a), _dtype_of(b), left, right), inputs)


def unary(name: str, x: ClusterArray) -> ClusterArray:
    """Queues `-x` or `abs(x)`."""
    getattr(np, name)(np.empty(0, check_type(x.dtype, name)))  # which refuses to negate booleans
    return _queue(name, cast(applied(name, _operand(0, x.dtype, x.dtype)), x.dtype), [x])


def convert(x: ClusterArray, dtype: np.dtype[Any]) -> ClusterArray:
    """Queues `x.astype(dtype)`."""
    if dtype == x.dtype:
        assign(twin := ClusterArray(x._context, x.shape, dtype), x)
        return twin
    given = array_input(0, check_type(x.dtype, "astype"))
    return _queue("astype", cast(given, check_type(dtype, "astype")), [x])


def assign(target: ClusterArray, x: ClusterArray) -> None:
    """Queues `target[...] = x`."""
    if x.ndim > target.ndim and math.prod(x.shape[: x.ndim - target.ndim]) == 1:
        x = x.reshape(x.shape[x.ndim - target.ndim :])
    if (x.shape, x.dtype) != (target.shape, target.dtype):
        given = array_input(1, check_type(x.dtype, "converting"))
        value = cast(given, check_type(target.dtype, "converting"))
        _queue("assign", value, [target, x], in_place=True)
    elif (x._buffer, x._start) != (target._buffer, target._start):
        source, whole = apart_from(target, x), Region.span(0, x.nbytes)
        target._context.submit(transfers.copy(source, whole, target, whole))


def named(inputs: Sequence[Input]) -> dict[str, Input]:
    """Gives an operator's operands the names that a report uses."""
    names = ["the left operand", "the right operand"] if len(inputs) > 1 else ["the operand"]
    return dict(zip(names, inputs))


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which kernels compute for a result of this one."""
    return _SINGLE if dtype == HALF else _BYTE if dtype == BOOL else dtype


def _queue(
    label: str, expression: Expression, inputs: list[Input], in_place: bool = False
) -> ClusterArray:
    arrays = [each for each in inputs if isinstance(each, ClusterArray)]
    first, shape = arrays[0], broadcast_shapes(*[each.shape for each in arrays])
    if in_place and shape != first.shape:
        raise ValueError(f"an array of shape {first.shape} cannot hold a result of shape {shape}")
    target = first if in_place else shape
    return compute(first._context, Tally(label), expression, named(inputs), target)


def _dtype_of(side: Side) -> np.dtype[Any] | None:
    return side.dtype if isinstance(side, ClusterArray) else None


def _loop_type(side: Side, name: str) -> Any:
    """What `resolve_dtypes` takes for an operand. A Python number adapts to the other one."""
    if isinstance(side, ClusterArray):
        return check_type(side.dtype, name)
    kinds = (kind for kind in (int, float, complex) if isinstance(side, kind))
    return BOOL if isinstance(side, bool) else next(kinds)


def _input(side: Side, dtype: np.dtype[Any]) -> Input:
    if isinstance(side, ClusterArray):
        return side
    return np.array(side, dtype).astype(working_type(dtype)).tobytes()


def _operand(number: int, given: np.dtype[Any] | None, dtype: np.dtype[Any]) -> Expression:
    """An input, converted for arithmetic in `dtype`. It is a number if it has no type `given`."""
    if given is None:
        return number_input(number, working_type(dtype))
    return cast(array_input(number, given), working_type(dtype))


@functools.lru_cache(1024)
def _arithmetic(
    name: str,
    left: np.dtype[Any] | None,
    right: np.dtype[Any] | None,
    dtype: np.dtype[Any],
    stored: np.dtype[Any],
    exponent: float | None,
) -> Expression:
    a, b = _operand(0, left, dtype), _operand(1, right, dtype)
    # NumPy has these short cuts too. They are exact, and far quicker than pow().
    if exponent == 2:
        result = applied("multiply", a, a)
    elif exponent == 0.5:
        result = applied("sqrt", a)
    elif exponent == -1:
        result = applied("divide", scalar(1, a.dtype), a)
    else:
        result = applied(_OF_BOOLEANS[name] if dtype == BOOL else name, a, b)
    return cast(cast(result, dtype), stored)


@functools.lru_cache(1024)
def _comparison(
    name: str,
    left: np.dtype[Any] | None,
    right: np.dtype[Any] | None,
    left_loop: np.dtype[Any],
    right_loop: np.dtype[Any],
) -> Expression:
    a, b = _operand(0, left, left_loop), _operand(1, right, right_loop)
    if a.dtype == b.dtype:
        return applied(name, a, b)
    # No type holds both int64 and uint64, so the sign decides first.
    by_size, zero = applied(name, cast(a, _UNSIGNED), cast(b, _UNSIGNED)), scalar(0, _SIGNED)
    if a.dtype == _SIGNED:
        return applied("or", applied("less", a, zero), by_size)
    return applied("and", applied("less_equal", zero, b), by_size)
