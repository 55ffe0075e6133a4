"""`cluster.evaluate`: one element-wise kernel, from an expression in OpenCL C."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ...runtime.context import Context
from ...runtime.tally import Tally
from ..arrays import ClusterArray
from ..tensor.expressions import BOOL
from .calls import Input, array_input, broadcast_shapes, check_type, compute, number_input
from .translation import translate

MOST_ARRAYS = 24  # their arguments fit the 1,024 bytes that OpenCL promises a kernel
_INTEGERS = [np.iinfo(each) for each in (np.int32, np.int64, np.uint64)]


def evaluate(context: Context, text: str, operands: dict[str, Any]) -> Any:
    """Returns a cluster array, unless NumPy arrays are the only arrays among the operands."""
    context.engine.check_open()
    if not isinstance(text, str):
        raise TypeError(f"evaluate() takes an expression as a str, not {type(text).__name__}")
    given = {name: _checked(name, value) for name, value in operands.items()}
    arrays = [each for each in given.values() if isinstance(each, (ClusterArray, np.ndarray))]
    if len(arrays) > MOST_ARRAYS:
        raise ValueError(f"evaluate() takes at most {MOST_ARRAYS} arrays, not {len(arrays)}")
    shape = broadcast_shapes(*[each.shape for each in arrays])
    floats = [x.dtype for x in given.values() if hasattr(x, "dtype") and x.dtype.kind == "f"]
    is_single = floats and max(each.itemsize for each in floats) < 8
    real = np.dtype("f4" if is_single and not re.search(r"(\b|_)double(\b|_)", text) else "f8")
    values = [_typed(name, value, real) for name, value in given.items()]
    leaves = (
        (number_input if isinstance(value, np.generic) else array_input)(number, value.dtype)
        for number, value in enumerate(values)
    )
    expression = translate(text, tuple(zip(given, leaves)), real)
    inputs = {name: _input(context, value) for name, value in zip(given, values)}
    result = compute(context, Tally("evaluate"), expression, inputs, shape)
    if not any(isinstance(each, np.ndarray) for each in arrays):
        return result
    if any(isinstance(each, ClusterArray) for each in arrays):
        context.per_thread.last_run.wait()
        return result
    return result.get()


def _checked(name: str, value: Any) -> Any:
    if isinstance(value, (ClusterArray, np.ndarray, np.generic)):
        check_type(value.dtype.newbyteorder("="), f"evaluate's {name}")
    elif not isinstance(value, (int, float)):
        raise TypeError(f"evaluate's {name} is an array or a number, not {type(value).__name__}")
    return value


def _typed(name: str, value: Any, real: np.dtype[Any]) -> Any:
    """Gives a number the type that it would have as a literal, and an array native bytes."""
    if isinstance(value, np.ndarray):
        return np.asarray(value, value.dtype.newbyteorder("="))
    if isinstance(value, (ClusterArray, np.generic)):
        return np.float32(value) if type(value) is np.float16 else value
    if isinstance(value, (bool, float)):
        with np.errstate(over="ignore"):
            return (BOOL if isinstance(value, bool) else real).type(value)
    for limits in _INTEGERS:
        if limits.min <= value <= limits.max:
            return limits.dtype.type(value)
    raise OverflowError(f"evaluate's {name} does not fit 64 bits")


def _input(context: Context, value: Any) -> Input:
    if isinstance(value, np.ndarray):
        uploaded = ClusterArray(context, value.shape, value.dtype)
        uploaded.set(value)
        return uploaded
    return value if isinstance(value, ClusterArray) else bytes(value.tobytes())
