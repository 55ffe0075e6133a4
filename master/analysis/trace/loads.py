"""Gives values to loads from the arrays that a launch does not write, from their summaries."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...plan.summaries import Column
from ..frontend.syntax import AstNode, Type
from ..solve.accesses import Access, is_from_launch
from ..solve.loads import (
    BOUNDED,
    FRACTION_BITS,
    LoadSource,
    Question,
    as_integers,
    load,
    sources_in,
)
from ..solve.terms import Sum, number, without_wraps
from . import reals
from .machine import Machine
from .reals import UNIT, Real
from .relevance import Relevance
from .unknowns import FROM_MEMORY
from .values import Pointer, Value

_LARGEST_REAL = 1 << 24
_POINTERS_WRAP = 1 << 32  # or at a multiple of it


class Loads:
    """Follows loads, and notes which further summaries could narrow the footprints."""

    def __init__(self, machine: Machine, relevance: Relevance) -> None:
        self._machine, self._relevance, self._data = machine, relevance, machine.inputs.data
        self._answers = dict(self._data.answers)
        self._wanted: dict[Question, None] = {}
        self.followed: set[int] = set()  # the buffers that are taken not to change

    def value(self, place: Value, kind: Type, node: AstNode) -> Value:
        """Gives what is read through a pointer. Returns None if it is not followed."""
        if type(place) is not Pointer or place.which.terms or kind.is_volatile:
            return None
        if (buffer := place.which.constant) < 0 or node not in self._relevance:
            return None
        return self._member(buffer, place.offset, kind, node)

    def wanted(self, accesses: Sequence[Access]) -> tuple[Question, ...]:
        """Lists the questions whose answers could bound an index or a loop, or fix a value."""
        for access in accesses if self.followed else ():
            indices = access.offset.variables
            turns = {
                each for each in indices if type(each.name) is int and not is_from_launch(each)
            }
            limits = (each.variables for each in access.conditions if turns & each.variables)
            variables = sorted(indices.union(*limits), key=lambda each: each.order)
            self._wanted.update({e.question: None for e in sources_in(variables) if not e.summary})
        return tuple(self._wanted)

    def _member(self, buffer: int, offset: Sum, kind: Type, node: AstNode) -> Value:
        if not self._machine.follows(kind) or kind.kind in ("pointer", "bool"):
            return None
        if kind.members:
            members = zip(kind.offsets, kind.members)
            return tuple([self._member(buffer, offset + at, each, node) for at, each in members])
        question = Question(buffer, _column(offset, kind))
        summary = self._answers.get(question) if buffer in self._data.readable else None
        if not summary and (kind.kind == "float" or not offset.terms):
            self._wanted[question] = None  # no term could show what depends on it
            return None
        if buffer not in self._data.readable:
            return None
        self.followed.add(buffer)
        if not (summary and summary.overall):
            why = f"{node.place}: {FROM_MEMORY}"
            return load(LoadSource(question, summary), offset, *kind.bounds, why)
        low, high = summary.overall[0][0], summary.overall[-1][1]
        if low == high:
            return number(low) if kind.is_integer else reals.of_constant(low)
        if not (kind.is_integer or -_LARGEST_REAL < low < high < _LARGEST_REAL):
            return None
        why = f"{node.place}: {BOUNDED}"
        value = load(LoadSource(question, summary), offset, *as_integers(low, high), why)
        step = UNIT >> FRACTION_BITS
        return value if kind.is_integer else Real(value * step, step)


def _column(offset: Sum, kind: Type) -> Column:
    """Finds the numbers that an offset can pick out."""
    dtype = f"<{'f' if kind.kind == 'float' else 'i' if kind.is_signed else 'u'}{kind.size}"
    if not offset.terms:
        return Column(dtype, offset.constant, 0)
    plain = without_wraps(offset, _POINTERS_WRAP)
    if (stride := offset.step) < (unwrapped := math.gcd(plain.step, _POINTERS_WRAP)):
        offset, stride = plain, unwrapped
    return Column(dtype, offset.constant % stride, stride)
