"""Proves that a loop of atomic exchanges only adds a floating-point number to its target.

OpenCL 1.2 has no such atomic, so programs make one of `atomic_cmpxchg` or `atomic_xchg`. The loop
is run on symbols, with the statements just before it, once for each of a few numbers of attempts.
It is a sum if every run adds the same, the last attempts repeat each other, and nothing that was
read from the target is used outside. It then needs none of the target's old contents.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

from .symbolic import EXCHANGES, SEEN, NotSimple, SymbolicRun, Term, parts_of
from .syntax import LOOPS, AstNode
from .tree import Tree
from .walk import walk_of

_ATTEMPTS = 4  # by the third, nothing is left of the statements before the loop
_MOST_BEFORE = 12
_STRAIGHT = "DECL_STMT", "BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR"


class FloatSums(NamedTuple):
    """The parts of a kernel's floating-point sums."""

    exchanges: set[AstNode]  # the calls, each of which counts as an atomic add
    loads: set[AstNode]  # of a target, whose values serve only as guesses


class _Sum(NamedTuple):
    statements: list[AstNode]
    exchanges: set[AstNode]
    loads: set[AstNode]
    unstable: set[int]  # the variables whose values then depend on other work-items
    inputs: set[int]  # the variables from which its address, its number and its other results come
    returns_unstable: bool


@functools.lru_cache(maxsize=64)
def float_sums(tree: Tree, kernel: AstNode) -> FloatSums:
    found, walk = FloatSums(set(), set()), walk_of(tree, kernel)
    if walk.called.isdisjoint(EXCHANGES):
        return found
    calls = [node for each in walk.functions for node in each.walk() if node.kind == "CALL_EXPR"]
    for function in walk.functions:
        own = (e for e in function.walk() if e.kind == "CALL_EXPR" and e.name in EXCHANGES)
        loops = set(map(_loop_around, own))
        sums = [each for loop in loops if loop and (each := _longest(tree, loop))]
        if sums and _are_contained(sums, function, _is_result_used(tree, function, calls)):
            found.exchanges.update(*(each.exchanges for each in sums))
            found.loads.update(*(each.loads for each in sums))
    return found


def _is_result_used(tree: Tree, function: AstNode, calls: list[AstNode]) -> bool:
    """Looks through wrappers that only return the result in their turn."""
    functions = [function]
    for each in functions:  # grows as it goes
        for call in (call for call in calls if call.name == each.name and tree.is_used(call)):
            if not _is_returned(call):
                return True
            while call.parent:
                call = call.parent
            functions += [call] * (call not in functions)
    return False


def _longest(tree: Tree, loop: AstNode) -> _Sum | None:
    """Proves the sum with as many of the statements before the loop as can be followed."""
    siblings = loop.parent.operands if loop.parent.kind == "COMPOUND_STMT" else [loop]
    end = start = siblings.index(loop)
    while start > max(end - _MOST_BEFORE, 0) and siblings[start - 1].kind in _STRAIGHT:
        start -= 1
    for first in range(start, end + 1):
        with contextlib.suppress(NotSimple, RecursionError):
            return _proved(tree, siblings[first : end + 1])
    return None


def _proved(tree: Tree, statements: list[AstNode]) -> _Sum:
    """Raises NotSimple unless the statements are a sum."""
    exchanges = {e for each in statements for e in each.walk() if e.kind == "CALL_EXPR"}
    exchanges = {each for each in exchanges if each.name in EXCHANGES}
    if (size := next(iter(exchanges)).type.size) not in (4, 8):
        raise NotSimple

    def run(last: int, target: Term | None) -> tuple[SymbolicRun, str | None]:
        machine = SymbolicRun(tree, size, last, target)
        jump = [machine.execute(each) for each in statements][-1]
        if len(machine.states) != last:
            raise NotSimple
        return machine, jump

    target = run(1, None)[0].target
    runs, jumps = zip(*(run(last, target) for last in range(1, _ATTEMPTS + 1)))
    added, *others = ({t: n for t, n in each.added.items() if n} for each in runs)
    *_, earlier, later = runs[-1].states
    loads = {load for each in runs for load in each.loads}
    parts = list(parts_of((target, *added)))
    if (
        any(each != added for each in others)
        or len(set(jumps)) > 1
        or runs[-1].exchanges != exchanges
        or not runs[-1].has_added
        or any(not loads.isdisjoint(each.other_loads) for each in runs)
        or _one_turn_on(earlier) != later
        or any(part[0] == SEEN for part in parts)
    ):
        raise NotSimple
    names = {name for each in runs for name in each.variables}
    ends = {name: {each.variables.get(name) for each in runs} for name in names}
    unstable = {name for name, values in ends.items() if len(values) > 1 or _has_seen(values)}
    held = parts_of(tuple(value for values in ends.values() for value in values))
    if any(part[0] == "private" and part[1] in unstable for part in held):  # a pointer to one
        raise NotSimple
    returned = {each.returned for each in runs}
    parts += parts_of((*returned, *(value for name in names - unstable for value in ends[name])))
    return _Sum(
        statements,
        exchanges,
        loads,
        unstable | {name for name in names if _is_assigned(name, statements[-1])},
        {part[1] for part in parts if part[0] in ("variable", "private")},
        len(returned) > 1 or _has_seen(returned),
    )


def _are_contained(sums: list[_Sum], function: AstNode, is_result_used: bool) -> bool:
    """Whether nothing depends on the values that these sums of one function have read."""
    unstable = {name for each in sums for name in each.unstable}
    inside = {node for each in sums for statement in each.statements for node in statement.walk()}
    for node in function.walk():
        is_use = node.kind == "DECL_REF_EXPR" and node.declaration in unstable
        if is_use and node not in inside and (is_result_used or not _is_returned(node)):
            return False
    if is_result_used and any(each.returns_unstable for each in sums):
        return False
    declared = {e.declaration: e for e in function.walk() if e.kind in ("VAR_DECL", "PARM_DECL")}
    for each in sums:
        for name in each.inputs & unstable:  # it must be a new variable each time that this runs
            if name not in declared or sum(name in other.unstable for other in sums) > 1:
                return False
            loop = _loop_around(each.statements[-1])
            if name not in each.unstable or _loop_around(declared[name]) is not loop:
                return False
            if loop and declared[name].parent.parent is loop:  # a `for` declares it only once
                return False
    return True


def _loop_around(node: AstNode) -> AstNode | None:
    node = node.parent
    while node and node.kind not in LOOPS:
        node = node.parent
    return node


def _is_returned(node: AstNode) -> bool:
    """Whether a value's only use here is to give the function's result."""
    while node.parent.is_pure and not node.parent.kind.endswith(("_STMT", "_DECL")):
        node = node.parent
        if node.type.pointee or node.type.may_be_global or node.kind == "ARRAY_SUBSCRIPT_EXPR":
            return False
    return node.parent.kind == "RETURN_STMT"


def _is_assigned(name: int, loop: AstNode) -> bool:
    changed = (each.operands[0] for each in loop.walk() if each.assigns)
    return any(node.declaration == name for each in changed for node in each.walk())


def _has_seen(values: set[Any]) -> bool:
    return any(part[0] == SEEN for part in parts_of(tuple(values)))


def _one_turn_on(value: Any) -> Any:
    """Renames what attempts have read, as if each had come one later."""
    if type(value) is dict:
        return {_one_turn_on(key): _one_turn_on(each) for key, each in value.items()}
    if type(value) is not tuple:
        return value
    if value and value[0] == SEEN and value[1]:
        return SEEN, value[1] + 1, value[2]
    return tuple(map(_one_turn_on, value))
