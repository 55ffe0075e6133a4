"""Sorts a kernel's arguments into classes, within each of which its footprints are the same.

A trace with symbolic scalars depends on them only through a few terms, such as `t % 2` for a
red-black sweep, `t` for `h[t]`, or none for a time that bears on no index. A class is the values
of those terms, with the scalars that the trace took as constants.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from .solve.accesses import Access
from .solve.logic import both, conjuncts
from .solve.substitution import evaluate
from .solve.terms import TRUE, ZERO, Atom, Sum, linear, maximum, minimum, modulo, number, select
from .trace.inputs import Argument, Field, Inputs

Class = tuple[Hashable, ...]
# What matters of a term. Any other number is a modulus: only the remainder matters.
_SIGN, _VALUE = -1, 0


class Classifier:
    """Computes the class of a launch's arguments, for the accesses that `inputs` gave."""

    def __init__(self, inputs: Inputs, accesses: Iterable[Access]) -> None:
        fields = [(f, symbol) for f, symbol in inputs.symbols.items() if type(f) is Field]
        self._fixed = tuple(field for field, symbol in fields if not symbol.terms)
        self._free = tuple((field, symbol.atom) for field, symbol in fields if symbol.atom)
        self._guards = tuple(inputs.guards)
        scalars = frozenset(atom for _, atom in self._free)
        found = (term for each in accesses if scalars for term in _key_terms(each, scalars))
        self._terms = tuple(dict.fromkeys(found))
        # Equal for classifiers that sort arguments alike.
        self.rule = self._fixed, self._free, self._guards, self._terms

    def constants(self, arguments: Sequence[Any]) -> tuple[Hashable, ...]:
        """Lists what the trace took as given: the fixed scalars, and each pointer's buffer."""
        return (
            *[b"" if type(each) is bytes else each for each in arguments],
            *[arguments[index][start:stop] for index, start, stop, _ in self._fixed],
        )

    def class_of(self, arguments: Sequence[Argument]) -> Class | None:
        """Computes the arguments' class. Returns None if the trace does not hold for them."""
        values = {}
        for field, atom in self._free:
            values[atom] = value = field.read(None, arguments)
            if not atom.low <= value <= atom.high:
                return None
        try:
            if self._guards and any(evaluate(each, values) < 0 for each in self._guards):
                return None
            return self, self.constants(arguments), *[evaluate(e, values) for e in self._terms]
        except OverflowError:
            return None


def _key_terms(access: Access, scalars: frozenset[Atom]) -> Iterator[Sum]:
    """Yields terms in the scalars alone, whose values settle which bytes the access reaches."""
    if scalars.isdisjoint(access.variables):
        return
    parts = [part for each in access.conditions for part in conjuncts(each)]
    # While a condition on the scalars alone is false, nothing else about the access matters.
    gates = [each for each in parts if each.variables and each.variables <= scalars]
    gate = functools.reduce(both, gates, TRUE)
    if gates:
        yield select(gate, ZERO, number(-1))
    pending = [(access.offset, _VALUE), *((each, _SIGN) for each in parts if each not in gates)]
    seen = set()
    while pending:
        a, matters = item = pending.pop()
        if item in seen or scalars.isdisjoint(a.variables):
            continue
        seen.add(item)
        if matters == _SIGN and len(sides := max(conjuncts(a), conjuncts(~a), key=len)) > 1:
            pending += [(side, _SIGN) for side in sides]
            continue
        own = linear(t for t in a.terms if t[0].variables and t[0].variables <= scalars)
        rest = a - own
        if matters == _SIGN:  # beyond these limits it always holds, or never does
            own = minimum(maximum(own, number(~rest.high)), number(-rest.low))
        elif matters:
            own = modulo(own, number(matters))
        if own.terms:
            yield select(gate, own, ZERO)
        for atom, _ in rest.terms:
            pending += zip(atom.operands, _what_matters(atom, max(matters, _VALUE)))


def _what_matters(atom: Atom, modulus: int) -> tuple[int, ...]:
    """Says what matters of each operand, given what matters of the atom's value."""
    if atom.op in ("div", "mod") and not (divisor := atom.operands[1]).terms:
        return (divisor.constant * (modulus if atom.op == "div" else 1),)
    if atom.op == "select":
        return _SIGN, modulus, modulus
    if atom.op == "times" or (atom.op in ("&", "|", "^") and not modulus & (modulus - 1)):
        return modulus, modulus
    return _VALUE, _VALUE
