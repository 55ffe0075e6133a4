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
from collections.abc import Callable, Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from ..steps import spend

_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_SUM_STEPS, _ATOM_STEPS = 3, 6
_MOST_CONJUNCTS = 32
_MOST_BIT_FIELDS = 4


class Atom:
    """`doubt` says why a variable's value is not known. Without one, it takes every value."""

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
        """The complement of each bit, and so also the opposite condition."""
        return -self - 1

    def __mul__(self, other: Sum | int) -> Sum:
        if isinstance(other, int):
            terms = tuple([(atom, k * other) for atom, k in self.terms]) if other else ()
            return _sum(terms, self.constant * other)
        if not self.terms or not other.terms:
            return other * self.constant if other.terms else self * other.constant
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return _atom("times", (self, other), min(corners), max(corners))

    @property
    def atom(self) -> Atom | None:
        """The only atom, whatever its factor."""
        return self.terms[0][0] if len(self.terms) == 1 else None

    @property
    def step(self) -> int:
        """Any two of its values differ by a multiple of this."""
        return math.gcd(*(factor for _, factor in self.terms))

    def factor_of(self, variable: Atom) -> int | None:
        """None unless the sum is linear in the variable."""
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


def _atom(op: str, operands: tuple[Sum, ...], low: int, high: int) -> Sum:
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
    if low == high:
        return number(low)
    spend(_ATOM_STEPS)
    atom: Atom | None = _interned.get((name, low, high, doubt, None))
    if atom is None:
        atom = _interned[name, low, high, doubt, None] = Atom("variable", (), low, high, name)
        atom.doubt, atom.variables = doubt, frozenset([atom])
    return atom.value


