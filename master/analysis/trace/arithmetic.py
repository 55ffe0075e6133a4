"""Applies C's conversions and operators to values."""

from __future__ import annotations

from collections.abc import Callable

from ..frontend.syntax import AstNode, Type
from ..solve import logic, terms
from ..solve.logic import truth
from ..solve.terms import ONE, TRUE, ZERO, Sum, divide, maximum, modulo, number, select
from ..steps import spend
from . import reals
from .machine import Machine
from .reals import UNIT, Real
from .storage import Storage
from .unknowns import FROM_MEMORY, FROM_REAL
from .values import ELSEWHERE, NOWHERE, NULL, Pointer, Value, VariableRef, fitted

COMPARISONS: dict[str, Callable[[Sum], Sum]] = {  # of the left operand less the right
    "<": lambda d: ~d,
    ">": lambda d: d - 1,
    "<=": lambda d: -d,
    ">=": lambda d: d,
    "==": lambda d: ~logic.nonzero(d),
    "!=": logic.nonzero,
}
_AS_NUMBER = "a pointer is turned into a number"
_BY_ADDRESS = "pointers are compared by their addresses"
_BY_REALS = "a condition is on floating-point values"


class Arithmetic:
    def __init__(self, machine: Machine, storage: Storage) -> None:
        self._machine, self._storage, self._unknowns = machine, storage, machine.unknowns

    def by_lane(
        self,
        operate: Callable[..., Value],
        result: Type,
        node: AstNode,
        *operands: tuple[Value, Type],
    ) -> Value:
        """Calls `operate` with the result's scalar type, and each operand's value and type."""
        if not self._machine.follows(result):
            return None
        if result.kind != "vector":
            return operate(result, *(each for operand in operands for each in operand))
        columns = []
        for value, kind in operands:
            columns.append(self.lanes_of(value, kind, node) * (result.count // (kind.count or 1)))
            columns.append([kind.element or kind] * result.count)
        spend(2 * result.count)
        return tuple([operate(result.element, *row) for row in zip(*columns)])

    def lanes_of(self, value: Value, kind: Type, node: AstNode) -> list[Value]:
        """Lists a vector's components. A scalar is its own only one."""
        if kind.kind != "vector":
            return [value]
        lanes = value or [None] * kind.count
        return [self._unknowns.simple(each, kind.element, node) for each in lanes]

    def condition(self, value: Value, node: AstNode) -> Sum:
        """Gives the condition under which C takes the value to be true."""
        if type(value) is Sum:
            return logic.nonzero(value)
        if type(value) is Pointer and ELSEWHERE not in value.targets:
            return logic.nonzero(value.which - NOWHERE)
        return TRUE if type(value) is VariableRef else self._unknowns.maybe(node, _BY_REALS)

    def converted(self, value: Value, source: Type, target: Type, node: AstNode) -> Value:
        """Converts a value from one type to another, as a cast does."""
        if source is target or target.is_sampler:
            return value
        if target.pointee:
            if type(value) is Sum:
                return NULL if value is ZERO else None
            held = type(value) is VariableRef and self._storage.type_at(value)
            if held and not held.is_like(target.pointee):
                self._machine.escape(value, node)
                return None
            return value if source.pointee else None
        if target.kind == "struct":
            if source.kind == "struct" and not target.is_union:
                return value
            self._machine.escape(value, node, "a pointer is put in a union")
            return None
        if source.kind == target.kind == "vector" and not (
            source.count == target.count and source.element.kind == target.element.kind
        ):
            return None  # the same bits, as another type
        if source.pointee and target.kind != "bool":
            if target.size:
                self._machine.escape(value, node, _AS_NUMBER)
            return self._unknowns.any(target, node, _AS_NUMBER)
        operand = value, source
        return self.by_lane(lambda to, v, _: self.scalar(v, to, node), target, node, operand)

    def scalar(self, value: Value, target: Type, node: AstNode) -> Value:
        """Converts one number to another type."""
        if target.kind == "bool":
            return truth(self.condition(value, node))
        if target.kind == "float":
            if type(value) is Real:  # it may be narrowed from double
                return value if not value.error else reals.operate("+", value, Real(ZERO, 0))
            return reals.of_integer(value) if type(value) is Sum else None
        if type(value) is Real:
            return self._in_range(self.rounded(value, "trunc", node), target, node)
        if type(value) is Sum:
            return terms.wrapped(value, *target.bounds)
        return self._unknowns.any(target, node, FROM_REAL)

    def _in_range(self, value: Sum, target: Type, node: AstNode) -> Sum:
        """Fits a rounded real into an integer type. Out of its range, the result is unknown."""
        low, high = target.bounds
        if (fits := logic.both(value - low, -value + high)).low >= 0:
            return value
        clamped = terms.minimum(maximum(value, number(low)), number(high))
        return select(fits, clamped, self._unknowns.any(target, node, FROM_REAL))

    def rounded(self, value: Real, mode: str, node: AstNode) -> Sum:
        """Rounds to an integer. `mode` is "floor", "trunc", or anything else for either side."""
        scaled, error = value
        if not error and not scaled.step % UNIT and not scaled.constant % UNIT:
            return divide(scaled, number(UNIT))
        is_floor = mode == "floor" or (mode == "trunc" and scaled.low - error > -UNIT)
        slack = self._unknowns.within(0, 2 * error // UNIT + 2 - is_floor, node, FROM_REAL)
        integer = divide(scaled - error, number(UNIT)) + slack
        return maximum(integer, ZERO) if is_floor and mode == "trunc" else integer

    def binary(
        self, op: str, a: Value, left: Type, b: Value, right: Type, result: Type, node: AstNode
    ) -> Value:
        """Applies a binary operator to pointers, numbers or vectors."""
        if left.pointee and right.pointee:
            return self._relate(op, a, b, left.pointee.size or 1, result, node)
        if left.pointee or right.pointee:
            if op in COMPARISONS:  # with a number
                self._machine.escape((a, b), node, _AS_NUMBER)
                return self._unknowns.any(result, node, _AS_NUMBER)
            pointer, kind, count = (a, left, b) if left.pointee else (b, right, a)
            count = count if op == "+" else -count
            return self._storage.moved(pointer, count, kind.pointee.size or 1, node)
        yes = -1 if result.kind == "vector" else 1

        def operate(to: Type, a: Value, _: Type, b: Value, __: Type) -> Value:
            if op in ("&&", "||"):
                combine = logic.both if op == "&&" else logic.either
                return truth(combine(self.condition(a, node), self.condition(b, node))) * yes
            if type(a) is Sum and type(b) is Sum:
                if op in COMPARISONS:
                    return truth(COMPARISONS[op](a - b)) * yes
                return self._unknowns.simple(self.integers(op, a, b, to, node), to, node)
            if op in COMPARISONS:
                return truth(self._unknowns.maybe(node, _BY_REALS)) * yes
            if type(a) is Real and type(b) is Real:
                return reals.operate(op, a, b)
            return self._unknowns.any(to, node, FROM_MEMORY)

        return self.by_lane(operate, result, node, (a, left), (b, right))

    def integers(self, op: str, a: Sum, b: Sum, result: Type, node: AstNode) -> Sum:
        """Applies an arithmetic or bit operator to two integers."""
        if op in ("+", "-", "*"):
            return fitted(a * b if op == "*" else a + b if op == "+" else a - b, result)
        if op in ("<<", ">>"):
            power = terms.power_of_two(modulo(b, number(8 * result.size)))
            return terms.wrapped(a * power, *result.bounds) if op == "<<" else divide(a, power)
        if op in ("&", "|", "^"):
            return terms.wrapped(logic.bitwise(op, a, b), *result.bounds)
        by, operate = maximum(maximum(b, -b), ONE), divide if op == "/" else modulo
        value = operate(a, by) if a.low >= 0 else select(a, operate(a, by), -operate(-a, by))
        value = fitted(select(b, value, -value), result) if op == "/" else value
        if b.low <= 0 <= b.high:
            anything = self._unknowns.any(result, node, "a divisor may be zero")
            value = select(logic.nonzero(b), value, anything)
        return value

    def _relate(self, op: str, a: Value, b: Value, size: int, result: Type, node: AstNode) -> Value:
        """Compares or subtracts pointers. A split changes the buffers' addresses."""
        if NULL in (a, b) and op in ("==", "!="):
            is_set = self.condition(b if a == NULL else a, node)
            return truth(is_set if op == "!=" else ~is_set)
        is_in_one = type(a) is type(b) is Pointer and a.which is b.which and min(a.targets) >= 0
        # A buffer's start lies outside a piece's part of it, and so may wrap in 32 bits.
        if is_in_one and (op in ("-", "==", "!=") or self._machine.tree.address_bits == 64):
            distance = a.offset - b.offset
            if op == "-":
                return self.integers("/", distance, number(size), result, node)
            return truth(COMPARISONS[op](distance))
        self._machine.escape(tuple(e for e in (a, b) if type(e) is Pointer), node, _BY_ADDRESS)
        if op == "-":
            return self._unknowns.any(result, node, _BY_ADDRESS)
        return truth(self._unknowns.maybe(node, _BY_ADDRESS))
