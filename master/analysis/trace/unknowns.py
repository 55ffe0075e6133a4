"""Makes variables for the values that the tracer cannot know, each with the reason why."""

from __future__ import annotations

from ..frontend.syntax import AstNode, Type
from ..solve.terms import Sum, variable
from .values import Value

FROM_MEMORY = "a value is read from memory"
FROM_REAL = "an integer is made from a floating-point value"
UNORDERED = "the compiler chooses the order in which a variable is used and changed"
_INTRICATE = "a value is too intricate to follow"
_DEEPEST, _MOST_TERMS = 14, 24
_DEEPEST_SOLVED = 48  # the solver recurses into terms


class Unknowns:
    def __init__(self) -> None:
        self.count = 0  # they are named by their numbers

    def fresh(self, low: int, high: int, doubt: str | None) -> Sum:
        """Makes a variable. Without a `doubt` it takes every value, as a loop's turn does."""
        self.count += 1
        return variable(self.count, low, high, doubt)

    def within(self, low: int, high: int, node: AstNode, why: str) -> Sum:
        """Makes an integer of which only the bounds are known."""
        return self.fresh(low, high, f"{node.place}: {why}")

    def maybe(self, node: AstNode, why: str) -> Sum:
        """Makes a condition that is not known."""
        return self.within(-1, 0, node, why)

    def any(self, kind: Type, node: AstNode, why: str) -> Value:
        """Makes any value of that type. Only integers need a variable."""
        return self.within(*kind.bounds, node, why) if kind.is_integer else None

    def simple(self, value: Value, kind: Type, node: AstNode, why: str = FROM_MEMORY) -> Value:
        """Replaces an integer with a variable if it has no formula, or too long a one."""
        if type(value) is Sum and (value.depth > _DEEPEST or _width(value) > _MOST_TERMS):
            why = value.doubt or f"{node.place}: {_INTRICATE}"
            return self.fresh(value.low, value.high, why)
        return self.any(kind, node, why) if value is None else value

    def shallow(self, value: Sum, node: AstNode) -> Sum:
        """Replaces a term with a variable if it is nested too deeply for the solver."""
        is_shallow = value.depth <= _DEEPEST_SOLVED
        return value if is_shallow else self.within(value.low, value.high, node, _INTRICATE)


def _width(value: Sum) -> int:
    """Counts a value's terms, or those in one of its atoms if they are more."""
    inner = (len(each.terms) for atom, _ in value.terms for each in atom.operands)
    return max(len(value.terms), *inner, 0)
