"""Finds grid-stride loops whose turns could just as well be run by other work-items.

    for (int i = get_global_id(0); i < n; i += get_global_size(0)) y[i] = a * x[i];

A kernel qualifies on an axis if it does nothing to memory outside such loops, and if a turn depends
on the range only through the loop's counter, and on no earlier turn through a private variable.
What the counter's values are, and whether turns share memory, is left to a trace.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from .libclang import kind_of
from .syntax import CAST, COMPONENT, CONSTANT, GLOBAL, LOCAL, LOOPS, AstNode
from .tree import Tree
from .walk import walk_of

_ASKS_RANGE = re.compile(r"get_(?!image_|work_dim)\w+")
_SEES_OTHERS = re.compile(r"\w*(barrier|group_(?!id)|async_|printf)\w*")
_PARTS = "PAREN_EXPR", "MEMBER_REF_EXPR", COMPONENT
_SLIGHT_BYTES = 512  # of private variables: a CPU keeps a whole work-group's on one stack


class StridedLoop(NamedTuple):
    axis: int
    is_guarded: bool  # some work-items return before it
    may_grow: bool  # larger work-groups would have room for their private variables


class _NotStrided(Exception):
    """The kernel does not qualify."""


@functools.lru_cache(maxsize=64)
def strided_loops(tree: Tree, kernel: AstNode) -> dict[AstNode, StridedLoop]:
    """Describes each grid-stride loop, for the axes on which the kernel qualifies."""
    walk = walk_of(tree, kernel)
    if not walk.has_loops or walk.called.isdisjoint(["get_global_size", "get_num_groups"]):
        return {}
    nodes = [node for function in walk.functions for node in function.walk()]
    has_local = any((node.type.pointee or node.type).space == LOCAL for node in nodes)
    has_jumps = any("GOTO" in node.kind for node in kernel.walk())
    if has_local or has_jumps or any(map(_SEES_OTHERS.fullmatch, walk.called)):
        return {}
    sizes = (e.type.size for e in nodes if e.kind == "VAR_DECL" and e.type.space != CONSTANT)
    may_grow, found = sum(sizes) <= _SLIGHT_BYTES, dict[AstNode, StridedLoop]()
    for axis in range(3):
        try:
            checked = _Axis(tree, kernel, walk.functions[1:], axis)
        except _NotStrided:
            continue
        if not found.keys().isdisjoint(checked.loops):
            return {}
        found.update(dict.fromkeys(checked.loops, StridedLoop(axis, checked.is_guarded, may_grow)))
    return found


class _Axis:
    """Checks a kernel for one axis. A value *varies* if the range on that axis may bear on it."""

    def __init__(self, tree: Tree, kernel: AstNode, helpers: list[AstNode], axis: int) -> None:
        self._tree, self._axis = tree, axis
        self._varying: set[int] = set()
        self.loops: list[AstNode] = []
        self.is_guarded = False
        if any(self._asks_range(node) for function in helpers for node in function.walk()):
            raise _NotStrided
        count = -1
        while count < len(self._varying):  # a loop may carry a value back to an earlier statement
            count, self.loops = len(self._varying), []
            self._outside(next(each for each in kernel.operands if each.kind == "COMPOUND_STMT"))

    def _asks_range(self, node: AstNode) -> bool:
        if node.kind != "CALL_EXPR" or not _ASKS_RANGE.fullmatch((node.callee or node).name):
            return False
        return len(node.operands) != 2 or node.operands[1].constant in (None, self._axis)

    def _varies(self, code: AstNode, apart_from: frozenset[int] = frozenset()) -> bool:
        varying = self._varying - apart_from
        return any(node.declaration in varying or self._asks_range(node) for node in code.walk())

    def _outside(self, node: AstNode) -> None:
        """Checks a statement that is not in a grid-stride loop."""
        header = node.operands[1:] if node.kind == "DO_STMT" else node.operands[:-1]
        if node.kind in LOOPS and any(map(self._varies, header)):
            self._strided(node)
        elif node.kind == "VAR_DECL" or not node.kind.endswith("_STMT"):
            self._private(node)
        elif node.kind in ("IF_STMT", "SWITCH_STMT") and self._varies(node.operands[0]):
            if not _is_guard(node):
                raise _NotStrided
            self._private(node.operands[0])
            self.is_guarded = True
        else:
            for each in node.operands:
                self._outside(each)

    def _private(self, code: AstNode) -> None:
        """Checks that an expression only sets private variables, and notes which of them vary."""
        varies = self._varies(code)
        assigned = {code.declaration} if code.kind == "VAR_DECL" else set()
        for node in code.walk():
            # With new ids, a load that varies could leave its array.
            may_load = node.type.space in (GLOBAL, CONSTANT) or self._is_own_call(node)
            if self._may_have_effect(node) or (varies and may_load):
                raise _NotStrided
            if node.assigns:
                assigned.add(node.operands[0].declaration)
        self._varying |= assigned if varies else set()

    def _is_own_call(self, node: AstNode) -> bool:
        callee = node.callee if node.kind == "CALL_EXPR" else None
        return bool(callee and self._tree.definition(callee.referent))

    def _may_have_effect(self, node: AstNode) -> bool:
        """Whether a node may change anything but a variable that it names, now or later."""
        if node.assigns:
            return node.operands[0].kind != "DECL_REF_EXPR"
        if node.kind == "CALL_EXPR" and (callee := node.callee):
            has_pointers = any(each.type.pointee for each in node.operands[1:])
            if not (helper := self._tree.definition(callee.referent)):
                return has_pointers and not callee.name.startswith("get_image_")
            nodes = (e for each in walk_of(self._tree, helper).functions for e in each.walk())
            return has_pointers or any(
                e.type.may_be_global or e.type.points_to_global for e in nodes
            )
        if node.type.kind == "pointer" and node.type.pointee.size:
            return node.type.pointee.space not in (GLOBAL, CONSTANT)
        return node.kind in ("StmtExpr", "CALL_EXPR")

    def _header(self, loop: AstNode) -> tuple[AstNode, list[AstNode], list[AstNode]]:
        """Finds a loop's test, its step if it has one, and the statements of its body."""
        if loop.kind != "FOR_STMT":
            test, body = loop.operands[:: -1 if loop.kind == "DO_STMT" else 1]
            *statements, step = _statements(body) or [body]
            return test, [step], statements
        if not ((parts := self._tree.loop_parts(loop)) and parts[1]):
            raise _NotStrided
        return parts[1], [parts[2]] if parts[2] else [], _statements(loop.operands[-1])

    def _strided(self, loop: AstNode) -> None:
        test, steps, statements = self._header(loop)
        if loop.kind == "DO_STMT" or not (steps and steps[0].assigns and test.is_pure):
            raise _NotStrided
        if not (steps[0].type.is_integer or steps[0].type.pointee):  # a trace follows one number
            raise _NotStrided
        before = loop.operands[: loop.operands.index(test)]
        for each in (*before, test, *steps):
            self._outside(each)
        counter, nodes = steps[0].operands[0].declaration, [n for s in statements for n in s.walk()]
        own = {node.declaration for node in nodes if node.kind == "VAR_DECL"}
        changed = {n.declaration for n in nodes if n.kind == "DECL_REF_EXPR" and not _is_read(n)}
        if counter in changed or not all(_is_set_first(each, statements) for each in changed - own):
            raise _NotStrided
        if any(self._varies(each, frozenset({counter, *changed})) for each in statements):
            raise _NotStrided
        if any(each.assigns for operand in steps[0].operands for each in operand.walk()):
            raise _NotStrided
        if any(_leaves(node, loop) for node in nodes):
            raise _NotStrided
        self._varying |= {counter, *changed - own}
        self.loops.append(loop)


