"""Finds the bytes that an access reaches, as its variables take every value that conditions allow.

Variables that share no atom or condition are independent, so their sets are found apart and then
added. A set is found by trying every value of all its variables but one, and solving for that one.
Where those are too many it is cut into simpler cases, and failing that it is widened. Any of this
may raise `OutOfSteps`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...plan.regions import EMPTY, Region
from ..steps import spend
from .logic import conjuncts
from .spread import (
    CALL_STEPS,
    EVERYTHING,
    FAR,
    SPANS_PER_STEP,
    WRAPS,
    Reach,
    spread,
    union,
    worst_flaw,
)
from .substitution import ON_INTEGERS, Substitution, atoms_in, evaluate
from .terms import FALSE, Atom, Sum, linear, number, variable

Conditions = tuple[Sum, ...]  # as `ordered` gives them
Case = tuple[Sum, Conditions]
Bounds = dict[Atom, tuple[int, int]]  # the least and greatest values of variables

_FEW_POINTS = 1 << 12  # trying these is quicker than cutting into cases
_MOST_POINTS = 1 << 18
_MOST_CASES = 64
_INTEGERS_PER_STEP = 256  # that NumPy operates on
_MOST_DIVISIONS = 8  # more than this is a hash, whose cases would never end
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **ON_INTEGERS,
    "min": np.minimum,
    "select": lambda condition, a, b: np.where(condition >= 0, a, b),
}


def ordered(conditions: Iterable[Sum]) -> Conditions:
    """Drops repeated conditions, and sorts the rest in the same way in every run."""
    found = tuple(sorted(set(conditions), key=operator.attrgetter("order")))
    spend(1 + len(found) // 4)
    return found


class Solver:
    """Solves accesses. It remembers answers, as a launch's blocks have most sets in common."""

    def __init__(self) -> None:
        self._narrowings: dict[Conditions, tuple[Conditions, list[Substitution]]] = {}
        self._parts: dict[tuple[Region, Sum, Conditions], Reach] = {}
        self._conjuncts = functools.cache(conjuncts)
        self._opposites = functools.cache(lambda condition: conjuncts(~condition))
        self._cases_left = self._points_left = 0

    def narrowed(self, offset: Sum, conditions: Iterable[Sum]) -> Case:
        """Turns the conditions on single variables into those variables' bounds."""
        if (given := ordered(conditions)) not in self._narrowings:
            self._narrowings[given] = _narrow(given, self._conjuncts)
        others, substitutions = self._narrowings[given]
        for substitute in substitutions:
            offset = substitute(offset)
        return offset, others

    def reach(self, offset: Sum, conditions: Conditions, base: Region) -> Reach:
        """Moves `base` by each value of `offset`. The conditions must be narrowed already."""
        self._cases_left, self._points_left = _MOST_CASES, _MOST_POINTS
        return self._reach(base, offset, conditions)

    def _reach(self, base: Region, offset: Sum, conditions: Conditions) -> Reach:
        if FALSE in conditions:
            return Reach(EMPTY)
        spend(CALL_STEPS + sum(2 + len(each.variables) // 8 for each in conditions))
        relaxed = [_relaxed(each, offset.variables) for each in conditions]
        flaws = [None if tuple(relaxed) == conditions else "it depends on data"]
        known = [each for each, given in zip(relaxed, conditions) if each.low < 0 or each is given]
        for part in _independent_parts(offset, known):
            key = base, *part
            if key not in self._parts:
                self._parts[key] = self._part(*key)
            base, flaw = self._parts[key]
            flaws.insert(0, flaw)
            if not base:
                return Reach(EMPTY)
        if base == EVERYTHING or abs(offset.constant) + max(-base.start, base.stop) >= 7 * FAR:
            return Reach(EVERYTHING, worst_flaw([*flaws, WRAPS.flaw]))
        return Reach(base.shifted(offset.constant), worst_flaw(flaws))

    def _part(self, base: Region, offset: Sum, conditions: Conditions) -> Reach:
        atom = offset.atom
        if atom and not atom.operands and not conditions:
            if max(-offset.low, offset.high) > FAR:
                return WRAPS
            step = offset.step
            return spread(base, step, Region.span(offset.low // step, offset.high // step + 1))
        atoms = atoms_in([offset, *conditions])
        spend(CALL_STEPS + 4 * len(atoms))
        solved = _solvable(offset, atoms)
        tried = [each for each in atoms if not each.operands and each is not solved]
        points = math.prod(each.high - each.low + 1 for each in tried)
        can_try = points <= self._points_left and _fits_numpy([offset, *conditions], atoms)
        may_cut = not (can_try and points <= _FEW_POINTS) and self._cases_left > 0
        if may_cut and (cases := simpler_cases(offset, conditions, atoms, self._opposites)):
            self._cases_left -= len(cases)
            found = [self._reach(base, *self.narrowed(*case)) for case in cases]
            return Reach(union([each.region for each in found]), worst_flaw(e.flaw for e in found))
        if can_try:
            operations = len(conditions) + sum(
                len(each.terms) + 1 for atom in atoms for each in atom.operands
            )
            each_takes = 4 + points // _INTEGERS_PER_STEP
            spend(4 * CALL_STEPS + operations * each_takes + points // SPANS_PER_STEP)
            self._points_left -= points
            return spread(base, offset.step or 1, _try_all(offset, conditions, tried, solved))
        overflows = any(each.op == "checked" for each in atoms)
        flaw = "the index may overflow" if overflows else "the index is too intricate to follow"
        region = self._reach(base, *self.narrowed(*_widened(offset, conditions))).region
        low, high = _limits(offset, conditions)
        if max(-low, high) < FAR and base != EVERYTHING:
            region &= Region.span(base.start + low, base.stop + high)
        return Reach(region, flaw)


def take_bounds(conditions: Iterable[Sum], bounds: Bounds) -> Conditions:
    """Tightens `bounds` with each condition that is on a single variable. Returns the others."""
    others: dict[Sum, None] = {}
    for each in conditions:
        spend(1)
        if (atom := each.atom) and not atom.operands:
            (low, high), factor = bounds.get(atom, (atom.low, atom.high)), each.terms[0][1]
            limit = each.constant // abs(factor)
            bounds[atom] = (max(low, -limit), high) if factor > 0 else (low, min(high, limit))
        else:
            others[each] = None
    return (FALSE,) if any(low > high for low, high in bounds.values()) else tuple(others)


def _narrow(
    given: Conditions, parts_of: Callable[[Sum], Conditions]
) -> tuple[Conditions, list[Substitution]]:
    conditions: Iterable[Sum] = given
    substitutions: list[Substitution] = []
    while True:
        bounds: Bounds = {}
        others = take_bounds((part for each in conditions for part in parts_of(each)), bounds)
        if FALSE in others:
            return (FALSE,), []
        if not bounds:
            return ordered(others), substitutions
        tighter = {atom: variable(atom.name, *ends, atom.doubt) for atom, ends in bounds.items()}
        substitutions.append(Substitution(tighter))
        conditions = [substitutions[-1](each) for each in others]


def _relaxed(condition: Sum, kept: frozenset[Atom]) -> Sum:
    """Assumes the best of each term with an unknown value in it, unless that is one of `kept`."""
    if not condition.doubt:
        return condition
    unknown = [t for t in condition.terms if any(v.doubt for v in t[0].variables - kept)]
    return condition - linear(unknown) + linear(unknown).high if unknown else condition


def _independent_parts(offset: Sum, conditions: list[Sum]) -> list[Case]:
    """Splits an access into parts that share no variable, with the finest steps first."""
    parts: list[tuple[frozenset[Atom], list[Any]]] = []
    terms = [(term[0].variables, term) for term in offset.terms]
    for variables, item in [*terms, *((each.variables, each) for each in conditions)]:
        items = [item]
        spend(1 + len(parts) // 4)
        for part in [part for part in parts if not variables.isdisjoint(part[0])]:
            parts.remove(part)
            variables, items = variables | part[0], items + part[1]
        parts.append((variables, items))
    cases = [
        (
            linear(item for item in items if not isinstance(item, Sum)),
            ordered(item for item in items if isinstance(item, Sum)),
        )
        for _, items in parts
    ]
    return sorted(cases, key=lambda case: (case[0].step, case[0].low))


def _solvable(offset: Sum, atoms: list[Atom]) -> Atom | None:
    """Picks the widest variable whose allowed values give one run of the offset's."""
    nested = frozenset().union(*(atom.variables for atom in atoms if atom.operands))
    candidates = [
        atom
        for atom in atoms
        if not atom.operands and atom not in nested
        if abs(offset.factor_of(atom) or 0) in (0, offset.step)
    ]
    return max(candidates, key=lambda atom: atom.high - atom.low, default=None)


def _fits_numpy(sums: list[Sum], atoms: list[Atom]) -> bool:
    if any(atom.op == "checked" for atom in atoms):
        return False
    return all(
        abs(a.constant) + sum(abs(k) * max(-atom.low, atom.high) for atom, k in a.terms) < FAR
        for a in [*sums, *(operand for atom in atoms for operand in atom.operands)]
    )


def _try_all(offset: Sum, conditions: Conditions, tried: list[Atom], solved: Atom | None) -> Region:
    """Finds the offset's values, in units of its step, by trying every point."""
    ranges = (np.arange(atom.low, atom.high + 1, dtype=np.int64) for atom in tried)
    values: dict[Any, Any] = {solved: 0, **dict(zip(tried, np.ix_(*ranges)))}

    value_of = functools.partial(evaluate, values=values, operations=_ON_ARRAYS)
    low, high = (np.int64(solved.low), np.int64(solved.high)) if solved else (0, 0)
    holds: Any = True
    for condition in conditions:
        rest, factor = value_of(condition), dict(condition.terms).get(solved, 0)  # type: ignore[arg-type]
        if factor > 0:
            low = np.maximum(low, -(rest // factor))
        elif factor < 0:
            high = np.minimum(high, rest // -factor)
        else:
            holds = holds & (rest >= 0)
    step = offset.step or 1
    rest, sign = value_of(offset) // step, ((solved and offset.factor_of(solved)) or 0) // step
    first, last = (rest + sign * end for end in ((low, high) if sign >= 0 else (high, low)))
    first, last, holds = map(np.ravel, np.broadcast_arrays(first, last, holds & (low <= high)))
    return Region.covering(first[holds], last[holds] + 1)


def simpler_cases(
    offset: Sum,
    conditions: Conditions,
    atoms: list[Atom],
    opposites_of: Callable[[Sum], Conditions],
    by_rows: bool = True,
) -> list[Case]:
    """Splits an access into simpler cases that together reach the same bytes, if it can.

    Only `by_rows` may it replace a variable with two others.
    """

    def case(atom: Atom, value: Sum, *provided: Sum) -> Case:
        substitute = Substitution({atom: value})
        return substitute(offset), (*map(substitute, conditions), *provided)

    for condition in conditions:
        if len(opposites := opposites_of(condition)) > 1:
            others = [each for each in conditions if each is not condition]
            return [(offset, (*others, ~each)) for each in opposites]
    divisions = [a for a in atoms if a.op in ("div", "mod") and not a.operands[1].terms]
    for atom in atoms:
        if atom.op in ("select", "min"):
            *tests, a, b = atom.operands
            test = tests[0] if tests else b - a
            return [case(atom, a, test), case(atom, b, ~test)]
        if len(divisions) <= _MOST_DIVISIONS and atom in divisions:
            dividend, m = atom.operands[0], atom.operands[1].constant
            if dividend.high // m - dividend.low // m < 3:
                rests = {
                    q: dividend - q * m for q in range(dividend.low // m, dividend.high // m + 1)
                }
                return [
                    case(atom, number(q) if atom.op == "div" else rest, rest, ~rest + m)
                    for q, rest in rests.items()
                ]
            # The one that takes the longest strides, so that the finer ones still make runs.
            wide = [v for v, _ in dividend.terms if not v.operands and v.high - v.low >= m]
            inner = max(wide, key=lambda v: abs(offset.factor_of(v) or 0), default=None)
            if inner and by_rows:
                return [case(inner, value) for value in _as_rows(inner, m)]
    return []


def _as_rows(whole: Atom, width: int) -> list[Sum]:
    """Splits a variable into rows and columns: a first partial row, full ones, and a last."""

    def rows(first: int, last: int, left: int, right: int) -> list[Sum]:
        if first > last or left > right:
            return []
        row = variable((whole.name, "row"), first, last, whole.doubt)
        return [row * width + variable((whole.name, "column"), left, right, whole.doubt)]

    first, stop = -(-whole.low // width), (whole.high + 1) // width
    return [
        *rows(first - 1, first - 1, whole.low - (first - 1) * width, width - 1),
        *rows(first, stop - 1, 0, width - 1),
        *rows(stop, stop, 0, whole.high - stop * width),
    ]


def _limits(offset: Sum, conditions: Conditions) -> tuple[int, int]:
    """Bounds an offset by each condition that shares a term with it, as `j < end` bounds `j`."""
    low, high, factors = offset.low, offset.high, dict(offset.terms)
    for condition in conditions:
        for ours, theirs in {(factors[a], k) for a, k in condition.terms if a in factors}:
            # The condition is not negative, so adding it can only raise the offset.
            scaled, slack = offset * abs(theirs), condition * abs(ours)
            if ours * theirs < 0:
                high = min(high, (scaled + slack).high // abs(theirs))
            else:
                low = max(low, -(-(scaled - slack).low // abs(theirs)))
    return low, high


def _widened(offset: Sum, conditions: Conditions) -> Case:
    """Lets the offset's operations take any value in their bounds. With none, drops conditions."""
    free = {
        atom: variable(("free", atom.order), atom.low, atom.high)
        for atom, _ in offset.terms
        if atom.operands
    }
    if not free:
        plain = tuple(c for c in conditions if not c.depth)
        return offset, plain if plain != conditions else ()
    substitute = Substitution(free)
    return substitute(offset), tuple(c for c in map(substitute, conditions) if not c.depth)
