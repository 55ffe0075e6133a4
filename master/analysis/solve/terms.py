"""Unbounded integers that depend on variables, each with bounds that always hold.

A `Sum` is a constant plus multiples of atoms. An `Atom` is a variable, or an operation that is not
linear. Equal terms are one object. A sum also serves as a condition, which holds when it is >= 0.

Terms are ordered by their structure, and a lookup costs the same steps whether or not it finds one.
So nothing depends on which terms an earlier analysis has left behind.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from ..steps import spend

_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_SUM_STEPS, _ATOM_STEPS = 3, 6


class Atom:
    """A variable, or an operation that is not linear.

    `doubt` says why a variable's value is not known. Without one, it takes every value.
    """

    def __init__(
        self, op: str, operands: tuple[Sum, ...], low: int, high: int, name: Hashable = None
    ) -> None:
        self.op, self.operands, self.low, self.high, self.name = op, operands, low, high, name
        self.variables: frozenset[Atom] = frozenset().union(*(a.variables for a in operands))
        self.doubt: str | None = next((a.doubt for a in operands if a.doubt), None)
        self.depth: int = max((a.depth + 1 for a in operands), default=0)
        self.quotient: Sum | None = None  # of a remainder
        # Python's hash of a string differs between runs, and its hashes of -1 and -2 are equal.
        label = zlib.crc32(f"{op} {name} {low} {high}".encode())
        self.order: int = self.depth << 64 | hash((label, *[a.order for a in operands])) % (1 << 64)
        if type(name) is int:  # in the order in which they were made
            self.order = (abs(name) << 32 | label) - (1 << 64)

    @property
    def value(self) -> Sum:
        return _sum(((self, 1),), 0)


class Sum:
    """A constant plus multiples of atoms. Its value is always from `low` to `high`."""

    __slots__ = (
        *("__weakref__", "constant", "depth", "doubt", "high"),
        *("low", "order", "terms", "variables"),
    )

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.low = self.high = constant
        self.variables: frozenset[Atom] = frozenset()
        self.doubt: str | None = None
        self.depth, self.order = 0, 2 * constant
        for atom, factor in terms:
            self.order = hash((self.order, atom.order, 2 * factor))
            self.low += factor * (atom.low if factor > 0 else atom.high)
            self.high += factor * (atom.high if factor > 0 else atom.low)
            self.variables |= atom.variables
            self.doubt = self.doubt or atom.doubt
            self.depth = max(self.depth, atom.depth)

    def __add__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            return _sum(self.terms, self.constant + other)
        if not (self.terms and other.terms):
            return _sum(self.terms or other.terms, self.constant + other.constant)
        return linear([*self.terms, *other.terms], self.constant + other.constant)

    def __sub__(self, other: Sum | int) -> Sum:
        return self + -other

    def __neg__(self) -> Sum:
        return self * -1

    def __invert__(self) -> Sum:
        """Flips each bit, which also gives the opposite condition."""
        return -self - 1

    def __mul__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            terms = tuple([(atom, k * other) for atom, k in self.terms]) if other else ()
            return _sum(terms, self.constant * other)
        if not self.terms or not other.terms:
            return other * self.constant if other.terms else self * other.constant
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return operation("times", (self, other), min(corners), max(corners))

    @property
    def atom(self) -> Atom | None:
        """The only atom, whatever its factor."""
        return self.terms[0][0] if len(self.terms) == 1 else None

    @property
    def step(self) -> int:
        """The greatest number that divides the difference between any two of its values."""
        return math.gcd(*(factor for _, factor in self.terms))

    def factor_of(self, variable: Atom) -> int | None:
        """Finds the variable's factor. Returns None unless the sum is linear in it."""
        factors = [(atom, k) for atom, k in self.terms if variable in atom.variables]
        if any(atom is not variable for atom, _ in factors):
            return None
        return factors[0][1] if factors else 0


