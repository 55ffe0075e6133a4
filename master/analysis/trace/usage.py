"""Finds what the code goes on to do with a value that it has loaded.

Kernels often copy a neighbour's whole struct for one field, while its owner writes another. Or all
work-items load a running total, and only one stores it again. That changes no result, so only what
is used counts as proof of a race.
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


@functools.lru_cache(maxsize=1024)
def stores_reached(tree: Tree, value: AstNode) -> frozenset[str] | None:
    """Finds the lines that store what is computed from a value. None if it has any other use."""
    places, seen, pending = set(), set(), [value]
    for node in pending:  # grows as it goes
        outer, variable = node.parent, None
        is_first = node is outer.operands[0]
        if outer.kind == "VAR_DECL":
            variable = outer
        elif outer.assigns and outer.operands[0].kind == "DECL_REF_EXPR":
            variable = outer.operands[0]
        elif outer.assigns and outer.operands[0].type.may_be_global and not is_first:
            places.add(outer.place)
        elif not _passes_on(outer, is_first):
            return None
        if variable and variable.declaration not in seen:
            seen.add(variable.declaration)
            pending += _references(variable)
        if outer.kind != "VAR_DECL" and tree.is_used(outer) and outer not in pending:
            pending.append(outer)
    return frozenset(places)


def _passes_on(operator: AstNode, is_first: bool) -> bool:
    """Whether an operand bears on nothing but the number that results."""
    if operator.type.pointee or operator.assigns or operator.op in ("&&", "||"):
        return False
    if operator.kind == "CONDITIONAL_OPERATOR":
        return not is_first
    return operator.kind in ("PAREN_EXPR", CAST, "CSTYLE_CAST_EXPR", "BINARY_OPERATOR")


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
