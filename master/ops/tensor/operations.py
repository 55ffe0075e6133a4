"""The element-wise operations, each in OpenCL C and in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Elementwise(NamedTuple):
    """One operation. Its code suits scalars and vectors alike.

    In the code, `{0}` and so on are its operands, and `{T}` is their type. All operands have one
    type, except a condition.
    """

    code: str
    function: Callable[..., Any]
    integer_code: str | None = None  # if it differs
    kinds: str = "iuf"  # of NumPy's types that it takes
    gives_bool: bool = False
    # Kinds that it takes one at a time, with "d" for doubles alone. A vector's conditions evaluate
    # both sides, which would divide by zero, and PoCL's fmod() and pow() of 8 doubles are wrong.
    scalar_kinds: str = ""


def _real(code: str, function: Callable[..., Any]) -> Elementwise:
    return Elementwise(code, function, kinds="f")


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return a**b
    return np.where((b < 0) & (abs(a) != 1), 0, a ** abs(b))


def _gate(x: Any, slope: Any, offset: Any) -> Any:
    return np.clip(slope * x + offset, 0, 1)


# Dividing by 0, or the least integer by -1, would end the process.
_IS_MINUS_ONE = "({T})-1 < 0 && {1} == ({T})-1"
_REMAINDER = f"({{1}} == 0 || ({_IS_MINUS_ONE}) ? 0 : {{0}} % {{1}})"
_FLOORED = "{r} != ({T})0 && ({r} < ({T})0) != ({1} < ({T})0) ? {r} + {1} : {r}"
_GATE = "LIMITED({1} * {0} + {2}, ({T})0, ({T})1)"
_QUOTIENT = f"({{1}} == 0 ? 0 : {_IS_MINUS_ONE} ? -{{0}} : {{0}} / {{1}})"
_WAS_ROUNDED_UP = f"({_REMAINDER} != 0 && ({{0}} < ({{T}})0) != ({{1}} < ({{T}})0))"
# OpenCL's functions of real numbers that NumPy has too.
_SAME_NAME = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p floor ceil rint trunc sinh cosh fabs
    asin acos atan asinh acosh atanh"""
_SAME_NAME_OF_TWO = "atan2 hypot fmax fmin copysign"

OPERATIONS = {
    "add": Elementwise("{0} + {1}", np.add),
    "subtract": Elementwise("{0} - {1}", np.subtract),
    "multiply": Elementwise("{0} * {1}", np.multiply),
    "divide": Elementwise("{0} / {1}", _truncated_quotient, _QUOTIENT, scalar_kinds="iu"),
    "floor_divide": Elementwise(
        "floored_quotient({0}, {1})",
        np.floor_divide,
        f"{_QUOTIENT} - {_WAS_ROUNDED_UP}",
        scalar_kinds="iuf",
    ),
    "fmod": Elementwise("fmod({0}, {1})", np.fmod, _REMAINDER, scalar_kinds="iuf"),
    "remainder": Elementwise(
        "copysign(" + _FLOORED.replace("{r}", "fmod({0}, {1})") + ", {1})",
        np.remainder,
        _FLOORED.replace("{r}", _REMAINDER),
        scalar_kinds="iuf",
    ),
    "power": Elementwise(
        "pow({0}, {1})", _power, "integer_power({0}, {1}, {1} < 0)", scalar_kinds="iud"
    ),
    # Unlike OpenCL's own, these keep NaN.
    "maximum": Elementwise("{0} > {1} || {0} != {0} ? {0} : {1}", np.maximum, "max({0}, {1})"),
    "minimum": Elementwise("{0} < {1} || {0} != {0} ? {0} : {1}", np.minimum, "min({0}, {1})"),
    "clamp": Elementwise(
        "LIMITED({0}, {1}, {2})", lambda x, low, high: np.minimum(np.maximum(x, low), high)
    ),
    "negative": Elementwise("-{0}", np.negative),
    "absolute": Elementwise("fabs({0})", np.absolute, "{0} < ({T})0 ? -{0} : {0}"),
    "sign": Elementwise("{0} > ({T})0 ? ({T})1 : {0} < ({T})0 ? ({T})-1 : {0}", np.sign),
    **{name: _real(f"{name}({{0}})", getattr(np, name)) for name in _SAME_NAME.split()},
    **{n: _real(f"{n}({{0}}, {{1}})", getattr(np, n)) for n in _SAME_NAME_OF_TWO.split()},
    **{
        name: _real(f"PERIODIC({name}, {{0}})", getattr(np, name)) for name in ("sin", "cos", "tan")
    },
    "rsqrt": _real("rsqrt({0})", lambda x: 1 / np.sqrt(x)),
    "fma": _real("fma({0}, {1}, {2})", lambda a, b, c: a * b + c),
    "mad": _real("mad({0}, {1}, {2})", lambda a, b, c: a * b + c),
    "mix": _real("mix({0}, {1}, {2})", lambda a, b, share: a + (b - a) * share),
    "tanh": _real("TANH({0})", np.tanh),
    "erf": _real("ERF({0})", np.vectorize(math.erf, "d")),
    "sigmoid": _real("1 / (1 + exp(-{0}))", lambda x: 1 / (1 + np.exp(-x))),
    "softplus": _real(
        "({0} < 0 ? ({T})0 : {0}) + log1p(exp(-fabs({0})))", lambda x: np.logaddexp(x, 0)
    ),
    "leaky": Elementwise(
        "{0} < ({T})0 ? {1} * {0} : {0}", lambda x, slope: np.where(x < 0, slope * x, x)
    ),
    "elu": _real(
        "{0} < 0 ? {1} * expm1({0}) : {0}", lambda x, scale: np.where(x < 0, scale * np.expm1(x), x)
    ),
    "hard_sigmoid": _real(_GATE, _gate),
    "hard_swish": _real("{0} * " + _GATE, lambda x, *line: x * _gate(x, *line)),
    "less": Elementwise("{0} < {1}", np.less, gives_bool=True),
    "less_equal": Elementwise("{0} <= {1}", np.less_equal, gives_bool=True),
    "equal": Elementwise("{0} == {1}", np.equal, kinds="biuf", gives_bool=True),
    "not_equal": Elementwise("{0} != {1}", np.not_equal, kinds="biuf", gives_bool=True),
    "and": Elementwise("{0} & {1}", np.bitwise_and, kinds="biu"),
    "or": Elementwise("{0} | {1}", np.bitwise_or, kinds="biu"),
    "xor": Elementwise("{0} ^ {1}", np.bitwise_xor, kinds="biu"),
    "invert": Elementwise("~{0}", np.invert, kinds="iu"),
    "left_shift": Elementwise("{0} << {1}", np.left_shift, kinds="iu"),
    "right_shift": Elementwise("{0} >> {1}", np.right_shift, kinds="iu"),
    "where": Elementwise("{0} ? {1} : {2}", np.where, kinds="biuf"),
}