def _sum(terms: tuple[tuple[Atom, int], ...], constant: int) -> Sum:
    found: Sum | None = _interned.get((terms, constant))
    if found is None:
        found = _interned[terms, constant] = Sum(terms, constant)
    spend(_SUM_STEPS + 2 * len(terms) + len(found.variables) // 16)
    return found


def operation(op: str, operands: tuple[Sum, ...], low: int, high: int) -> Sum:
    """Makes the atom for an operation as it is given, with no simplifying."""
    if low == high:
        return number(low)
    spend(_ATOM_STEPS)
    quotient = divide(*operands) if op == "mod" and not operands[1].terms else None
    atom: Atom | None = _interned.get((op, operands, low, high))
    if atom is None:
        atom = _interned[op, operands, low, high] = Atom(op, operands, low, high)
        atom.quotient = quotient
    return atom.value


@functools.lru_cache(maxsize=1024)
def number(value: int) -> Sum:
    found: Sum = _interned.setdefault(((), value), Sum((), value))
    return found


ZERO = TRUE = number(0)
FALSE = number(-1)
ONE = number(1)


def variable(name: Hashable, low: int, high: int, doubt: str | None = None) -> Sum:
    """Makes a variable, or a number if it can have only one value."""
    if low == high:
        return number(low)
    spend(_ATOM_STEPS)
    atom: Atom | None = _interned.get((name, low, high, doubt, None))
    if atom is None:
        atom = _interned[name, low, high, doubt, None] = Atom("variable", (), low, high, name)
        atom.doubt, atom.variables = doubt, frozenset([atom])
    return atom.value


def linear(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Sum:
    """Adds up multiples of atoms, and a constant."""
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    for atom, factor in factors.items():
        # a / m * m + a % m is a: a group's id and a local id make a global one again.
        whole = factor and atom.quotient and atom.quotient.atom
        is_paired = whole and factors.get(whole) == factor * atom.operands[1].constant
        if whole and is_paired and atom.quotient is whole.value:
            rest = [each for each in factors.items() if each[0] not in (atom, whole)]
            return linear(rest, constant) + atom.operands[0] * factor
    kept = sorted([each for each in factors.items() if each[1]], key=lambda each: each[0].order)
    return _sum(tuple(kept), constant)


def divide(a: Sum, by: Sum) -> Sum:
    """Divides, rounding down. `by` is positive."""
    if by.terms:
        corners = [n // d for n in (a.low, a.high) for d in (by.low, by.high)]
        return operation("div", (a, by), min(corners), max(corners))
    m = by.constant
    whole = _sum(tuple([(atom, k // m) for atom, k in a.terms if not k % m]), a.constant // m)
    rest = _sum(tuple([(atom, k) for atom, k in a.terms if k % m]), a.constant % m)
    if (common := math.gcd(rest.step, m)) > 1 and rest.terms:
        return whole + divide(divide(rest, number(common)), number(m // common))
    inner = rest.atom
    if inner and inner.op == "div" and rest is inner.value and not inner.operands[1].terms:
        return whole + divide(inner.operands[0], inner.operands[1] * m)
    return whole + operation("div", (rest, by), rest.low // m, rest.high // m)


def modulo(a: Sum, by: Sum) -> Sum:
    """Gives the remainder, from 0 to `by` - 1. `by` is positive."""
    if by.terms:
        if a.low >= 0 and a.high < by.low:
            return a
        return operation("mod", (a, by), 0, min(by.high - 1, a.high) if a.low >= 0 else by.high - 1)
    m = by.constant
    if a.low // m == a.high // m:
        return a - a.low // m * m
    rest = without_wraps(a, m)
    # A factor just below a power of two is how unsigned code says a negative one.
    factors = [
        (atom, k if abs(k) <= m // 2 else (k + m // 2) % m - m // 2) for atom, k in rest.terms
    ]
    rest = linear(factors, rest.constant % m)
    if rest.low // m == rest.high // m:
        return rest - rest.low // m * m
    return operation("mod", (rest, by), 0, m - 1)


def wrapped(a: Sum, low: int, high: int) -> Sum:
    """Wraps a term around, as an integer type with that range does."""
    if low <= a.low and a.high <= high:
        return a
    return modulo(a - low, number(high - low + 1)) + low


def checked(a: Sum, low: int, high: int) -> Sum:
    """Gives `a` where it is within the range, and anything in the range where it overflows."""
    if not (low <= a.low and a.high <= high):
        a = without_wraps(a, high - low + 1, ("checked",))
    return a if low <= a.low and a.high <= high else operation("checked", (a,), low, high)


def without_wraps(a: Sum, modulus: int, ops: tuple[str, ...] = ("checked", "mod")) -> Sum:
    """Removes the wrapping that makes no difference to `a` modulo `modulus`."""
    for atom, factor in a.terms:
        is_wrap = atom.op in ops and not any(each.terms for each in atom.operands[1:])
        if is_wrap and factor * (atom.high - atom.low + 1) % modulus == 0:
            return without_wraps(a + (atom.operands[0] - atom.value) * factor, modulus, ops)
    return a


def minimum(a: Sum, b: Sum) -> Sum:
    shared, a, b = _factored(a, b)
    difference = a - b
    if difference.high <= 0 or difference.low >= 0:
        return shared + (a if difference.high <= 0 else b)
    return shared + operation("min", (a, b), min(a.low, b.low), min(a.high, b.high))


def maximum(a: Sum, b: Sum) -> Sum:
    return ~minimum(~a, ~b)


def select(condition: Sum, a: Sum, b: Sum) -> Sum:
    """Gives `a` where the condition holds, and `b` elsewhere."""
    if condition.low >= 0 or a is b:
        return a
    if condition.high < 0:
        return b
    for choose, lead in (maximum, a - b - condition), (minimum, b - a - condition):
        if lead is ZERO or lead is ONE:
            return choose(a, b)
    shared, a, b = _factored(a, b)
    return shared + operation("select", (condition, a, b), min(a.low, b.low), max(a.high, b.high))


def _factored(a: Sum, b: Sum) -> tuple[Sum, Sum, Sum]:
    """Takes out the terms that both have, so that the rest depends on fewer variables."""
    theirs = set(b.terms)
    shared = _sum(tuple([term for term in a.terms if term in theirs]), 0)
    return (shared, a - shared, b - shared) if shared.terms else (ZERO, a, b)


def power_of_two(exponent: Sum) -> Sum:
    return operation("power", (exponent,), 1 << exponent.low, 1 << exponent.high)
