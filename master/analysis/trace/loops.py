"""Runs a loop's body once for all its turns.

A trial turn, with a placeholder for each integer that changes, shows which of them grow by a fixed
step, and under what condition another turn follows. From those come each variable's value in turn
`t`, and the number of turns. A short loop that is not so regular is unrolled instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import steps
from ..frontend.syntax import AstNode, Type
from ..solve.accesses import UPDATE, Access
from ..solve.logic import conjuncts
from ..solve.recurrences import Carried, Recurrence
from ..solve.substitution import Substitution
from ..solve.terms import ONE, Atom, Sum, minimum
from .machine import Machine, Path, State, all_of
from .storage import Storage
from .values import ELSEWHERE, Pointer, Unsupported, Value, VariableRef, take

_IRREGULAR = "a loop is not regular enough to follow"
_MOVES_POINTER = "a loop changes a pointer in a way that is not followed"
_MOST_UNROLLED = 64
_UNROLLING_SHARE = 1 / 3  # of the steps for the whole trace


class Parts(NamedTuple):
    """A `for`, `while` or `do` loop, in one form."""

    loop: AstNode
    first_test: AstNode | None
    body: AstNode
    step: AstNode | None
    last_test: AstNode | None


class Trial(NamedTuple):
    """What a trial turn has shown."""

    head: dict[int, Value]  # the variables, with placeholders
    recurrence: Recurrence | None  # None if no turn follows another
    leaves_midway: bool
    # These are in terms of the placeholders, and so hold for any turn.
    accesses: Sequence[Access] = ()
    ends: Sequence[State] = ()
    returns: Sequence[State] = ()


class Loops:
    """Runs loops. `test` evaluates a condition, and `execute` runs a statement."""

    def __init__(
        self,
        machine: Machine,
        storage: Storage,
        test: Callable[[AstNode], Sum],
        execute: Callable[[AstNode], None],
    ) -> None:
        self._machine, self._storage, self._jumps = machine, storage, machine.jumps
        self._unknowns, self._effects = machine.unknowns, machine.effects
        self._test, self._execute = test, execute
        self._rehearsals = 0  # that are under way, one within another
        self._unrolled_steps, self._most_unrolled_steps = 0, _UNROLLING_SHARE * steps.left()

    def run(self, node: AstNode) -> None:
        start, parts = self._parts(node)
        if start:
            self._execute(start)
        path, returned, ends = self._machine.path, len(self._jumps.returns), []
        is_once = parts.last_test and parts.last_test.is_pure and parts.last_test.constant == 0
        trial = Trial({}, None, True) if is_once else self._try(parts)  # as in many macros
        self._machine.inputs.loops.append((node, path, trial.recurrence))
        if not trial.recurrence or trial.recurrence.is_better_unrolled(_MOST_UNROLLED):
            ends = self._unroll(parts, at_least=int(not trial.recurrence))
            trial = self._try(parts) if self._machine.is_live else trial
        if self._machine.is_live:
            if trial.recurrence and trial.recurrence.lost and not trial.recurrence.ends_on_data:
                self._machine.inputs.note_lost_loop(node.place, trial.recurrence.given)
            ends += self._all_turns(parts, trial)
        # The loop is taken to end, since a kernel that does not has no result to get wrong.
        stays = (~all_of(each.path[len(path) :]) for each in self._jumps.returns[returned:])
        self._machine.join(ends, node, (*path, *stays))

    def _parts(self, node: AstNode) -> tuple[AstNode | None, Parts]:
        if node.kind == "WHILE_STMT":
            return None, Parts(node, node.operands[0], node.operands[1], None, None)
        if node.kind == "DO_STMT":
            return None, Parts(node, None, node.operands[0], None, node.operands[1])
        if not (parts := self._machine.tree.loop_parts(node)):
            raise Unsupported(node, "the parts of a `for` cannot be told apart")
        return parts[0], Parts(node, parts[1], node.operands[-1], parts[2], None)

    def _passes(self, test: AstNode | None) -> list[State]:
        """Goes on where the test holds, and returns the states that leave the loop."""
        other = test and self._machine.is_live and self._machine.split(self._test(test), test)
        return [other] if other else []

    def _rest_of_turn(self, parts: Parts) -> list[State]:
        """Runs a turn from its body on, and returns the states that leave the loop."""
        path, (broken, continued, returned) = self._machine.path, self._jumps.counts()
        self._execute(parts.body)
        all_go_on = (broken, returned) == (len(self._jumps.breaks), len(self._jumps.returns))
        continuing = take(self._jumps.continues, continued)
        self._machine.join(continuing, parts.loop, path if all_go_on else None)
        if parts.step:
            self._execute(parts.step)
        return take(self._jumps.breaks, broken) + self._passes(parts.last_test)

    def _rehearse(self, parts: Parts) -> list[State]:
        """Runs the rest of a turn only for its effect on the variables."""
        self._rehearsals += 1
        try:
            return self._rest_of_turn(parts)
        finally:
            self._rehearsals -= 1

    def _unroll(self, parts: Parts, at_least: int) -> list[State]:
        """Runs turns one by one while that is cheap. Returns the states that leave the loop."""
        ends, before, depth = ([], steps.spent() - self._unrolled_steps, len(self._machine.path))
        for turn in range(_MOST_UNROLLED + 1):
            is_costly = steps.spent() - before > self._most_unrolled_steps
            is_lost = turn > 8 and any(each.doubt for each in self._machine.path[depth:])
            if not self._machine.is_live or (turn >= at_least and is_lost):
                break
            if turn >= at_least and is_costly:
                steps.note_shortage()
                break
            ends += self._passes(parts.first_test)
            ends += self._rest_of_turn(parts)
        if not at_least:
            self._unrolled_steps = steps.spent() - before
        return ends

    def _try(self, parts: Parts) -> Trial:
        """Runs a trial turn, to find how the variables change. Leaves the state as it was."""
        entry, node, first_name = self._machine.state, parts.loop, self._unknowns.count + 1
        accesses, returned = len(self._effects.accesses), len(self._jumps.returns)
        head = dict(entry.variables)
        starts: dict[Atom, tuple[Sum, Type | None]] = {}
        for name in _assigned(node):  # only saves a trial
            value, kind = head.get(name), self._storage.types.get(name)
            if kind and isinstance(value, (Sum, Pointer)):
                is_integer = isinstance(value, Sum)
                other = head[name] + 1 if is_integer else self._storage.moved(value, ONE, 1, node)
                head[name] = self._widened(value, other, kind, starts, node)
        while True:
            self._machine.resume(State(dict(head), entry.path, dict(entry.made)))
            loose = len(self._machine.loose)
            steps.spend(10 + len(head))
            ends, tested = self._passes(parts.first_test), self._machine.path
            midway = self._rehearse(parts)
            made, returns = self._effects.take_back(accesses), take(self._jumps.returns, returned)
            if not self._machine.is_live:
                self._machine.resume(entry)
                return Trial(head, None, True)
            back, types = self._machine.variables, self._storage.types
            wider = {
                name: self._widened(value, back.get(name), types.get(name), starts, node)
                for name, value in head.items()
            }
            if wider == head and loose == len(self._machine.loose):
                break
            head = wider
        carried: dict[Atom, Carried] = {}
        for name, value in head.items():
            for before, after in _integers(value, back.get(name)):
                if (atom := before.atom) in starts:
                    start, kind = starts[atom]
                    may_wrap = not (kind and kind.is_signed and kind.size >= 4)
                    carried[atom] = Carried(start, after, may_wrap)
        going_on, begun = (_flat(each[len(entry.path) :]) for each in (self._machine.path, tested))
        recurrence = Recurrence(carried, going_on, begun, first_name)
        self._machine.resume(entry)
        return Trial(head, recurrence, bool(midway or returns), made, ends + midway, returns)

    def _widened(
        self,
        head: Value,
        back: Value,
        kind: Type | None,
        starts: dict[Atom, tuple[Sum, Type | None]],
        node: AstNode,
    ) -> Value:
        """Gives a value for the top of the loop that stands for both `head` and `back`."""

        def placeholder(start: Sum, end: Sum, bounds: tuple[int, int], kind: Type | None) -> Sum:
            if start is end or start.atom in starts:
                return start
            why = end.doubt if end.doubt and "loop" not in end.doubt else None
            made = self._unknowns.fresh(*bounds, why or f"{node.place}: {_IRREGULAR}")
            assert made.atom
            starts[made.atom] = start, kind
            return made

        if head is back or kind is None or kind.is_image:
            return head
        if type(head) is type(back) is Sum:
            return placeholder(head, back, kind.bounds, kind)
        if type(head) is type(back) is tuple:
            members = zip(head, back, kind.members)
            return tuple([self._widened(*each, starts, node) for each in members])
        if Pointer not in (type(head), type(back)) or VariableRef in (type(head), type(back)):
            if head == back:
                return head
            self._machine.escape((head, back), node, _MOVES_POINTER)
            return None
        head, back = head or Pointer.to(ELSEWHERE), back or Pointer.to(ELSEWHERE)
        return Pointer(
            placeholder(head.which, back.which, (ELSEWHERE, 1 << 16), None),
            placeholder(head.offset, back.offset, self._storage.offsets, None),
            head.targets | back.targets,
        )

    def _record_first_turn(
        self, made: Sequence[Access], recurrence: Recurrence, node: AstNode
    ) -> None:
        """Records the first turn's sure accesses, as proof, though data decides if more follow."""
        if any(each.doubt for each in self._machine.path):
            return
        at_start = Substitution({atom: each.start for atom, each in recurrence.carried.items()})
        for access in made:
            offset, *conditions = map(at_start, (access.offset, *access.conditions))
            first = access._replace(offset=offset, conditions=tuple(conditions), guard=None)
            if first.is_sure and first.verb != UPDATE:
                self._effects.record(first, node)

    def _all_turns(self, parts: Parts, trial: Trial) -> list[State]:
        """Runs the body once with a variable for the turn, and once more for the last turn."""
        entry, node, recurrence = self._machine.state, parts.loop, trial.recurrence
        if not recurrence:
            return self._passes(parts.first_test) + self._rest_of_turn(parts)

        def begin(counters: dict[Atom, Sum], *conditions: Sum) -> None:
            steps.spend(10 + len(trial.head))
            substitute = Substitution(counters)
            variables = {name: _mapped(each, substitute) for name, each in trial.head.items()}
            self._machine.resume(State(variables, (*entry.path, *conditions), dict(entry.made)))

        why, returned = "it is not known when a loop ends", len(self._jumps.returns)
        unsure = [] if recurrence.is_exact else [self._unknowns.maybe(node, why)]
        count, last = recurrence.count, recurrence.last_full_turn
        if not (count and recurrence.is_exact) or count.doubt:
            self._record_first_turn(trial.accesses, recurrence, node)
        if self._rehearsals and not recurrence.is_exact:  # or a nest's cost would be exponential
            self._jumps.returns.extend(trial.returns)
            self._machine.leave()
            return list(trial.ends)
        if not count:  # any turn may be the last, so one run serves for both
            begin(
                {c: self._unknowns.within(c.low, c.high, node, why) for c in recurrence.counters},
                *unsure,
            )
            ends = self._passes(parts.first_test) + self._rest_of_turn(parts)
            self._machine.leave()
            return ends
        # This run only finds accesses. Deep in a nest, such runs would multiply for nothing.
        if last >= 0 and self._rehearsals < 2:
            turn = self._unknowns.fresh(0, last, None)
            bounds = recurrence.conditions_for(turn)
            for each in bounds:
                self._machine.note_guard(each, node)
            begin(recurrence.values_in(turn), *bounds, *unsure)
            self._passes(parts.first_test)
            self._rest_of_turn(parts)
            take(self._jumps.returns, returned)
        if not recurrence.is_exact:
            count = minimum(count, self._unknowns.within(0, count.high, node, why))
        begin(recurrence.values_in(count))
        if not trial.leaves_midway and parts.first_test:
            self._test(parts.first_test)
            return self._machine.leave()
        ends, accesses = self._passes(parts.first_test), len(self._effects.accesses)
        ends += self._rehearse(parts)
        self._effects.take_back(accesses)  # the run above has them all
        self._machine.leave()
        return ends


@functools.lru_cache(maxsize=256)
def _assigned(loop: AstNode) -> list[int]:
    changing = (each for each in loop.walk() if each.op and not each.is_pure and each.operands)
    targets = (each.operands[0] for each in changing)
    return list({each.declaration: 0 for each in targets if each.kind == "DECL_REF_EXPR"})


def _flat(path: Path) -> list[Sum]:
    return list({part: 0 for condition in path for part in conjuncts(condition)})


def _integers(head: Value, back: Value) -> list[tuple[Sum, Sum]]:
    if type(head) is type(back) is Sum:
        return [(head, back)]
    if type(head) is type(back) and type(head) in (tuple, Pointer):
        return [pair for members in zip(head, back) for pair in _integers(*members)]
    return []


def _mapped(value: Value, substitute: Substitution) -> Value:
    if type(value) is Sum:
        return substitute(value)
    if type(value) is Pointer:
        return Pointer(substitute(value.which), substitute(value.offset), *value[2:])
    return tuple([_mapped(each, substitute) for each in value]) if type(value) is tuple else value
