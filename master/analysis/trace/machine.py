"""The state of the symbolic work-item: its variables, how it got here, and what it has touched."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..frontend.tree import Node, Tree, Type
from ..solve.accesses import READ, WRITE, Access, Use, is_from_launch
from ..solve.logic import both, either, equal
from ..solve.terms import TRUE, Sum, number, select, variable, wrapped
from ..steps import RAN_OUT, spend
from .inputs import Inputs
from .reals import Real
from .usage import used_bytes
from .values import ELSEWHERE, Address, Lanes, Pointer, Value, is_followed

Path = tuple[Sum, ...]
FROM_MEMORY = "a value is read from memory"
FROM_REAL = "an integer is made from a floating-point value"
UNORDERED = "the compiler chooses the order in which a variable is used and changed"
_ACCESS_STEPS = 40  # with its sorting into groups, later
_DEEPEST, _MOST_TERMS = 14, 24
_DEEPEST_SOLVED = 48  # the solver recurses into terms
_INTRICATE = "a value is too intricate to follow"


class State(NamedTuple):
    variables: dict[int, Value]
    path: Path  # holds exactly when the work-item is here
    made: dict[Hashable, Access]  # the accesses made on every way here; by use, place and type

    def fork(self, *conditions: Sum) -> State:
        spend(2 + (len(self.variables) + len(self.path) + len(self.made)) // 64)
        return State(dict(self.variables), (*self.path, *conditions), dict(self.made))


class VariableUse(NamedTuple):
    address: Address
    is_write: bool
    stored: Value
    depth: int  # how many functions were running


class Machine:
    def __init__(self, tree: Tree, inputs: Inputs, with_reals: bool) -> None:
        self.tree, self.inputs, self.with_reals = tree, inputs, with_reals
        self.state = State({}, (), {})
        self.is_live = True  # or else no work-item gets here
        self.accesses: list[Access] = []
        self.escapes: dict[int, str] = {}
        self.signals: str | None = None
        self.types: dict[int, Type] = {}  # of the variables that are followed
        self.constants: dict[int, Value] = {}  # the variables at program scope
        # Variables that code which is not followed may change, and why they are not known.
        self.loose: dict[int, str] = {}
        self.hidden: set[int] = set()  # those that another part of this expression changes
        self.uses: list[VariableUse] = []
        self.running: list[Node] = []  # functions
        self.aliased: set[int] = set()  # buffers that are passed for several parameters
        self.names = 0
        self._guards: dict[Sum, str] = {}  # the line of each condition that is not known
        bits = tree.address_bits
        self.offsets = -(1 << bits - 2), (3 << bits - 2) - 1

    def fresh(self, low: int, high: int, doubt: str | None) -> Sum:
        self.names += 1
        return variable(self.names, low, high, doubt)

    def maybe(self, node: Node, why: str) -> Sum:
        """A condition that is not known."""
        return self.fresh(-1, 0, f"{node.place}: {why}")

    def unknown(self, kind: Type, node: Node, why: str) -> Value:
        return self.fresh(*kind.bounds, f"{node.place}: {why}") if kind.is_integer else None

    def known(self, value: Value, kind: Type, node: Node, why: str = FROM_MEMORY) -> Value:
        """Gives an integer a name if it has none, or if its formula is too long to be of use."""
        if type(value) is Sum and (value.depth > _DEEPEST or _width(value) > _MOST_TERMS):
            why = value.doubt or f"{node.place}: {_INTRICATE}"
            return self.fresh(value.low, value.high, why)
        return self.unknown(kind, node, why) if value is None else value

    def shallow(self, value: Sum, node: Node) -> Sum:
        """Gives it a name if it is nested too deeply for the solver."""
        if value.depth <= _DEEPEST_SOLVED:
            return value
        return self.fresh(value.low, value.high, f"{node.place}: {_INTRICATE}")

    def escape(self, value: Value, node: Node, why: str) -> None:
        """Gives up on whatever the value points to."""
        if type(value) is Pointer:
            for buffer in value.targets:
                if buffer >= 0:
                    self.escapes.setdefault(buffer, f"{node.place}: {why}")
        elif type(value) is Address:
            if value.variable not in self.loose:
                self.loose[value.variable] = why if why in (RAN_OUT, UNORDERED) else _BY_POINTER
                self.uses.append(VariableUse(Address(value.variable), True, None, -1))
            held = self.state.variables.get(value.variable)
            self.state.variables[value.variable] = None
            self.escape(held, node, why)
        elif type(value) is tuple:
            for each in value:
                self.escape(each, node, why)

    def signal(self, node: Node, why: str) -> None:
        self.signals = self.signals or f"{why}, at {node.place}"

    def note_guard(self, condition: Sum, node: Node) -> None:
        if condition.doubt:
            self._guards[condition] = self._guards[~condition] = node.place

    def _guard(self, offset: Sum) -> str | None:
        """Blames a condition that is not known, if it lets one work-item touch many places."""
        turns = {each for each in offset.variables if not is_from_launch(each)}
        unknown = [each for each in self.state.path if each.doubt]
        if not (turns and unknown):
            return None
        blamed = next((each for each in unknown if turns & each.variables), unknown[-1])
        if place := self._guards.get(blamed):
            return f"{place}: a condition is not known, since at {blamed.doubt}"
        return blamed.doubt

    def split(self, condition: Sum, node: Node) -> State | None:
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

    def join(self, states: Sequence[State], node: Node, path: Path | None = None) -> None:
        """Goes on from these states, which exclude each other. `path` is theirs, if it is known."""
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
                    self.record(access._replace(conditions=self.state.path, guard=None), node)

    def record(self, access: Access, node: Node) -> None:
        spend(_ACCESS_STEPS + len(access.conditions) // 2)
        offset, *conditions = (self.shallow(e, node) for e in (access.offset, *access.conditions))
        self.accesses.append(access._replace(offset=offset, conditions=tuple(conditions)))

    def _merge(self, other: State, node: Node) -> bool:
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

    def chosen(self, condition: Sum, a: Value, b: Value, node: Node) -> Value:
        kinds = {type(a), type(b)}
        if a is b or condition.low >= 0 or condition.high < 0:
            return b if condition.high < 0 else a
        if kinds == {Sum}:
            return select(condition, a, b)
        if kinds == {Real}:
            return Real(select(condition, a.scaled, b.scaled), max(a.error, b.error))
        if kinds == {tuple} and len(a) == len(b):
            return tuple([self.chosen(condition, *pair, node) for pair in zip(a, b)])
        if kinds == {Address} and a == b:
            return a
        for each in a, b:
            if type(each) is not Pointer:
                self.escape(each, node, "a pointer is kept where it cannot be followed")
        if Pointer not in kinds:
            return None
        a, b = (each if type(each) is Pointer else Pointer.to(ELSEWHERE) for each in (a, b))
        which, offset = select(condition, a.which, b.which), select(condition, a.offset, b.offset)
        return Pointer(which, offset, a.targets | b.targets)

    def moved(self, pointer: Value, count: Sum, size: int, node: Node) -> Value:
        """`count` elements of `size` bytes further on."""
        if type(pointer) is Pointer:
            return pointer._replace(offset=wrapped(pointer.offset + count * size, *self.offsets))
        if type(pointer) is not Address or count.low == count.high == 0:
            return pointer
        *steps, last = pointer.steps or (count,)
        holder = self.type_at(Address(pointer.variable, tuple(steps)))
        if pointer.steps and holder.kind == "array":
            return Address(pointer.variable, (*steps, last + count))
        self.escape(pointer, node, "a pointer is kept where it cannot be followed")
        return None

    def member(self, place: Value, holder: Type, index: Sum, node: Node) -> Value:
        """The place of a field, or of an array's element."""
        if type(place) is not Address:
            if holder.kind == "struct":
                return self.moved(place, number(holder.offsets[index.constant]), 1, node)
            return self.moved(place, index, holder.element.size, node)
        if is_followed(holder, self.with_reals):
            return Address(place.variable, (*place.steps, index))
        return None

    def type_at(self, address: Address) -> Type:
        kind = self.types[address.variable]
        for step in address.steps:
            kind = kind.element or kind.members[step.constant]
        return kind

    def touch(
        self,
        pointer: Value,
        use: Use,
        size: int,
        node: Node,
        *provided: Sum,
        kind: Type | None,
        has_padding: bool = False,
    ) -> None:
        """Records an access. `kind` is the type through which it is made."""
        if kind and kind.is_volatile and kind.may_be_global:
            self.signal(
                node, "it uses volatile global memory, so work-groups may signal each other"
            )
        if type(pointer) is not Pointer:
            return
        is_whole_value = node.type.members and size == node.type.size
        used = used_bytes(self.tree, node) if use == READ and is_whole_value else None
        # A compiler may move a read ahead of a write that is made through another type, or through
        # another `restrict` parameter.
        scalar = kind and (kind.element or kind)
        for buffer in pointer.targets:
            key = buffer, pointer.offset, size, scalar and (scalar.kind, scalar.size)
            is_own = use == READ and (WRITE, key) in self.state.made and buffer not in self.aliased
            if buffer < 0 or is_own:
                continue
            conditions = provided
            if len(pointer.targets) > 1:
                conditions += (equal(pointer.which, number(buffer)),)
            path = (*self.state.path, *conditions)
            place, guard = node.place, self._guard(pointer.offset)
            access = Access(
                buffer, use, pointer.offset, size, path, place, guard, used, has_padding
            )
            if not (conditions or has_padding) and use == WRITE:
                self.state.made[use, key] = access
            elif not (conditions or pointer.offset.doubt) and use == READ:
                self.state.made.setdefault((use, key), access)
            self.record(access, node)

    def load(self, place: Value, kind: Type, node: Node) -> Value:
        if type(place) is Lanes:
            return self._load_lanes(place, kind, node)
        if type(place) is not Address:
            self.touch(place, READ, kind.size, node, kind=kind)
            return self.unknown(kind, node, FROM_MEMORY)
        value = self.state.variables.get(place.variable, self.constants.get(place.variable))
        if place.variable in self.loose and place.variable not in self.constants:
            self.escape(place, node, "a pointer is kept where it cannot be followed")
            return self.unknown(kind, node, self.loose[place.variable])
        read = Address(place.variable) if self._strays(place) else place
        self.uses.append(VariableUse(read, False, None, len(self.running)))
        if place.variable in self.hidden:
            return self.unknown(kind, node, UNORDERED)
        for step in place.steps:
            if value is not None and not 0 <= step.low <= step.high < len(value):
                # Code walks from one row of an array into the next, though C does not allow it.
                self.escape(self.state.variables.get(place.variable), node, _STRAYS)
            value = self.picked(value, step, node)
        return self.known(value, kind, node)

    def picked(self, members: Value, index: Sum, node: Node) -> Value:
        if members is None or not 0 <= index.low <= index.high < len(members):
            return None
        value = members[index.high]
        spend(index.high - index.low)
        for position in reversed(range(index.low, index.high)):
            value = self.chosen(~index + (position + 1), members[position], value, node)
        return value

    def store(self, place: Value, value: Value, kind: Type, node: Node) -> None:
        if type(place) is Lanes:
            self._store_lanes(place, value, node)
        elif type(place) is Address and place.variable not in self.loose:
            held, whole = self.state.variables.get(place.variable), self.types[place.variable]
            strays = self._strays(place)
            changed = Address(place.variable) if strays else place
            self.uses.append(VariableUse(changed, True, value, len(self.running)))
            if place.variable in self.hidden:
                value = self.unknown(kind, node, UNORDERED)
            if strays:
                self.escape((held, value), node, _STRAYS)
                value = None
            else:
                value = self._replaced(held, whole, place.steps, value, node)
            self.state.variables[place.variable] = value
        else:
            self.escape(value, node, "a pointer is stored in memory")
            if kind.solid_bytes:
                self.touch(place, WRITE, kind.solid_bytes, node, kind=kind)
            if kind.solid_bytes < kind.size:
                self.touch(place, WRITE, kind.size, node, kind=kind, has_padding=True)

    def _strays(self, address: Address) -> bool:
        kind = self.types[address.variable]
        for step in address.steps:
            if not 0 <= step.low <= step.high < len(kind.members):
                return True
            kind = kind.members[step.low]
        return False

    def _replaced(self, held: Value, kind: Type, steps: Path, new: Value, node: Node) -> Value:
        if not steps:
            return new
        index, members = steps[0], list(held or [None] * len(kind.members))
        for position in range(index.low, index.high + 1):
            spend(2)
            changed = self._replaced(
                members[position], kind.members[position], steps[1:], new, node
            )
            is_here = equal(index, number(position))
            members[position] = self.chosen(is_here, changed, members[position], node)
        return tuple(members)

    def _load_lanes(self, place: Lanes, kind: Type, node: Node) -> Value:
        if place.lanes is None:
            if type(place.place) is Address:
                self.load(place.place, place.vector, node)
            some = self.maybe(node, "it is not known which components are meant")
            self.touch(place.place, READ, place.vector.size, node, some, kind=place.vector)
            return self.unknown(kind, node, "it is not known which components are meant")
        element = place.vector.element
        places = (self.member(place.place, place.vector, lane, node) for lane in place.lanes)
        values = [self.load(each, element, node) for each in places]
        return tuple(values) if kind.kind == "vector" else values[0]

    def _store_lanes(self, place: Lanes, value: Value, node: Node) -> None:
        base, vector, lanes = place
        if lanes is None:
            if type(base) is Address:
                self.store(base, None, vector, node)
            others = self.maybe(node, "it is not known which components are meant")
            self.touch(base, WRITE, vector.size, node, others, kind=vector)
            return
        values = value if type(value) is tuple else [value] * len(lanes)
        for lane, each in zip(lanes, values):
            self.store(self.member(base, vector, lane, node), each, vector.element, node)


_BY_POINTER = "a variable may be changed through a pointer"
_STRAYS = "an index may leave its private array"


def _width(value: Sum) -> int:
    """A running total that may overflow is one term, but all its addends are within that."""
    inner = (len(each.terms) for atom, _ in value.terms for each in atom.operands)
    return max(len(value.terms), *inner, 0)


def all_of(conditions: Sequence[Sum]) -> Sum:
    return functools.reduce(both, conditions, TRUE)
