"""Gives values to the variables in terms: other terms, or numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..steps import spend
from .logic import bitwise
from .terms import (
    ONE,
    ZERO,
    Atom,
    Sum,
    checked,
    divide,
    linear,
    maximum,
    minimum,
    modulo,
    number,
    operation,
    power_of_two,
    select,
)

ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "times": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "select": lambda condition, a, b: a if condition >= 0 else b,
    "power": lambda exponent: 1 << exponent,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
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
        if atom.op == "load":
            return operation("load", operands, atom.low, atom.high)
        # The new bounds may be looser than those which showed the operation to be defined.
        if atom.op in ("div", "mod"):
            operands = operands[0], maximum(operands[1], ONE)
        elif atom.op == "power":
            operands = (minimum(maximum(operands[0], ZERO), number(atom.operands[0].high)),)
        return _REBUILD[atom.op](*operands)


def atoms_in(sums: Iterable[Sum]) -> list[Atom]:
    """Lists the atoms at any depth in these terms, each after those within it."""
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


def evaluate(
    a: Sum, values: dict[Atom, Any], operations: Mapping[str, Callable[..., Any]] = ON_INTEGERS
) -> Any:
    """Computes a term from its variables' `values`, to which it adds those of its other atoms.

    Raises OverflowError where signed arithmetic overflows.
    """
    total = a.constant
    for atom, factor in a.terms:
        if atom not in values:
            operands = [evaluate(each, values, operations) for each in atom.operands]
            if atom.op == "checked" and not atom.low <= operands[0] <= atom.high:
                raise OverflowError
            values[atom] = operands[0] if atom.op == "checked" else operations[atom.op](*operands)
        total = total + values[atom] * factor
    return total
