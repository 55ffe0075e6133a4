"""Evaluates the parts of an expression whose order C leaves to the compiler.

The parts are evaluated in one order, while their uses of private variables are recorded. If no part
changes what another uses, every order gives the same result. Otherwise they are evaluated again,
and each takes whatever another changes to be unknown.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..frontend.syntax import AstNode
from ..steps import spend
from .machine import Machine, VariableUse
from .storage import Storage
from .unknowns import UNORDERED
from .values import Lanes, Value, VariableRef


class Order:
    def __init__(self, machine: Machine, storage: Storage) -> None:
        self._machine, self._storage = machine, storage
        self._unknowns, self._effects = machine.unknowns, machine.effects
        # Starting from these saves a second evaluation, which would double at each level.
        self._hidden_before: dict[AstNode, list[set[int]]] = {}

    def in_any_order(
        self, node: AstNode, operands: Sequence[AstNode], parts: Sequence[Callable[[], Value]]
    ) -> list[Value]:
        """Runs the parts, which together evaluate the operands, and returns their values."""
        if len(parts) < 2 or all(each.is_pure for each in operands):
            return [part() for part in parts]
        variables, path = dict(self._machine.variables), self._machine.path
        accesses, first_use = len(self._effects.accesses), len(self._machine.uses)
        hidden = self._hidden_before.get(node) or [set() for _ in parts]
        while True:
            spend(8 + len(variables) // 64)
            loose, sure = len(self._machine.loose), len(self._machine.state.made)
            values, uses = self._evaluate_apart(parts, hidden)
            conflicts = _conflicts(uses)
            if not (contested := set().union(*conflicts, *hidden)):
                return values
            # A pointer variable may be read at any moment, so any of its values may be used.
            held = [variables.get(name) for name in sorted(contested)]
            held += [e.stored for each in uses for e in each if e.address.variable in contested]
            self._machine.escape(tuple(held), node, UNORDERED)
            if loose == len(self._machine.loose) and all(map(set.issubset, conflicts, hidden)):
                return values
            hidden = self._hidden_before[node] = list(map(set.union, hidden, conflicts))
            self._take_accesses(sure)
            self._machine.resume(self._machine.state._replace(variables=dict(variables), path=path))
            self._effects.take_back(accesses)
            self._machine.replace_uses(first_use, [])
            for name in list(self._machine.loose)[loose:]:
                self._machine.escape(variables.get(name), node, UNORDERED)
                self._machine.note_use(VariableRef(name), is_write=True)

    def assignable(self, place: Value, value: Value, first_use: int, node: AstNode) -> Value:
        """Gives the value to store: unknown if an operand changed the place, as in `n = n++`.

        A function that they call has finished before the assignment, so its changes do not count.
        """
        address = place.place if type(place) is Lanes else place
        if type(address) is not VariableRef:
            return value
        spend((len(self._machine.uses) - first_use) // 8)
        rivals = [
            each.stored
            for each in self._machine.uses[first_use:]
            if each.is_write
            and each.depth == len(self._machine.running)
            and _overlap(each.address, address)
        ]
        if not rivals:
            return value
        self._machine.escape((value, *rivals), node, UNORDERED)
        return self._unknowns.any(node.type, node, UNORDERED)

    def _evaluate_apart(
        self, parts: Sequence[Callable[[], Value]], hidden: list[set[int]]
    ) -> tuple[list[Value], list[list[VariableUse]]]:
        """Runs each part as if no other had written to a buffer. Returns values and uses."""
        values, uses, made = [], [], []
        sure = len(self._machine.state.made)
        for part, names in zip(parts, hidden):
            first = len(self._machine.uses)
            with self._storage.hiding(names):
                values.append(part())
            spend(3 + (len(self._machine.uses) - first) // 2)
            # The variables of functions that have returned are gone.
            alive = self._machine.variables
            uses.append([e for e in self._machine.uses[first:] if e.address.variable in alive])
            self._machine.replace_uses(first, uses[-1])
            made += self._take_accesses(sure)
        self._machine.state.made.update(made)
        return values, uses

    def _take_accesses(self, kept: int) -> list[Value]:
        """Removes the latest sure accesses from the state."""
        made = self._machine.state.made
        return [made.popitem() for _ in range(len(made) - kept)][::-1]


def _conflicts(uses: list[list[VariableUse]]) -> list[set[int]]:
    """Finds, for each part, the variables that it uses and another part changes."""
    writes: dict[int, dict[tuple[int, VariableRef], None]] = {}
    for number, listed in enumerate(uses):
        for each in listed:
            if each.is_write:
                writes.setdefault(each.address.variable, {})[number, each.address] = None
    found: list[set[int]] = [set() for _ in uses]
    for number, listed in enumerate(uses if writes else ()):
        for address in dict.fromkeys(each.address for each in listed):
            changes = writes.get(address.variable, {})
            spend(1 + len(changes))
            if any(other != number and _overlap(changed, address) for other, changed in changes):
                found[number].add(address.variable)
    return found


def _overlap(a: VariableRef, b: VariableRef) -> bool:
    return a.variable == b.variable and all(
        x.low <= y.high and y.low <= x.high for x, y in zip(a.steps, b.steps)
    )
