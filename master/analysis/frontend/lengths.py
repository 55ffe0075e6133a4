"""Estimates from its code how long a work-item runs, and whether all run equally long.

This only steers the choice of devices until a launch has been timed, so it may be wrong.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from .syntax import CAST, LOOPS, AstNode
from .tree import Tree

# For a loop whose turns cannot be counted. One within another such is seldom as long.
_UNKNOWN_TURNS, _UNKNOWN_INNER_TURNS = 100, 2
_BUILT_IN_NODES, _MOST_CALLS = 8, 4
_TRANSPARENT = CAST, "CSTYLE_CAST_EXPR", "PAREN_EXPR"


class _Count(NamedTuple):
    """A number, times the values of some of the kernel's parameters."""

    factor: float = 1
    parameters: tuple[int, ...] = ()

    def times(self, other: _Count) -> _Count:
        return _Count(self.factor * other.factor, self.parameters + other.parameters)


class Length(NamedTuple):
    """How many nodes of the syntax tree a work-item runs."""

    counts: tuple[_Count, ...] = ()
    is_even: bool = False  # every loop has the same number of turns in every work-item

    def nodes(self, values: Mapping[int, float]) -> float:
        """Takes the integer arguments, by their numbers."""
        return sum(
            factor * math.prod(max(values.get(each, 1), 1) for each in parameters)
            for factor, parameters in self.counts
        )


def length_of(tree: Tree, kernel: AstNode) -> Length:
    """Follows only the first few calls of each function, so that this stays cheap."""
    totals: defaultdict[tuple[int, ...], float] = defaultdict(float)
    given = {each.declaration: _Count(1, (n,)) for n, each in enumerate(kernel.parameters)}
    # Each has how often it runs, what is known of its variables, and the turns of an unknown loop.
    pending, is_even, calls = [(kernel, _Count(), given, _UNKNOWN_TURNS)], True, Counter[AstNode]()
    while pending:
        node, count, known, unknown = pending.pop()
        totals[count.parameters] += count.factor
        if node.kind in LOOPS and (turns := _turns(tree, node, known)):
            count = count.times(turns)
            is_even &= not any(e.kind in ("BREAK_STMT", "RETURN_STMT") for e in node.walk())
        elif node.kind in LOOPS:
            count, unknown, is_even = count.times(_Count(unknown)), _UNKNOWN_INNER_TURNS, False
        elif node.kind == "CALL_EXPR" and (callee := node.callee):
            function = tree.definition(callee.referent)
            if function and calls[function] < _MOST_CALLS:
                calls[function] += 1
                pairs = zip(function.parameters, node.operands[1:])
                passed = {p.declaration: v for p, each in pairs if (v := _value(each, known))}
                pending.append((function, count, passed, unknown))
            else:
                totals[count.parameters] += _BUILT_IN_NODES * count.factor
        pending += ((each, count, known, unknown) for each in node.operands)
    return Length(tuple(_Count(factor, names) for names, factor in totals.items()), is_even)


def _turns(tree: Tree, loop: AstNode, known: Mapping[int, _Count]) -> _Count | None:
    """Counts the turns of `for (i = start; i < limit; i++)`, and of `do ... while (0)`."""
    if loop.kind == "DO_STMT":
        return _Count() if loop.operands[1].constant == 0 else None
    start, test, step, _ = (loop.kind == "FOR_STMT" and tree.loop_parts(loop)) or [None] * 4
    if not (start and test and step and test.op in ("<", "<=") and step.op in ("x++", "++x")):
        return None
    while start.kind in ("DECL_STMT", "VAR_DECL") and start.operands:
        start = start.operands[0]
    first = _value(start.operands[1] if start.op == "=" else start, known)
    if not (first and (limit := _value(test.operands[1], known))):
        return None
    if first.parameters != limit.parameters:
        return limit
    return _Count(max(limit.factor - first.factor, 1), limit.parameters)


def _value(node: AstNode, known: Mapping[int, _Count]) -> _Count | None:
    """Approximates an integer that is the same in every work-item. Returns None for any other."""
    if not node.type.is_integer or not node.is_pure:
        return None
    if node.kind in _TRANSPARENT:
        return _value(node.operands[-1], known)
    if node.declaration in known:
        return known[node.declaration]
    if node.constant is not None:
        return _Count(node.constant)
    operands = [value for each in node.operands if (value := _value(each, known))]
    if node.op not in ("+", "-", "*") or len(operands) < len(node.operands):
        return None
    if len(operands) == 1:
        return operands[0].times(_Count(-1 if node.op == "-" else 1))
    return (
        operands[0].times(operands[1]) if node.op == "*" else max(operands, key=lambda e: e[::-1])
    )
