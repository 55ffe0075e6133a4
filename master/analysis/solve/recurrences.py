"""Solves a loop: each variable's value in any turn, and how many turns there are."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .logic import conjuncts, either
from .substitution import Substitution
from .terms import (
    ZERO,
    Atom,
    Sum,
    checked,
    divide,
    linear,
    maximum,
    minimum,
    select,
    variable,
    without_wraps,
    wrapped,
)


class Carried(NamedTuple):
    """A variable, for which a placeholder stands at the top of the loop."""

    start: Sum
    following: Sum  # at the top of the next turn
    may_wrap: bool  # or else its overflow is not defined


class Limit(NamedTuple):
    """A condition for going on, which is `start - fall * turn`."""

    start: Sum
    fall: Sum
    is_tested_first: bool

    @property
    def turns(self) -> Sum:
        return maximum(divide(self.start, self.fall) + 1, ZERO)


class Recurrence:
    """Solves a loop from how one turn changes its variables, and from its conditions.

    `going_on` all hold when a turn is followed by another; `tested`, when its body begins.
    Variables that were made within the loop have `first_name` or a higher one.
    """

    def __init__(
        self, carried: dict[Atom, Carried], going_on: list[Sum], tested: list[Sum], first_name: int
    ) -> None:
        self.carried, self._going_on, self._first_name = carried, going_on, first_name
        self.given = [*going_on, *(each.start for each in carried.values())]  # decide its turns
        self._steps = {atom: step for atom in carried if (step := self._step(atom))}
        self._limits: list[Limit] = []
        self._irregular: list[Sum] = []
        for condition in going_on:
            if limit := self._limit(condition, condition in tested):
                self._limits.append(limit)
            else:
                self._irregular.append(condition)
        falling = [each for each in self._limits if each.fall is not ZERO]
        self.is_exact = bool(falling) and not self._irregular
        # Of the turns that are followed by another, or if that is not exact, at most.
        self.count = functools.reduce(minimum, (e.turns for e in falling)) if falling else None
        for limit in self._limits:
            if limit.fall is ZERO and self.count:
                self.count = select(limit.start, self.count, ZERO)
        self.last_full_turn = min((e.turns.high - e.is_tested_first for e in falling), default=0)

    @property
    def lost(self) -> set[Atom]:
        """The variables that are not regular, but would be known if the loop were unrolled."""
        return {
            atom
            for atom, carried in self.carried.items()
            if atom not in self._steps
            if all(each in self.carried or not each.doubt for each in carried.following.variables)
        }

    def is_better_unrolled(self, most: int) -> bool:
        """Whether unrolling would save a lost variable: in a short loop, or one that it ends."""
        lost = self.lost
        if self.count and self.count.high <= most:
            return bool(lost)
        return not self.ends_on_data and any(lost & each.variables for each in self._irregular)

    @property
    def ends_on_data(self) -> bool:
        """Whether data may end it at any turn, so that unrolling would not show where."""
        return bool(self.count and self.count.doubt)

    @property
    def counters(self) -> list[Atom]:
        """The variables that grow by a fixed step."""
        return list(self._steps)

    def only_counter(self) -> tuple[Sum, Sum, Limit] | None:
        """Gives the start, step and limit of a loop that one test of one counter ends, if it is."""
        ending = [a for a in self._steps if any(a in e.variables for e in self._going_on)]
        if not (self.is_exact and len(ending) == len(self._limits) == 1):
            return None
        return self.carried[ending[0]].start, self._steps[ending[0]], self._limits[0]

    def values_in(self, turn: Sum) -> dict[Atom, Sum]:
        """Gives the value of each counter in that turn."""
        values = {}
        for atom, step in self._steps.items():
            start, _, may_wrap = self.carried[atom]
            fit = wrapped if may_wrap else checked
            values[atom] = fit(start + step * turn, atom.low, atom.high)
        return values

    def conditions_for(self, turn: Sum) -> list[Sum]:
        """Gives the conditions under which a turn gets past the loop's first test."""
        conditions = []
        for start, fall, is_tested_first in self._limits:
            if is_tested_first:
                conditions.append(start - fall * turn)
            else:
                before = start - fall * (turn - 1)
                conditions.append(before if (start + fall).low >= 0 else either(-turn, before))
        return [each for each in conditions if each.low < 0]

    def _is_invariant(self, value: Sum) -> bool:
        return not any(type(v.name) is int and v.name >= self._first_name for v in value.variables)

    def _step(self, atom: Atom) -> Sum | None:
        size = atom.high - atom.low + 1
        step = self.carried[atom].following - atom.value
        if not self._is_invariant(step):
            step = without_wraps(step, size)
        if not self._is_invariant(step):
            return None
        step = without_wraps(step, size) if step.high >= size // 2 else step
        return step - (step.low + size // 2) // size * size

    def _limit(self, condition: Sum, is_tested_first: bool) -> Limit | None:
        if self._is_invariant(condition):
            return Limit(condition, ZERO, is_tested_first)
        sides = [~each for each in conjuncts(~condition)]
        if len(sides) != 2:
            return self._falling(condition, is_tested_first)
        # `i != n` ends where `i < n` does, if `i` cannot step over `n`.
        for side in sides if sides[0] + sides[1] is ZERO - 2 else ():
            limit = self._falling(side, is_tested_first)
            if not limit or limit.fall.terms or (gap := limit.start + 1).low < 0:
                continue
            if not math.gcd(gap.step, gap.constant) % limit.fall.constant:
                return limit
        return None

    def _falling(self, condition: Sum, is_tested_first: bool) -> Limit | None:
        """Guesses that nothing in the condition wraps around, and then proves it."""
        counters = [atom for atom in self._steps if atom in condition.variables]
        at_start = Substitution({atom: self.carried[atom].start for atom in counters})
        ideal = self._unwrapped(condition, at_start)
        factors = {atom: k for atom, k in ideal.terms if atom in counters}
        rest = ideal - linear(factors.items())
        fall = -sum((self._steps[atom] * k for atom, k in factors.items()), ZERO)
        if fall.low <= 0 or not self._is_invariant(rest):
            return None
        limit = Limit(at_start(ideal), fall, is_tested_first)
        turn, narrow = variable("turn", 0, limit.turns.high), {}
        for atom in counters:
            start = self.carried[atom].start
            reach = start + self._steps[atom] * turn
            low, high = reach.low, reach.high
            if list(factors) == [atom]:  # it goes at most one step past its limit
                k, least = factors[atom], -fall.high - rest.high
                if k > 0:
                    low = max(low, min(start.low, -(-least // k)))
                else:
                    high = min(high, max(start.high, least // k))
            if low < atom.low or high > atom.high:
                return None
            narrow[atom] = variable((atom.name, "narrow"), low, high)
        substitute = Substitution(narrow)
        return limit if substitute(condition) is substitute(ideal) else None

    def _unwrapped(self, value: Sum, at_start: Substitution) -> Sum:
        for atom, factor in value.terms:
            if atom.op in ("checked", "mod") and not self._is_invariant(atom.value):
                inner, size = self._unwrapped(atom.operands[0], at_start), atom.high - atom.low + 1
                turns = at_start(inner).low // size if atom.op == "mod" else 0
                value += (inner - turns * size - atom.value) * factor
        return value
