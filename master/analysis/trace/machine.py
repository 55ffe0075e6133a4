"""The state of the symbolic work-item: its variables, and the branches that led here."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..frontend.float_sums import float_sums
from ..frontend.syntax import AstNode, Type
from ..frontend.tree import Tree
from ..solve.accesses import Access, is_from_launch
from ..solve.logic import both, either
from ..solve.terms import TRUE, Sum, select
from ..steps import RAN_OUT, spend
from .effects import Effects
from .inputs import Inputs
from .reals import Real
from .unknowns import UNORDERED, Unknowns
from .values import ELSEWHERE, Pointer, Value, VariableRef, is_followed

Path = tuple[Sum, ...]
_KEPT = "a pointer is kept where it cannot be followed"
_BY_POINTER = "a variable may be changed through a pointer"


class State(NamedTuple):
    """All that differs between two ways through the code."""

    variables: dict[int, Value]
    path: Path  # holds exactly when the work-item is here
    made: dict[Hashable, Access]  # the accesses made on every way here; by use, place and type

    def fork(self, *conditions: Sum) -> State:
        spend(2 + (len(self.variables) + len(self.path) + len(self.made)) // 64)
        return State(dict(self.variables), (*self.path, *conditions), dict(self.made))


class Jumps(NamedTuple):
    """The states that have left by a jump, and wait to be joined where it lands."""

    breaks: list[State]
    continues: list[State]
    returns: list[State]  # with those of a `goto`

    def counts(self) -> tuple[int, ...]:
        return tuple(map(len, self))


class VariableUse(NamedTuple):
    """A read or a write of a private variable, kept to check the order of evaluation."""

    address: VariableRef
    is_write: bool
    stored: Value
    depth: int  # how many functions were running


class Machine:
    """Holds the state, forks it at branches, and merges the forks where they meet again."""

    def __init__(self, tree: Tree, kernel: AstNode, inputs: Inputs, with_reals: bool) -> None:
        self.tree, self.with_reals = tree, with_reals
        self.float_sums = float_sums(tree, kernel)
        self.inputs, self.unknowns = inputs, Unknowns()
        self.effects = Effects(self.unknowns)
        self.state = State({}, (), {})
        self.is_live = True  # or else no work-item gets here
        self.jumps = Jumps([], [], [])
        self.running: list[AstNode] = []  # the functions, from the kernel inwards
        self.uses: list[VariableUse] = []
        # Variables that code which is not followed may change, and why they are not known.
        self.loose: dict[int, str] = {}
        self._guards: dict[Sum, str] = {}  # the line of each condition that is not known

    @property
    def path(self) -> Path:
        return self.state.path

    @property
    def variables(self) -> dict[int, Value]:
        return self.state.variables

    def follows(self, kind: Type) -> bool:
        """Whether values of that type are followed. Floating-point ones are only `with_reals`."""
        return is_followed(kind, self.with_reals)

    def resume(self, state: State) -> None:
        self.state, self.is_live = state, True

    def note_use(self, address: VariableRef, is_write: bool, stored: Value = None) -> None:
        self.uses.append(VariableUse(address, is_write, stored, len(self.running)))

    def changed_since(self, first_use: int) -> set[int]:
        return {each.address.variable for each in self.uses[first_use:] if each.is_write}

    def replace_uses(self, first: int, uses: list[VariableUse]) -> None:
        self.uses[first:] = uses

    def escape(self, value: Value, node: AstNode, why: str = _KEPT) -> None:
        """Gives up on whatever the value points to."""
        if type(value) is Pointer:
            for buffer in value.targets:
                if buffer >= 0:
                    self.effects.lose(buffer, node, why)
        elif type(value) is VariableRef:
            if value.variable not in self.loose:
                self.loose[value.variable] = why if why in (RAN_OUT, UNORDERED) else _BY_POINTER
                self.uses.append(VariableUse(VariableRef(value.variable), True, None, -1))
            held = self.state.variables.get(value.variable)
            self.state.variables[value.variable] = None
            self.escape(held, node, why)
        elif type(value) is tuple:
            for each in value:
                self.escape(each, node, why)

    def note_guard(self, condition: Sum, node: AstNode) -> None:
        if condition.doubt:
            self._guards[condition] = self._guards[~condition] = node.place

    def guard_of(self, offset: Sum) -> str | None:
        """Blames a condition that is not known, if it lets one work-item touch many places."""
        turns = {each for each in offset.variables if not is_from_launch(each)}
        unknown = [each for each in self.state.path if each.doubt]
        if not (turns and unknown):
            return None
        blamed = next((each for each in unknown if turns & each.variables), unknown[-1])
        if place := self._guards.get(blamed):
            return f"{place}: a condition is not known, since at {blamed.doubt}"
        return blamed.doubt

    def split(self, condition: Sum, node: AstNode) -> State | None:
        """Goes on where the condition holds. Returns the state in which it does not, if any."""
        state, condition = self.state, self.inputs.decided(condition)
        if condition.low >= 0 or condition in state.path:
            return None
        if condition.high < 0 or ~condition in state.path:
            self.is_live = False
            return state
        self.note_guard(condition, node)
        self.state = state.fork(condition)
        return state._replace(path=(*state.path, ~condition))

    def leave(self) -> list[State]:
        """Takes the state away, to go on from it somewhere else."""
        was_live, self.is_live = self.is_live, False
        return [self.state] if was_live else []

    def join(self, states: Sequence[State], node: AstNode, path: Path | None = None) -> None:
        """Merges these states into the current one. `path` is that of them all, if it is known."""
        states = [*states, *self.leave()]
        self.is_live = bool(states)
        if not states:
            return
        self.state, is_by_data = states[-1], False
        for earlier in reversed(states[:-1]):
            is_by_data |= self._merge(earlier, node)
        if path is not None:
            self.state = self.state._replace(path=path)
        if is_by_data and not any(each.doubt for each in self.state.path):
            # An access that every branch makes is sure to be made, whichever the data chooses.
            for key, access in self.state.made.items():
                if any(each.made[key] is not access for each in states):
                    self.effects.record(
                        access._replace(conditions=self.state.path, guard=None), node
                    )

    def _merge(self, other: State, node: AstNode) -> bool:
        """Merges another state into this one. Returns whether data chooses between them."""
        variables, path, made = self.state
        spend(12 + (len(variables) + len(path) + len(made)) // 8)
        pairs = enumerate(zip(path, other.path))
        shared = next((n for n, (a, b) in pairs if a is not b), min(len(path), len(other.path)))
        ours, theirs = path[shared:], other.path[shared:]
        is_fork = bool(ours and theirs) and ours[0] is ~theirs[0]
        selector = theirs[0] if is_fork else all_of(theirs)
        for name, value in other.variables.items():
            if variables.setdefault(name, value) is not value:
                variables[name] = self.chosen(selector, value, variables[name], node)
        any_way = either(all_of(ours), all_of(theirs))
        path = path[:shared] if any_way.low >= 0 else (*path[:shared], any_way)
        self.state = State(variables, path, {k: v for k, v in made.items() if k in other.made})
        return bool(selector.doubt)

    def chosen(self, condition: Sum, a: Value, b: Value, node: AstNode) -> Value:
        """Gives `a` where the condition holds, and `b` elsewhere."""
        kinds = {type(a), type(b)}
        if a is b or condition.low >= 0 or condition.high < 0:
            return b if condition.high < 0 else a
        if kinds == {Sum}:
            return select(condition, a, b)
        if kinds == {Real}:
            return Real(select(condition, a.scaled, b.scaled), max(a.error, b.error))
        if kinds == {tuple} and len(a) == len(b):
            return tuple([self.chosen(condition, *pair, node) for pair in zip(a, b)])
        if kinds in ({VariableRef}, {Pointer}) and a == b:
            return a
        for each in a, b:
            if type(each) is not Pointer:
                self.escape(each, node)
        if Pointer not in kinds:
            return None
        a, b = (each if type(each) is Pointer else Pointer.to(ELSEWHERE) for each in (a, b))
        which, offset = select(condition, a.which, b.which), select(condition, a.offset, b.offset)
        return Pointer(which, offset, a.targets | b.targets)


def all_of(conditions: Sequence[Sum]) -> Sum:
    return functools.reduce(both, conditions, TRUE)
