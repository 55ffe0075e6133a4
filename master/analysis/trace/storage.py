"""Loads and stores. Private variables keep their values; accesses to buffers are recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..frontend.syntax import GLOBAL, LOCAL, AstNode, Type
from ..solve.accesses import READ, WRITE, Access, Use, is_id
from ..solve.logic import equal
from ..solve.terms import Sum, number, variable, wrapped
from ..steps import spend
from .loads import Loads
from .machine import Machine, Path
from .unknowns import UNORDERED
from .usage import stores_reached, used_bytes
from .values import Lanes, Pointer, Value, VariableRef

_VOLATILE = "it uses volatile global memory, so work-groups may signal each other"
_WHICH_LANES = "it is not known which components are meant"
_FAR = 1 << 32
_STRAYS = "an index may leave its private array"


class Storage:
    def __init__(self, machine: Machine, loads: Loads) -> None:
        self._loads = loads
        self._machine, self._unknowns, self._effects = machine, machine.unknowns, machine.effects
        self.types: dict[int, Type] = {}  # of the variables that are followed
        self._constants: dict[int, Value] = {}  # the variables at program scope
        self._hidden: set[int] = set()
        buffers = machine.inputs.buffers
        self._aliased = {each for each in buffers if buffers.count(each) > 1}
        quarter = 1 << machine.tree.address_bits - 2
        self.offsets = -quarter, 3 * quarter - 1  # the bounds at which a pointer wraps

    @contextlib.contextmanager
    def hiding(self, names: set[int]) -> Iterator[None]:
        """Makes these variables unknown, because another part of the expression changes them."""
        outer, self._hidden = self._hidden, self._hidden | names
        try:
            yield
        finally:
            self._hidden = outer

    def define_constant(self, name: int, kind: Type, value: Value) -> None:
        self.types[name], self._constants[name] = kind, value

    def declare(self, name: int, kind: Type, value: Value, node: AstNode) -> VariableRef | None:
        """Creates a private variable. Returns its address, or None if it is not followed."""
        if kind.space in (LOCAL, GLOBAL) or not self._machine.follows(kind):
            self._machine.escape(value, node)
            return None
        self.types[name] = kind
        self.store(VariableRef(name), value, kind, node)
        return VariableRef(name)

    def moved(self, pointer: Value, count: Sum, size: int, node: AstNode) -> Value:
        """Adds `count` elements of `size` bytes to a pointer."""
        if type(pointer) is Pointer:
            return pointer._replace(offset=wrapped(pointer.offset + count * size, *self.offsets))
        if type(pointer) is not VariableRef or count.low == count.high == 0:
            return pointer
        *steps, last = pointer.steps or (count,)
        holder = self.type_at(VariableRef(pointer.variable, tuple(steps)))
        if pointer.steps and holder.kind == "array":
            return VariableRef(pointer.variable, (*steps, last + count))
        self._machine.escape(pointer, node)
        return None

    def member(self, place: Value, holder: Type, index: Sum, node: AstNode) -> Value:
        """Finds the place of a struct's field, or of an array's element."""
        if type(place) is not VariableRef:
            if holder.kind == "struct":
                return self.moved(place, number(holder.offsets[index.constant]), 1, node)
            return self.moved(place, index, holder.element.size, node)
        if self._machine.follows(holder):
            return VariableRef(place.variable, (*place.steps, index))
        return None

    def type_at(self, address: VariableRef) -> Type:
        kind = self.types[address.variable]
        for step in address.steps:
            kind = kind.element or kind.members[step.constant]
        return kind

    def touch(
        self,
        pointer: Value,
        use: Use,
        size: int,
        node: AstNode,
        *provided: Sum,
        kind: Type | None,
        has_padding: bool = False,
    ) -> None:
        """Records an access. `kind` is the type through which it is made."""
        if kind and kind.is_volatile and kind.may_be_global:
            self._effects.signal(_VOLATILE, node)
        if type(pointer) is not Pointer:
            return
        is_whole_value = node.type.members and size == node.type.size
        used = used_bytes(self._machine.tree, node) if use == READ and is_whole_value else None
        # A compiler may move a read ahead of a write that is made through another type, or through
        # another `restrict` parameter.
        scalar, made = kind and (kind.element or kind), self._machine.state.made
        for buffer in pointer.targets:
            key = buffer, pointer.offset, size, scalar and (scalar.kind, scalar.size)
            is_own = use == READ and (WRITE, key) in made and buffer not in self._aliased
            if buffer < 0 or is_own:
                continue
            if buffer in self._machine.inputs.slight and use == READ and pointer.offset.doubt:
                anywhere = variable(("anywhere", buffer), 0, _FAR, pointer.offset.doubt)
                self._effects.record(Access(buffer, use, anywhere, 1, (), node.place), node)
                continue
            conditions = provided
            if len(pointer.targets) > 1:
                conditions += (equal(pointer.which, number(buffer)),)
            path = (*self._machine.path, *conditions)
            place, guard = node.place, self._machine.guard_of(offset := pointer.offset)
            access = Access(buffer, use, offset, size, path, place, guard, used, has_padding)
            if not (conditions or has_padding) and use == WRITE:
                made[use, key] = access
            elif not (conditions or offset.doubt) and use == READ:
                made.setdefault((use, key), access)
            is_shared = use == READ and not any(map(is_id, offset.variables)) and access.is_sure
            if is_shared and kind and not kind.is_const:
                self._effects.note_stores(
                    access, stores_reached(self._machine.tree, node) or frozenset()
                )
            self._effects.record(access, node)

    def load(self, place: Value, kind: Type, node: AstNode) -> Value:
        """Reads the value at a place. Of what comes from a buffer, at most bounds are known."""
        if type(place) is Lanes:
            return self._load_lanes(place, kind, node)
        if type(place) is not VariableRef:
            if node not in self._machine.float_sums.loads:
                self.touch(place, READ, kind.size, node, kind=kind)
            return self._unknowns.simple(self._loads.value(place, kind, node), kind, node)
        value = self._machine.variables.get(place.variable, self._constants.get(place.variable))
        if place.variable in self._machine.loose and place.variable not in self._constants:
            self._machine.escape(place, node)
            return self._unknowns.any(kind, node, self._machine.loose[place.variable])
        read = VariableRef(place.variable) if self._strays(place) else place
        self._machine.note_use(read, is_write=False)
        if place.variable in self._hidden:
            return self._unknowns.any(kind, node, UNORDERED)
        for step in place.steps:
            if value is not None and not 0 <= step.low <= step.high < len(value):
                # Code walks from one row of an array into the next, though C does not allow it.
                self._machine.escape(self._machine.variables.get(place.variable), node, _STRAYS)
            value = self.picked(value, step, node)
        return self._unknowns.simple(value, kind, node)

    def load_vector(self, start: Value, vector: Type, node: AstNode) -> Value:
        """Gives the result of a `vload`, whose access has been recorded."""
        return self._loads.value(start, vector, node)

    def picked(self, members: Value, index: Sum, node: AstNode) -> Value:
        """Gives the member at an index that may differ between work-items."""
        if members is None or not 0 <= index.low <= index.high < len(members):
            return None
        value = members[index.high]
        spend(index.high - index.low)
        for position in reversed(range(index.low, index.high)):
            value = self._machine.chosen(~index + (position + 1), members[position], value, node)
        return value

    def store(self, place: Value, value: Value, kind: Type, node: AstNode) -> None:
        """Writes a value to a place."""
        if type(place) is Lanes:
            self._store_lanes(place, value, node)
        elif type(place) is VariableRef and place.variable not in self._machine.loose:
            held, whole = (self._machine.variables.get(place.variable), self.types[place.variable])
            strays = self._strays(place)
            changed = VariableRef(place.variable) if strays else place
            self._machine.note_use(changed, is_write=True, stored=value)
            if place.variable in self._hidden:
                value = self._unknowns.any(kind, node, UNORDERED)
            if strays:
                self._machine.escape((held, value), node, _STRAYS)
                value = None
            else:
                value = self._replaced(held, whole, place.steps, value, node)
            self._machine.variables[place.variable] = value
        else:
            self._machine.escape(value, node, "a pointer is stored in memory")
            if kind.solid_bytes:
                self.touch(place, WRITE, kind.solid_bytes, node, kind=kind)
            if kind.solid_bytes < kind.size:
                self.touch(place, WRITE, kind.size, node, kind=kind, has_padding=True)

    def _strays(self, address: VariableRef) -> bool:
        """Whether an index may leave its private array."""
        kind = self.types[address.variable]
        for step in address.steps:
            if not 0 <= step.low <= step.high < len(kind.members):
                return True
            kind = kind.members[step.low]
        return False

    def _replaced(self, held: Value, kind: Type, steps: Path, new: Value, node: AstNode) -> Value:
        if not steps:
            return new
        index, members = steps[0], list(held or [None] * len(kind.members))
        for position in range(index.low, index.high + 1):
            spend(2)
            old = members[position]
            changed = self._replaced(old, kind.members[position], steps[1:], new, node)
            is_here = equal(index, number(position))
            members[position] = self._machine.chosen(is_here, changed, old, node)
        return tuple(members)

    def _load_lanes(self, place: Lanes, kind: Type, node: AstNode) -> Value:
        if place.lanes is None:
            if type(place.place) is VariableRef:
                self.load(place.place, place.vector, node)
            some = self._unknowns.maybe(node, _WHICH_LANES)
            self.touch(place.place, READ, place.vector.size, node, some, kind=place.vector)
            return self._unknowns.any(kind, node, _WHICH_LANES)
        element = place.vector.element
        places = (self.member(place.place, place.vector, lane, node) for lane in place.lanes)
        values = [self.load(each, element, node) for each in places]
        return tuple(values) if kind.kind == "vector" else values[0]

    def _store_lanes(self, place: Lanes, value: Value, node: AstNode) -> None:
        base, vector, lanes = place
        if lanes is None:
            if type(base) is VariableRef:
                self.store(base, None, vector, node)
            others = self._unknowns.maybe(node, _WHICH_LANES)
            self.touch(base, WRITE, vector.size, node, others, kind=vector)
            return
        values = value if type(value) is tuple else [value] * len(lanes)
        for lane, each in zip(lanes, values):
            self.store(self.member(base, vector, lane, node), each, vector.element, node)
