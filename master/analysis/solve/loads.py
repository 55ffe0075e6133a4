"""Terms for values that are loaded from arrays which the launch does not write.

A load is an atom with two operands: a *source* variable, which names the array and what is known
of it, and the offset. So loads from one place are one term, and a loop can be bounded by one.
Before a block is solved, each load becomes a variable between the bounds of what the block reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...plan.regions import Region
from ...plan.summaries import Column, Summary
from ..steps import spend
from .accesses import Access
from .spread import FAR
from .substitution import Substitution, atoms_in
from .terms import Atom, Sum, operation, select, variable

BOUNDED = "a value is bounded by the least and greatest that a piece can read"
FRACTION_BITS = 16  # of a floating-point value that is loaded
_BOUNDS_STEPS = 100
_LEAST_GAP = 16


class Question(NamedTuple):
    """Asks for the summary of a column in one of a launch's arrays."""

    buffer: int
    column: Column


class LoadSource(NamedTuple):
    """The name of a source variable."""

    question: Question
    summary: Summary | None


def load(source: LoadSource, offset: Sum, low: int, high: int, doubt: str) -> Sum:
    """Makes the term for a value that is known to lie between these bounds."""
    return operation("load", (variable(source, low, high, doubt), offset), low, high)


def sources_in(variables: Iterable[Atom]) -> list[LoadSource]:
    return [each.name for each in variables if isinstance(each.name, LoadSource)]


def as_integers(low: Any, high: Any) -> tuple[int, int]:
    """Gives bounds in the units of a load's term."""
    if type(low) is int:
        return low, high
    return math.floor(low * (1 << FRACTION_BITS)), math.ceil(high * (1 << FRACTION_BITS))


def bounded(
    accesses: tuple[Access, ...], ids: dict[Atom, Sum], reads: Callable[[int], Region | None]
) -> tuple[Access, ...]:
    """Replaces the loads with variables, for the block whose `ids` have these bounds.

    `reads` gives what the block reads of a buffer, unless that hangs on these very loads.
    """
    values: dict[Atom, Sum] = {}
    for atom in atoms_in(term for each in accesses for term in (each.offset, *each.conditions)):
        if atom.op == "load":
            spend(_BOUNDS_STEPS)
            (((buffer, column), summary),), found = sources_in(atom.operands[0].variables), []
            if summary:
                offset, read = Substitution({**ids, **values})(atom.operands[1]), reads(buffer)
                region = Region.span(max(offset.low, 0), min(offset.high + 1, FAR))
                found = summary.intervals(
                    (region if read is None else region & read).shifted(-column.start)
                )
            values[atom] = _between(atom, [as_integers(*each) for each in found])
    substitute = Substitution(values)
    return tuple(
        access._replace(offset=substitute(access.offset), conditions=conditions)
        for access in accesses
        for conditions in [
            tuple(each for each in map(substitute, access.conditions) if each.low < 0)
        ]
        if all(each.high >= 0 for each in conditions)
    )


def _between(atom: Atom, intervals: list[tuple[int, int]]) -> Sum:
    """Makes a value in one of the intervals. With none, it keeps the atom's own bounds."""

    def value(part: str, low: int, high: int) -> Sum:
        return variable((part, atom.order), low, high, atom.doubt)

    (low, below), *_ = intervals = intervals or [(atom.low, atom.high)]
    above, high = intervals[-1]
    if above - below < _LEAST_GAP:
        return value("loaded", low, high)
    return select(value("is low", -1, 0), value("low", low, below), value("high", above, high))
