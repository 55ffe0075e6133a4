"""Floating-point values that become indices, as in resizing an image.

Each is a fixed-point sum, and a bound on how far the device's rounding may take it from that.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from ..solve.terms import Sum, linear, number

UNIT = 1 << 32
_LARGEST = UNIT << 26
_EXACT_INTEGERS = 1 << 24
_ROUNDING_BITS = 20  # 8 units in a float's last place: more than any one operation may lose


class Real(NamedTuple):
    """A number times UNIT, and how far from that the device's value may be."""

    scaled: Sum
    error: int


def of_constant(value: float) -> Real | None:
    if not math.isfinite(value) or abs(value) * UNIT > _LARGEST:
        return None
    return _rounded(number(round(value * UNIT)), 1)


def of_integer(value: Sum) -> Real | None:
    if _magnitude(value) <= _EXACT_INTEGERS:
        return Real(value * UNIT, 0)
    return _rounded(value * UNIT, 0)


def operate(op: str, a: Real, b: Real) -> Real | None:
    """Applies `+`, `-`, `*` or `/`. Returns None if the result cannot be followed."""
    if op in "+-":
        # Of the operands, since a compiler may regroup a sum.
        slack = (_magnitude(a.scaled) + _magnitude(b.scaled)) >> _ROUNDING_BITS
        return _rounded(a.scaled + b.scaled * (1 if op == "+" else -1), a.error + b.error + slack)
    if op == "*" and b.scaled.terms:
        a, b = b, a
    if b.scaled.terms:
        return None
    given = b.scaled.constant
    if op == "*":
        factor, spread = Fraction(given, UNIT), Fraction(b.error, UNIT)
    elif abs(given) > 2 * b.error:
        factor = Fraction(UNIT, given)
        spread = Fraction(UNIT, abs(given) - b.error) - abs(factor)
    else:
        return None
    terms = [(atom, round(k * factor)) for atom, k in a.scaled.terms]
    error = a.error * (abs(factor) + spread) + _magnitude(a.scaled) * spread
    error += 1 + sum(_magnitude(atom.value) for atom, _ in terms)
    return _rounded(linear(terms, round(a.scaled.constant * factor)), math.ceil(error))


def _rounded(scaled: Sum, error: int) -> Real | None:
    size = _magnitude(scaled) + error
    return Real(scaled, error + (size >> _ROUNDING_BITS) + 1) if size <= _LARGEST else None


def _magnitude(value: Sum) -> int:
    return max(-value.low, value.high)
