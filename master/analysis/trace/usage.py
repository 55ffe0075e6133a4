"""Finds which members of a struct or a vector the code goes on to use.

Kernels often copy a neighbour's whole struct for one field, while its owner writes another. That
changes no result, so only the members that are used count as proof of a race.
"""

from __future__ import annotations

import functools

from ...plan.regions import Region
from ..frontend.libclang import kind_of
from ..frontend.syntax import CAST, COMPONENT, AstNode
from ..frontend.tree import Tree
from ..steps import spend


def used_bytes(tree: Tree, value: AstNode) -> Region | None:
    """Finds which bytes of a value are used, following its copies. None means all."""
    spans: list[tuple[int, int]] = []
    pending = [(value, 0)]  # each with its offset in the value
    seen: set[tuple[int, int]] = set()
    while pending:
        spend(1)
        node, start = pending.pop()
        outer, kind = node.parent, node.type
        if outer.op == "=" and node is outer.operands[0]:
            continue
        if outer.kind in ("PAREN_EXPR", CAST) and outer.type.is_like(kind):
            pending.append((outer, start))
        elif outer.kind == "MEMBER_REF_EXPR" and (n := kind.field_number(outer.name)) is not None:
            pending.append((outer, start + kind.offsets[n]))
        elif outer.kind == COMPONENT and (lanes := tree.lanes(outer, kind.count)):
            spans += [(start + kind.offsets[each.constant], kind.element.size) for each in lanes]
        elif kind.members and (copy := _copied_to(tree, node)):
            if (copy.declaration, start) not in seen:
                seen.add((copy.declaration, start))
                pending += [(each, start) for each in _references(copy)]
        elif kind.size == value.type.size:
            return None
        else:
            spans.append((start, kind.size))
    return Region.union([Region.span(start, start + size) for start, size in set(spans)])


def _copied_to(tree: Tree, node: AstNode) -> AstNode | None:
    """Finds the variable or parameter that takes the value, if nothing else does."""
    outer, first = node.parent, node.parent.operands[0]
    if outer.kind == "VAR_DECL":
        return outer
    if outer.op == "=" and first.kind == "DECL_REF_EXPR" and not tree.is_used(outer):
        return first
    if outer.kind == "CALL_EXPR" and first.kind == CAST:
        callee, position = first.operands[-1].referent, outer.operands.index(node) - 1
        function = callee and kind_of(callee) == "FUNCTION_DECL" and tree.definition(callee)
        if function and position < len(function.parameters):
            return function.parameters[position]
    return None


def _references(variable: AstNode) -> list[AstNode]:
    function = variable
    while function.parent:
        function = function.parent
    return _references_in(function).get(variable.declaration, [])


@functools.lru_cache(maxsize=256)
def _references_in(function: AstNode) -> dict[int, list[AstNode]]:
    found: dict[int, list[AstNode]] = {}
    for node in function.walk():
        if node.kind == "DECL_REF_EXPR":
            found.setdefault(node.declaration, []).append(node)
    return found
