"""Evaluates expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ..frontend.libclang import kind_of
from ..frontend.syntax import AS_TYPE, CAST, COMPONENT, CONSTANT, INT, UNEXPOSED, AstNode, Type
from ..frontend.walk import GLOBAL_VARIABLE
from ..solve.logic import both, either, truth
from ..solve.terms import ONE, ZERO, Sum, number, select, wrapped
from . import reals
from .arithmetic import Arithmetic
from .effort import Effort
from .machine import Machine
from .order import Order
from .reals import Real
from .storage import Storage
from .values import NULL, Lanes, Pointer, Unsupported, Value, VariableRef, zeros

_PLACES = "DECL_REF_EXPR", "ARRAY_SUBSCRIPT_EXPR", "MEMBER_REF_EXPR", COMPONENT
_IN_A_LIST = "a pointer is put in a list"
_CASTS = CAST, "CSTYLE_CAST_EXPR"


class Expressions:
    """Evaluates expressions. `run` runs the statements within one: a call, or `({ ... })`."""

    def __init__(
        self,
        machine: Machine,
        storage: Storage,
        arithmetic: Arithmetic,
        effort: Effort,
        run: Callable[[AstNode], Value],
    ) -> None:
        self._machine, self._unknowns, self._effects = machine, machine.unknowns, machine.effects
        self._storage, self._arithmetic, self._effort = storage, arithmetic, effort
        self._order, self._run = Order(machine, storage), run

    def value(self, node: AstNode) -> Value:
        return self._effort.descend(self._value, node)

    def values(self, operands: Sequence[AstNode], node: AstNode) -> list[Value]:
        """Evaluates operands whose order is left to the compiler."""
        parts = [partial(self.value, each) for each in operands]
        return self._order.in_any_order(node, operands, parts)

    def perhaps(self, evaluate: Callable[[], Value], node: AstNode) -> Value:
        """Evaluates an operand that the compiler may leave out."""
        condition = self._unknowns.maybe(node, "an operand may not be evaluated")
        return self._either_way(condition, evaluate, lambda: None, node)[0]

    def _value(self, node: AstNode) -> Value:
        kind, operands = node.kind, node.operands
        if (node.type.pointee or node.type).is_foreign:
            raise Unsupported(node, "a type is not one of OpenCL C's")
        if kind in _CASTS:
            return self._cast(node, operands[-1])
        if node.is_literal:
            return self._literal(node)
        if kind in _PLACES or (kind == "UNARY_OPERATOR" and node.op == "*"):
            return self._contents(self.place(node), node)
        if kind == "PAREN_EXPR":
            return self.value(operands[0])
        if kind in ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR"):
            return self._binary(node)
        if kind == "UNARY_OPERATOR":
            return self._unary(node)
        if kind in ("CALL_EXPR", "StmtExpr"):
            return self._run(node)
        if kind == "CONDITIONAL_OPERATOR":
            return self._conditional(node)
        if kind in ("COMPOUND_LITERAL_EXPR", "INIT_LIST_EXPR"):
            if node.type.kind == "array":
                return self._contents(self.place(node), node)
            return self.initial(node if kind == "INIT_LIST_EXPR" else operands[-1], node.type)
        if kind == AS_TYPE:
            return self._reinterpreted(node, operands[-1])
        if kind == "STRING_LITERAL":
            return None
        if node.is_pure and node.type.is_integer and node.constant is not None:  # as `offsetof`
            return self._literal(node)
        raise Unsupported(node, "an expression is of a kind that is not followed")

    def test(self, node: AstNode) -> Sum:
        """Evaluates an expression as a condition."""
        return self._arithmetic.condition(self.value(node), node)

    def place(self, node: AstNode) -> Value:
        """Finds where an expression's value is: a pointer, an address or `Lanes`."""
        kind, operands = node.kind, node.operands
        if kind == "DECL_REF_EXPR":
            return self._variable(node)
        if kind == "PAREN_EXPR" or node.op == "extension":
            return self.place(operands[0])
        if kind == "UNARY_OPERATOR" and node.op == "*":
            return self.value(operands[0])
        if kind == "ARRAY_SUBSCRIPT_EXPR":
            base, index = operands
            if base.type.kind == "vector":
                parts = partial(self.place, base), partial(self.value, index)
                place, lane = self._order.in_any_order(node, operands, parts)
                return self._lanes(place, base.type, [lane], base)
            return self._operate("+", node)
        if kind in (COMPONENT, "MEMBER_REF_EXPR"):
            base = operands[0]
            holder = base.type.pointee or base.type
            place = self.value(base) if base.type.pointee else self.place(base)
            if kind == COMPONENT:
                lanes = self._machine.tree.lanes(node, holder.count)
                return self._lanes(place, holder, lanes, base)
            if (field := holder.field_number(node.name)) is None:
                if type(place) is Pointer and len(offsets := holder.offsets_of(node.name)) == 1:
                    return self._storage.moved(place, number(*offsets), 1, node)
                self._machine.escape(place, node, "a struct has members with no name")
                return None
            return self._storage.member(place, holder, number(field), node)
        is_literal = kind == "COMPOUND_LITERAL_EXPR"
        value = self.initial(operands[-1], node.type) if is_literal else self.value(node)
        return self._storage.declare(id(node), node.type, value, node)

    def initial(self, node: AstNode | None, kind: Type) -> Value:
        """Evaluates the initializer, if there is one, of a variable of that type."""
        if node is None:
            return NULL if kind.kind == "pointer" else None
        if node.kind == UNEXPOSED and not node.type.size:  # has a designator
            self._machine.escape(self.initial(node.operands[-1], Type()), node, _IN_A_LIST)
            return None
        if node.kind != "INIT_LIST_EXPR":
            value = self.value(node)
            if kind.kind in ("array", "other"):
                return value if kind.kind == "other" else None
            return self._arithmetic.converted(value, node.type, kind, node)
        items, members = node.operands, kind.members
        if kind.kind == "vector" and all(each.type.size for each in items):
            lanes = [
                self._arithmetic.converted(lane, each.type.element or each.type, kind.element, node)
                for each, value in zip(items, self.values(items, node))
                for lane in self._arithmetic.lanes_of(value, each.type, node)
            ]
            return tuple(lanes) if len(lanes) == kind.count else None
        if self._machine.follows(kind) and _matches(items, members):
            parts = [partial(self.initial, *pair) for pair in zip(items, members)]
            given = self._order.in_any_order(node, items, parts)
            return (*given, *map(zeros, members[len(given) :]))

        def unmatched(item: AstNode) -> None:
            """Evaluates an item that may be left out: one too many, or one that is overridden."""
            evaluate = partial(self.initial, item, Type())
            value = evaluate() if item.is_pure else self.perhaps(evaluate, item)
            self._machine.escape(value, item, _IN_A_LIST)

        self._order.in_any_order(node, items, [partial(unmatched, each) for each in items])
        return None

    def _cast(self, node: AstNode, operand: AstNode) -> Value:
        value = self._arithmetic.converted(self.value(operand), operand.type, node.type, node)
        is_splat = node.parent.kind in _CASTS and node.parent.type.kind == "vector"
        if is_splat and operand.type.kind == "bool" and type(value) is Sum:
            # The standard asks for all bits set, but compilers do that only in some places.
            sign = self._unknowns.maybe(node, "`true` may become 1 or -1 in a vector")
            return wrapped(select(sign, value, -value), *node.type.bounds)
        return value

    def _literal(self, node: AstNode) -> Value:
        if node.type.is_integer and type(node.constant) is int:
            return wrapped(number(node.constant), *node.type.bounds)
        if self._machine.with_reals and node.type.kind == "float" and node.constant is not None:
            return reals.of_constant(node.constant)
        return self._unknowns.any(node.type, node, "a constant is not known")

    def _variable(self, node: AstNode) -> Value:
        name = node.declaration
        if name not in self._storage.types and (
            node.type.space == CONSTANT or node.type.is_sampler
        ):
            is_small = self._machine.follows(node.type)  # a long table is slow to convert
            definition = self._machine.tree.definition(node.referent) if is_small else None
            if definition and definition.operands and self._machine.follows(definition.type):
                self._storage.define_constant(name, definition.type, None)  # it may name itself
                value = self.initial(definition.operands[0], definition.type)
                self._storage.define_constant(name, definition.type, value)
        if kind_of(node.referent) == "FUNCTION_DECL":
            raise Unsupported(node, "a function is used as a value")
        if node.type.may_be_global and kind_of(node.referent) == "VAR_DECL":
            self._effects.signal(GLOBAL_VARIABLE, node)
        return VariableRef(name) if name in self._storage.types else None

    def _contents(self, place: Value, node: AstNode) -> Value:
        # The type of `int x[]` as a parameter is an array's, though the variable is a pointer.
        kind = self._storage.type_at(place) if type(place) is VariableRef else node.type
        if kind.kind == "array":
            return self._storage.member(place, kind, ZERO, node)
        return self._storage.load(place, node.type, node)

    def _lanes(self, place: Value, vector: Type, lanes: list[Sum] | None, base: AstNode) -> Lanes:
        if type(place) is not Lanes:
            return Lanes(place, vector, lanes)
        if not (lanes and place.lanes):
            return place._replace(lanes=None)
        picked = [self._storage.picked(tuple(place.lanes), lane, base) for lane in lanes]
        return place._replace(lanes=None if None in picked else picked)

    def _binary(self, node: AstNode) -> Value:
        op, (left, right) = node.op, node.operands
        if op == ",":
            self.value(left)
            return self.value(right)
        if op == "=":
            first_use = len(self._machine.uses)
            parts = partial(self.place, left), partial(self.value, right)
            place, value = self._order.in_any_order(node, node.operands, parts)
            return self._assign(place, value, right.type, first_use, node)
        if node.kind == "COMPOUND_ASSIGNMENT_OPERATOR":
            return self._update(op[:-1], partial(self.value, right), right.type, node)[1]
        if op in ("&&", "||") and node.type.kind != "vector":
            first = self.test(left)
            goes_on = first if op == "&&" else ~first
            second, _ = self._either_way(goes_on, lambda: self.test(right), lambda: None, node)
            combined = (both if op == "&&" else either)(first, second or first)
            return truth(self._unknowns.shallow(combined, node))
        return self._operate(op, node)

    def _operate(self, op: str, node: AstNode) -> Value:
        (a, b), (left, right) = self.values(node.operands, node), node.operands
        return self._arithmetic.binary(op, a, left.type, b, right.type, node.type, node)

    def _update(
        self, op: str, evaluate: Callable[[], Value], right: Type, node: AstNode
    ) -> tuple[Value, Value]:
        """Applies `op` to the node's first operand. Returns its value before and after."""
        target, first_use = node.operands[0], len(self._machine.uses)
        kind = target.type

        def fetch() -> tuple[Value, Value]:
            place = self.place(target)
            return place, self._storage.load(place, kind, node)

        (place, before), operand = self._order.in_any_order(node, node.operands, (fetch, evaluate))
        working = right  # clang has given it the type in which the operation is done
        if kind.pointee or kind.kind == "vector" or op in ("<<", ">>"):
            working = INT if kind.is_integer and kind.size < INT.size else kind
        widened = self._arithmetic.converted(before, kind, working, node)
        result = self._arithmetic.binary(op, widened, working, operand, right, working, node)
        return before, self._assign(place, result, working, first_use, node)

    def _assign(self, place: Value, value: Value, source: Type, first: int, node: AstNode) -> Value:
        """Stores a value in the node's first operand. Its uses of variables start at `first`."""
        kind = node.operands[0].type
        value = self._arithmetic.converted(value, source, kind, node)
        value = self._order.assignable(place, value, first, node)
        self._storage.store(place, value, kind, node)
        return value

    def _unary(self, node: AstNode) -> Value:
        op, (operand,), kind = node.op, node.operands, node.type
        if op == "&":
            place = self.place(operand)
            if type(place) is Lanes:
                raise Unsupported(node, "the address of a vector's component is taken")
            return place
        if op in ("x++", "x--", "++x", "--x"):
            one = Real(number(reals.UNIT), 0) if (kind.element or kind).kind == "float" else ONE
            right = INT if kind.pointee or kind.size < INT.size else kind.element or kind
            both_values = self._update(op[1], lambda: ONE if kind.pointee else one, right, node)
            return both_values[op[0] != "x"]
        value = self.value(operand)
        if op in ("+", "extension"):
            return value
        if op == "!":
            yes = -1 if kind.kind == "vector" else 1
            return self._arithmetic.by_lane(
                lambda _, each, __: truth(~self._arithmetic.condition(each, node)) * yes,
                *(kind, node, (value, operand.type)),
            )
        if op not in ("-", "~"):
            raise Unsupported(node, "an operator is not followed")

        def negated(to: Type, each: Value, _: Type) -> Value:
            if type(each) is Sum:
                if op == "-":
                    return self._arithmetic.integers("-", ZERO, each, to, node)
                return wrapped(~each, *to.bounds)
            return each and Real(-each.scaled, each.error)

        return self._arithmetic.by_lane(negated, kind, node, (value, operand.type))

    def _conditional(self, node: AstNode) -> Value:
        test, first, second = node.operands
        if test.type.kind == "vector":
            operands = zip(self.values(node.operands, node), (e.type for e in node.operands))

            def choose(_: Type, mask: Sum, *arms: Value) -> Value:
                signed = wrapped(mask, -(half := 1 << 8 * arms[0].size - 1), half - 1)
                return self._machine.chosen(~signed, arms[1], arms[3], node)

            return self._arithmetic.by_lane(choose, node.type, node, *operands)
        condition = self.test(test)

        def arm(operand: AstNode) -> list[Value]:
            return [self._arithmetic.converted(self.value(operand), operand.type, node.type, node)]

        values = self._either_way(condition, partial(arm, first), partial(arm, second), node)
        arms = [each[0] for each in values if each]
        chosen = self._machine.chosen(condition, arms[0], arms[-1], node)
        return self._unknowns.simple(chosen, node.type, node)

    def _either_way(
        self,
        condition: Sum,
        then: Callable[[], Value],
        otherwise: Callable[[], Value],
        node: AstNode,
    ) -> tuple[Value, Value]:
        """Evaluates both arms of a choice. The value of an arm that nobody takes is None."""
        path, other = self._machine.path, self._machine.split(condition, node)
        first = then() if self._machine.is_live else None
        states, second = self._machine.leave(), None
        if other:
            self._machine.resume(other)
            second = otherwise()
        self._machine.join(states, node, path)
        return first, second

    def _reinterpreted(self, node: AstNode, operand: AstNode) -> Value:
        value, source, target = self.value(operand), operand.type, node.type
        self._machine.escape(value, node, "a pointer is turned into a number")
        are_integers = all((each.element or each).kind == "integer" for each in (source, target))
        if are_integers and source.count == target.count and not (source.pointee or target.pointee):
            return self._arithmetic.converted(value, source, target, node)
        return self._unknowns.any(target, node, "a value's bits are read as another type")


def _matches(items: list[AstNode], members: list[Type]) -> bool:
    """Whether a list has one item for each member, with no designators and no braces left out."""
    return len(items) <= len(members) and all(
        item.kind == "INIT_LIST_EXPR"
        or (item.type.size and (not member.members or item.type.is_like(member)))
        for item, member in zip(items, members)
    )