def linear(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Sum:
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
    """Rounds down. `by` is positive."""
    if by.terms:
        corners = [n // d for n in (a.low, a.high) for d in (by.low, by.high)]
        return _atom("div", (a, by), min(corners), max(corners))
    m = by.constant
    whole = _sum(tuple([(atom, k // m) for atom, k in a.terms if not k % m]), a.constant // m)
    rest = _sum(tuple([(atom, k) for atom, k in a.terms if k % m]), a.constant % m)
    if (common := math.gcd(rest.step, m)) > 1 and rest.terms:
        return whole + divide(divide(rest, number(common)), number(m // common))
    inner = rest.atom
    if inner and inner.op == "div" and rest is inner.value and not inner.operands[1].terms:
        return whole + divide(inner.operands[0], inner.operands[1] * m)
    return whole + _atom("div", (rest, by), rest.low // m, rest.high // m)


def modulo(a: Sum, by: Sum) -> Sum:
    """From 0 to `by` - 1. `by` is positive."""
    if by.terms:
        if a.low >= 0 and a.high < by.low:
            return a
        return _atom("mod", (a, by), 0, min(by.high - 1, a.high) if a.low >= 0 else by.high - 1)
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
    return _atom("mod", (rest, by), 0, m - 1)


def wrapped(a: Sum, low: int, high: int) -> Sum:
    """As an integer type with that range holds it."""
    if low <= a.low and a.high <= high:
        return a
    return modulo(a - low, number(high - low + 1)) + low


def checked(a: Sum, low: int, high: int) -> Sum:
    """`a` where it is within the range, and anything in the range where it overflows."""
    if not (low <= a.low and a.high <= high):
        a = without_wraps(a, high - low + 1, ("checked",))
    return a if low <= a.low and a.high <= high else _atom("checked", (a,), low, high)


def without_wraps(a: Sum, modulus: int, ops: tuple[str, ...] = ("checked", "mod")) -> Sum:
    """Equal to `a` modulo `modulus`."""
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
    return shared + _atom("min", (a, b), min(a.low, b.low), min(a.high, b.high))


def maximum(a: Sum, b: Sum) -> Sum:
    return ~minimum(~a, ~b)


def select(condition: Sum, a: Sum, b: Sum) -> Sum:
    if condition.low >= 0 or a is b:
        return a
    if condition.high < 0:
        return b
    for choose, lead in (maximum, a - b - condition), (minimum, b - a - condition):
        if lead is ZERO or lead is ONE:
            return choose(a, b)
    shared, a, b = _factored(a, b)
    return shared + _atom("select", (condition, a, b), min(a.low, b.low), max(a.high, b.high))


def _factored(a: Sum, b: Sum) -> tuple[Sum, Sum, Sum]:
    """Takes out the terms that both have, so that the rest depends on fewer variables."""
    theirs = set(b.terms)
    shared = _sum(tuple([term for term in a.terms if term in theirs]), 0)
    return (shared, a - shared, b - shared) if shared.terms else (ZERO, a, b)


def power_of_two(exponent: Sum) -> Sum:
    return _atom("power", (exponent,), 1 << exponent.low, 1 << exponent.high)


def bitwise(op: str, a: Sum, b: Sum) -> Sum:
    """`op` is "&", "|" or "^"."""
    for first, second in (a, b), (b, a):
        if (shared := _shared_bits(first, second)) is not None:
            return shared if op == "&" else a + b - shared * (1 if op == "|" else 2)
    if min(a.low, b.low) >= 0 and max(a.high, b.high) <= 1 and op != "^":
        return truth((both if op == "&" else either)(nonzero(a), nonzero(b)))
    top = 1 << max(each.bit_length() for each in (a.low, a.high, b.low, b.high))
    if op == "&" and max(a.low, b.low) >= 0:
        return _atom(op, (a, b), 0, min(each.high for each in (a, b) if each.low >= 0))
    return _atom(op, (a, b), 0 if min(a.low, b.low) >= 0 else -top, top - 1)


def _shared_bits(a: Sum, b: Sum) -> Sum | None:
    """`a & b`, where arithmetic can say it."""
    if not b.terms:
        mask, fields = b.constant if b.constant >= 0 else ~b.constant, []
        while mask:
            start = mask & -mask
            stop = (mask + start) & ~mask
            fields.append((start, stop // start))
            mask -= stop - start
        if a.terms and len(fields) > _MOST_BIT_FIELDS:
            return None
        parts = (modulo(divide(a, number(start)), number(size)) * start for start, size in fields)
        total = sum(parts, ZERO)
        return total if b.constant >= 0 else a - total
    unit = math.gcd(a.step, a.constant)
    return ZERO if b.low >= 0 and b.high < unit & -unit else None


def both(a: Sum, b: Sum) -> Sum:
    if a.high < 0 or b.high < 0 or a is ~b:
        return FALSE
    return b if a.low >= 0 else a if b.low >= 0 else minimum(a, b)


def either(a: Sum, b: Sum) -> Sum:
    return ~both(~a, ~b)


def equal(a: Sum, b: Sum) -> Sum:
    return ~nonzero(a - b)


def nonzero(a: Sum) -> Sum:
    if (atom := a.atom) and atom.op == "select":
        condition, *arms = atom.operands
        if not any(arm.terms for arm in arms):
            first, second = (arm.constant * a.terms[0][1] + a.constant != 0 for arm in arms)
            return (TRUE if first else FALSE) if first == second else (~condition, condition)[first]
    return either(a - 1, ~a)


def truth(condition: Sum) -> Sum:
    """1 or 0."""
    return select(condition, ONE, ZERO)


def conjuncts(condition: Sum) -> tuple[Sum, ...]:
    """Simpler conditions that all hold exactly when this one does."""
    pending, found = [condition], []
    for _ in range(_MOST_CONJUNCTS):
        if not pending:
            break
        each = pending.pop()
        if each.high < 0:
            return (FALSE,)
        if each.low >= 0:
            continue
        for atom, factor in each.terms:
            if atom.op == "min" and factor > 0:
                pending += (each + (side - atom.value) * factor for side in atom.operands)
                break
        else:
            found.append(divide(each, number(each.step)))
    return (*found, *pending)


_REBUILD: dict[str, Callable[..., Sum]] = {
    "times": Sum.__mul__,
    "div": divide,
    "mod": modulo,
    "min": minimum,
    "select": select,
    "power": power_of_two,
    **{op: functools.partial(bitwise, op) for op in "&|^"},
}


class Substitution:
    """Replaces atoms in terms, and simplifies what results.

    A replacement may make terms wrong only where some condition that goes with it is false.
    """

    def __init__(self, replacements: dict[Atom, Sum]) -> None:
        self._known = dict(replacements)
        self._affected = frozenset().union(*(atom.variables for atom in replacements))
        self._is_total = any(not atom.variables for atom in replacements)

    def __call__(self, a: Sum) -> Sum:
        if not self._is_total and self._affected.isdisjoint(a.variables):
            return a
        terms, constant = [], a.constant
        for atom, factor in a.terms:
            new = self._known.get(atom) or self._known.setdefault(atom, self._rebuilt(atom))
            terms += [(inner, k * factor) for inner, k in new.terms]
            constant += new.constant * factor
        return linear(terms, constant)

    def _rebuilt(self, atom: Atom) -> Sum:
        operands = tuple([self(each) for each in atom.operands])
        if operands == atom.operands:
            return atom.value
        if atom.op == "checked":
            return checked(operands[0], atom.low, atom.high)
        # The new bounds may be looser than those which showed the operation to be defined.
        if atom.op in ("div", "mod"):
            operands = operands[0], maximum(operands[1], ONE)
        elif atom.op == "power":
            operands = (minimum(maximum(operands[0], ZERO), number(atom.operands[0].high)),)
        return _REBUILD[atom.op](*operands)


def atoms_in(sums: Iterable[Sum]) -> list[Atom]:
    """At any depth, each after those within it."""
    found: dict[Atom, None] = {}

    def visit(a: Sum) -> None:
        for atom, _ in a.terms:
            if atom not in found:
                for operand in atom.operands:
                    visit(operand)
                found[atom] = None

    for each in sums:
        visit(each)
    spend(len(found))
    return list(found)
