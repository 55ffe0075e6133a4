"""Runs simple code on symbols, to show what a loop of atomic exchanges does.

A value is a nested tuple that stands for its bits, so unions and `as_` casts leave it as it is.
Each exchange either succeeds or must be tried again, and the caller chooses which is the last.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from .syntax import AS_TYPE, CAST, GLOBAL, LOCAL, LOOPS, AstNode, Type
from .tree import Tree

Term = tuple[Any, ...]
ZERO: Term = ("constant", 0)
ONE: Term = ("constant", 1)
SEEN = "seen"  # starts a term for bits that came from the target: (SEEN, turn, node)
EXCHANGES = "atomic_cmpxchg", "atom_cmpxchg", "atomic_xchg", "atom_xchg"
_MOST_STEPS = 2000


class NotSimple(Exception):
    """The code does something that cannot be followed on symbols."""


class SymbolicRun:
    """One run of some statements, in which the `last` attempt is the first that succeeds.

    `target` is the address that is exchanged, if an earlier run has found it.
    """

    def __init__(self, tree: Tree, size: int, last: int, target: Term | None) -> None:
        self._tree, self._size, self._last, self.target = tree, size, last, target
        self.variables: dict[int, Term] = {}
        self.added: Counter[Term] = Counter()  # to the target so far: how many times each number
        self.exchanges: set[AstNode] = set()
        self.loads: set[AstNode] = set()  # of the target
        self.other_loads: set[AstNode] = set()
        self.has_added = self._is_conditional = False
        self.returned: Term | None = None
        # The variables and the sum, each time that an attempt was about to be decided.
        self.states: list[tuple[dict[int, Term], dict[Term, int]]] = []
        self._equal: dict[frozenset[Term], bool] = {}  # as attempts have been decided
        self._taken: set[Term] = set()  # what an unconditional exchange has returned
        self._steps = self._stores = 0

    def execute(self, node: AstNode) -> str | None:
        """Runs a statement. Returns the kind of the jump that leaves it, if one does."""
        kind, operands = node.kind, node.operands
        if kind in ("COMPOUND_STMT", "DECL_STMT"):
            return next(filter(None, map(self.execute, operands)), None)
        if kind == "VAR_DECL":
            value = self.value(operands[0]) if operands else ("unset", node)
            self._store(("private", node.declaration, node.type.size), value, node.type)
        elif kind == "IF_STMT":
            branch = operands[1:2] if self._holds(operands[0]) else operands[2:]
            return self.execute(branch[0]) if branch else None
        elif kind in LOOPS:
            return self._loop(node)
        elif kind in ("BREAK_STMT", "CONTINUE_STMT", "RETURN_STMT"):
            self.returned = self.value(operands[0]) if operands else None
            return kind
        elif kind != "NULL_STMT" and not kind.endswith("_DECL"):  # the latter is of a type
            self.value(node)
        return None

    def value(self, node: AstNode) -> Term:
        kind, operands, op = node.kind, node.operands, node.op
        self._spend()
        if node.is_literal and node.constant is not None:
            label = "constant" if node.type.is_integer else "real"
            return ZERO if node.constant == 0 else (label, node.constant)
        if kind in ("PAREN_EXPR", AS_TYPE):
            return self.value(operands[-1])
        if kind in (CAST, "CSTYLE_CAST_EXPR"):
            return self._converted(self.value(operands[-1]), operands[-1].type, node.type)
        if kind == "CALL_EXPR":
            return self._call(node)
        if kind == "INIT_LIST_EXPR" and node.type.is_union and len(operands) == 1:
            given = operands[0] if operands[0].type.size else operands[0].operands[-1]
            if given.type.size == node.type.size:
                return self.value(given)
        if op == "&" and len(operands) == 1:
            return self._address(operands[0])
        if _is_place(node):
            return self._load(self._address(node), node)
        if op == "=" or kind == "COMPOUND_ASSIGNMENT_OPERATOR":
            return self._assign(node)
        if op == ",":
            return [self.value(each) for each in operands][-1]
        if op == "!":
            return self._truth(self._compared(self.value(operands[0]), ZERO, operands[0].type))
        _check_order(operands)
        if op and len(operands) == 2 and op not in ("&&", "||"):
            a, b = map(self.value, operands)
            return self._operate(op, a, b, operands[0].type, node)
        if not node.is_pure or "_STMT" in kind:
            raise NotSimple
        return (kind, op, node.accessor, node.type.name, *map(self.value, operands))

    def _spend(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise NotSimple

    def _loop(self, node: AstNode) -> str | None:
        start = step = None
        if node.kind == "FOR_STMT":
            start, test, step, body = self._tree.loop_parts(node) or (None,) * 4
        else:
            test, body = node.operands[:: -1 if node.kind == "DO_STMT" else 1]
        if not body:
            raise NotSimple
        if start:
            self.execute(start)
        is_tested = node.kind != "DO_STMT"
        while not (is_tested and test) or self._holds(test):
            self._spend()
            if (jump := self.execute(body)) in ("BREAK_STMT", "RETURN_STMT"):
                return jump if jump == "RETURN_STMT" else None
            if step:
                self.value(step)
            is_tested = True
        return None

    def _holds(self, test: AstNode) -> bool:
        if (is_zero := self._compared(self.value(test), ZERO, test.type)) is None:
            raise NotSimple
        return not is_zero

    def _truth(self, holds: bool | None) -> Term:
        if holds is None:
            raise NotSimple
        return ONE if holds else ZERO

    def _compared(self, a: Term, b: Term, kind: Type) -> bool | None:
        """Whether two values are equal, if that is known or an attempt decides it."""
        pair = frozenset([a, b])
        if ZERO in pair and (taken := pair & self._taken):
            self._taken -= taken
            if is_zero := self._decide():
                del self.added[next(iter(taken))]
            self._equal[pair] = is_zero
        if ZERO in pair and a[0] == b[0]:
            return a == b
        # As floating-point numbers, equal bits may differ and other bits may be equal.
        if kind.is_integer or (ZERO in pair and self.target and not self._is_conditional):
            return True if a == b else self._equal.get(pair)
        return None

    def _decide(self) -> bool:
        """Whether this attempt succeeds."""
        added = {term: count for term, count in self.added.items() if count}
        self.states.append((dict(self.variables), added))
        if len(self.states) > self._last:
            raise NotSimple
        return len(self.states) == self._last

    def _operate(self, op: str, a: Term, b: Term, kind: Type, node: AstNode) -> Term:
        if op in ("==", "!=") and (is_equal := self._compared(a, b, kind)) is not None:
            return self._truth(is_equal == (op == "=="))
        if op in ("+", "-") and kind.kind == "float" and kind.size >= self._size:
            return op, a, b
        if op == "+" and node.type.pointee:
            return ("element", *((a, b) if kind.pointee else (b, a)), node.type.pointee.size)
        return "operation", op, kind.name, a, b

    def _converted(self, value: Term, source: Type, target: Type) -> Term:
        if target.kind == "bool" and source.kind != "bool":
            is_zero = self._compared(value, ZERO, source)
            return ("bool", value) if is_zero is None else self._truth(not is_zero)
        sizes = source.size, target.size
        is_same = source.kind == target.kind and (
            sizes[0] == sizes[1] or (target.kind == "float" and min(sizes) >= self._size)
        )
        is_flag = value == ZERO or (value == ONE and source.is_integer and target.is_integer)
        if is_same or is_flag or (source.pointee and target.pointee):
            return value
        return "converted", source.name, target.name, value

    def _assign(self, node: AstNode) -> Term:
        place, given = node.operands
        address, value = self._address(place), self.value(given)
        if node.op != "=":
            _check_order(node.operands)
            value = self._operate(node.op[:-1], self._load(address, place), value, place.type, node)
        self._store(address, value, place.type)
        return value

    def _address(self, node: AstNode) -> Term:
        kind, operands = node.kind, node.operands
        if kind == "PAREN_EXPR":
            return self._address(operands[0])
        if kind == "DECL_REF_EXPR":
            return "private", node.declaration, 0 if node.type.kind == "array" else node.type.size
        if kind == "UNARY_OPERATOR" and node.op == "*":
            return self.value(operands[0])
        if kind == "ARRAY_SUBSCRIPT_EXPR" and operands[0].type.pointee and node.is_pure:
            base, index = map(self.value, operands)
            return base if index == ZERO else ("element", base, index, node.type.size)
        if kind != "MEMBER_REF_EXPR":
            raise NotSimple
        holder = operands[0].type.pointee or operands[0].type
        base = self.value(operands[0]) if operands[0].type.pointee else self._address(operands[0])
        return base if holder.is_union else ("member", base, holder.name, node.name)

    def _load(self, address: Term, node: AstNode) -> Term:
        size = node.type.size
        if address[0] == "private" and address[2] == size:
            return self.variables.get(address[1], ("variable", address[1]))
        if address == self.target and size == self._size:
            self.loads.add(node)
            return SEEN, len(self.states), node
        if node.type.kind == "array":
            return address
        if any(part[0] == SEEN for part in parts_of(address)):
            raise NotSimple
        self.other_loads.add(node)
        # A pointer may lead to any variable that has been stored to since.
        held = () if node.type.space == GLOBAL else (self._stores, *self._held_in(address))
        return "loaded", address, size, *held

    def _held_in(self, address: Term) -> list[Term]:
        """Lists what a part of a variable may be made from."""
        while address[0] in ("element", "member"):
            address = address[1]
        is_stored = address[0] == "private" and address[1] in self.variables
        return [self.variables[address[1]]] if is_stored else []

    def _store(self, address: Term, value: Term, kind: Type) -> None:
        if address[0] != "private" or address[2] != kind.size or kind.kind == "array":
            raise NotSimple
        if kind.space in (GLOBAL, LOCAL):
            raise NotSimple
        self.variables[address[1]] = value
        self._stores += not self.exchanges

    def _call(self, node: AstNode) -> Term:
        named, operands = node.callee, node.operands[1:]
        if not named or self._tree.definition(named.referent):
            raise NotSimple
        _check_order(operands)
        name, values = named.name, list(map(self.value, operands))
        if name in EXCHANGES and operands[0].type.points_to_global:
            return self._exchange(node, *values)
        if any(each.type.pointee for each in operands):
            raise NotSimple
        if name in ("mad", "fma") and node.type.kind == "float" and node.type.size == self._size:
            return "+", ("operation", "*", node.type.name, *values[:2]), values[2]
        return "call", name, node.type.name, *values

    def _exchange(self, node: AstNode, address: Term, *values: Term) -> Term:
        self.target = self.target or address
        is_conditional = len(values) == 2
        if address != self.target or node.type.size != self._size:
            raise NotSimple
        if self.exchanges and is_conditional != self._is_conditional:
            raise NotSimple
        self.exchanges.add(node)
        self._is_conditional = is_conditional
        found: Term = SEEN, len(self.states) + 1, node
        self.has_added |= values[-1][0] in ("+", "-")
        # One that tries again with an old guess is waiting for a value, as a lock does.
        if is_conditional and self.states and values[0][:2] != (SEEN, len(self.states)):
            raise NotSimple
        if not is_conditional:
            self._taken.add(found)
        elif self._decide():
            found = values[0]
        else:
            self._equal[frozenset([found, values[0]])] = False
            return found
        self._add(("-", values[-1], found), 1)
        return found

    def _add(self, term: Term, sign: int) -> None:
        if term[0] in ("+", "-"):
            self._add(term[1], sign)
            self._add(term[2], sign if term[0] == "+" else -sign)
        elif term[0] not in (SEEN, "loaded") and self.added[term] * sign < 0:
            raise NotSimple  # adding a number and taking it away again rounds the sum
        elif term != ZERO:
            self.added[term] += sign


def parts_of(value: Any) -> Iterator[Term]:
    """Yields every term within a term, or within a tuple of them."""
    if type(value) is tuple:
        if value and type(value[0]) is str:
            yield value
        for each in value:
            yield from parts_of(each)


def _is_place(node: AstNode) -> bool:
    is_pointed_to = node.kind == "UNARY_OPERATOR" and node.op == "*"
    return is_pointed_to or node.kind in (
        "DECL_REF_EXPR",
        "ARRAY_SUBSCRIPT_EXPR",
        "MEMBER_REF_EXPR",
    )


def _check_order(operands: list[AstNode]) -> None:
    """Refuses operands of which one assigns a variable that another names, or two exchange."""
    named = [{e.declaration for e in each.walk() if e.declaration} for each in operands]
    exchanging = 0
    for number, operand in enumerate(operands if len(operands) > 1 else ()):
        nodes = list(operand.walk())
        exchanging += any(each.kind == "CALL_EXPR" and each.name in EXCHANGES for each in nodes)
        places = (each.operands[0] for each in nodes if each.assigns)
        changed = {each.declaration for place in places for each in place.walk()}
        if exchanging > 1 or any(changed & each for each in named[:number] + named[number + 1 :]):
            raise NotSimple