def _is_guard(choice: AstNode) -> bool:
    """Whether it is `if (...) return;`, outside any other statement of the kernel."""
    arms = [[(e.kind, e.operands) for e in _statements(arm)] for arm in choice.operands[1:]]
    is_outermost = choice.kind == "IF_STMT" and not choice.parent.parent.parent
    return is_outermost and arms == [[("RETURN_STMT", [])]]


def _statements(body: AstNode) -> list[AstNode]:
    return body.operands if body.kind == "COMPOUND_STMT" else [body]


def _is_read(reference: AstNode) -> bool:
    """Whether this use of a name plainly only takes a value from it, or from a part of it."""
    node, declared = reference, kind_of(reference.referent)
    if declared not in ("VAR_DECL", "PARM_DECL") or node.type.space == CONSTANT:
        return True
    if declared == "PARM_DECL" and node.type.kind == "array":  # it is really a pointer
        return node.parent.kind == CAST
    while True:
        if node.parent.kind in _PARTS:
            node = node.parent
        elif node.type.kind != "array":
            return node.parent.kind == CAST
        elif node.parent.kind == CAST and node.parent.parent.kind == "ARRAY_SUBSCRIPT_EXPR":
            node = node.parent.parent
        else:
            return False


def _is_set_first(variable: int, statements: list[AstNode], is_needed_after: bool = False) -> bool:
    """Whether these statements give a variable a whole new value before any use of it."""

    def names(code: AstNode) -> bool:
        return any(node.declaration == variable for node in code.walk())

    if not (naming := list(filter(names, statements))):
        return not is_needed_after
    first, is_needed_after = naming[0], is_needed_after or len(naming) > 1
    if first.kind == "FOR_STMT" and len(first.operands) == 4 and names(first.operands[0]):
        first = first.operands[0]
    if first.kind == "IF_STMT" and not names(first.operands[0]):
        arms = [*map(_statements, first.operands[1:]), []][:2]
        return all(_is_set_first(variable, arm, is_needed_after) for arm in arms)
    if first.kind in ("FOR_STMT", "WHILE_STMT") and not any(map(names, first.operands[:-1])):
        return not is_needed_after and _is_set_first(variable, _statements(first.operands[-1]))
    is_assigned = first.op == "=" and first.operands[0].declaration == variable
    return is_assigned and not names(first.operands[1])


def _leaves(node: AstNode, loop: AstNode) -> bool:
    """Whether a node is a jump that ends the loop, or that skips the step of a `while`."""
    if node.kind not in ("BREAK_STMT", "CONTINUE_STMT"):
        return node.kind == "RETURN_STMT"
    is_break, target = node.kind == "BREAK_STMT", node
    while not (target.kind in LOOPS or (is_break and target.kind == "SWITCH_STMT")):
        target = target.parent
    return target is loop and (is_break or loop.kind != "FOR_STMT")
