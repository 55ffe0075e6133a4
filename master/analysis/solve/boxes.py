"""Solves the commonest accesses quickly: those whose variables each range between two numbers.

An access is split into boxes once for a launch. Each block of work-groups then only clips the
boxes' ids, which takes a few microseconds and makes no new terms.
"""

from __future__ import annotations

from typing import NamedTuple

from ...plan.regions import EMPTY, Region
from ..steps import spend
from .logic import conjuncts
from .reach import Bounds, Conditions, simpler_cases, take_bounds
from .spread import FAR, Reach, spread, union, worst_flaw
from .substitution import atoms_in
from .terms import FALSE, Atom, Sum

Ids = tuple[tuple[Atom, int, int], ...]  # each id of a block, with its first and last value
_MOST_CASES = 24
_BOX_STEPS = 6


class Box(NamedTuple):
    """A linear offset, whose variables take every value within their bounds."""

    constant: int
    terms: list[tuple[Atom, int]]  # the finest steps first, as they make runs that others repeat
    bounds: Bounds  # of the variables that conditions narrow

    def reach(self, ids: Ids, base: Region) -> Reach:
        spend(_BOX_STEPS)
        bounds = dict(self.bounds)
        for atom, first, last in ids:
            low, high = bounds.get(atom, (first, last))
            if (low := max(low, first)) > (high := min(high, last)):
                return Reach(EMPTY)
            bounds[atom] = low, high
        start, strides = self.constant, []
        for atom, factor in self.terms:
            low, high = bounds.get(atom) or (atom.low, atom.high)
            start += min(low * factor, high * factor)
            if low < high:
                strides.append((abs(factor), Region.span(0, high - low + 1)))
        found = Reach(base.shifted(start))
        for step, multiples in strides:
            region, flaw = spread(found.region, step, multiples)
            found = Reach(region, flaw or found.flaw)
        return found


class Boxes:
    """The boxes that together make up an access."""

    def __init__(self, boxes: list[Box]) -> None:
        self._boxes = boxes

    def reach(self, ids: Ids, base: Region) -> Reach:
        """Moves `base` by each value that the offset takes in a block."""
        found = [box.reach(ids, base) for box in self._boxes]
        if len(found) == 1:
            return found[0]
        return Reach(union([each.region for each in found]), worst_flaw(e.flaw for e in found))


def as_boxes(offset: Sum, conditions: Conditions) -> Boxes | None:
    """Splits an access into a few boxes. Returns None if it has another shape.

    Guards joined by `||`, clamps and wrapping edges each make more boxes.
    """
    boxes: list[Box] = []
    pending: list[tuple[Sum, Conditions, Bounds]] = [(offset, conditions, {})]
    for offset, conditions, bounds in pending:  # grows as it goes
        others = take_bounds((part for each in conditions for part in conjuncts(each)), bounds)
        if FALSE in others:
            continue
        if not (others or offset.depth) and max(-offset.low, offset.high) < FAR // 4:
            terms = sorted(offset.terms, key=lambda term: abs(term[1]))
            boxes.append(Box(offset.constant, terms, bounds))
            continue
        atoms = atoms_in([offset, *others])
        cases = simpler_cases(offset, others, atoms, lambda c: conjuncts(~c), by_rows=False)
        pending += [(*case, dict(bounds)) for case in cases]
        if not cases or len(pending) > _MOST_CASES or not all(each.depth for each in others):
            return None
    return Boxes(boxes)
