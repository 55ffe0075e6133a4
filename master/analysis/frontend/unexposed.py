"""Works out what libclang's cursors do not tell, from types, locations and printed code.

Cursors give one kind to implicit casts, `as_type` and a vector's components. They name neither the
components nor the empty parts of a `for`. Macros can hide all these from the tokens too, but not
from the code that clang prints, which has them in the same order as the tree.
"""

from __future__ import annotations

import re

from . import libclang
from .directives import without_comments
from .syntax import AS_TYPE, CAST, COMPONENT, UNEXPOSED, AstNode

_ACCESSOR = re.compile(r"[xyzw]+|[rgba]+|[sS][\da-fA-F]+|lo|hi|even|odd")
# What may be loaded by an implicit cast, though its type shows no address space.
_LOADED = "COMPOUND_LITERAL_EXPR", COMPONENT, CAST, "MEMBER_REF_EXPR", "ARRAY_SUBSCRIPT_EXPR"
_IN_A_TYPE = re.compile(r"\b(typeof\w*|__attribute__|_Alignas) ?\(")
_NUMBER_OR_MEMBER = re.compile(r"\b\d[\w.]*|(?:\.|->)(\w+)")


def identify(root: AstNode) -> None:
    """Gives the unexposed expressions in a declaration their kinds, and components their names."""
    nodes = list(root.walk())[::-1]
    doubtful = []
    for node in nodes:
        if node.kind == UNEXPOSED and len(node.operands) == 1:
            node.kind, is_certain = _kind(node, node.operands[0])
            doubtful += [] if is_certain else [node]
    if not (doubtful or any(node.kind == COMPONENT for node in nodes)):
        return
    names = list(filter(_ACCESSOR.fullmatch, _NUMBER_OR_MEMBER.findall(_code(root))))
    for node in doubtful if len(_accessed(nodes)) < len(names) else ():
        node.kind = COMPONENT
    if len(accessed := _accessed(nodes)) == len(names):
        for node, name in zip(accessed, names):
            node.accessor = name
    else:  # the tracer gives up on what is left unexposed, and on components with no name
        for node in doubtful:
            node.kind = UNEXPOSED


def parts_of_loops(root: AstNode) -> dict[AstNode, list[AstNode | None]]:
    """Finds the start, test, step and body of each `for` in a function. Empty ones are None."""
    code = _code(root)
    starts = (found.end() for found in re.finditer(r"\bfor \(", code))
    headers = [[bool(part.strip()) for part in _bracketed(code, start)] for start in starts]
    loops, pending = [], [root]
    while pending:
        loops += [node] if (node := pending.pop()).kind == "FOR_STMT" else []
        pending += reversed(node.operands)
    if [len(each.operands) for each in loops] != [1 + sum(each) for each in headers]:
        return {}
    pairs = ((loop, iter(loop.operands), header) for loop, header in zip(loops, headers))
    return {
        loop: [next(it) if has else None for has in (*header, True)] for loop, it, header in pairs
    }


def _kind(node: AstNode, operand: AstNode) -> tuple[str, bool]:
    """Finds the likeliest kind of an expression with one operand, and says if it is certain."""
    result, given = node.type, operand.type
    may_be_component = (given.pointee or given).kind == "vector" and not result.pointee
    if not may_be_component and node.cursor.location == operand.cursor.location:
        return CAST, True
    ours, theirs = node.cursor.extent, operand.cursor.extent
    if ours.start != theirs.start:
        first = type(ours).from_locations(ours.start, ours.start)
        tokens = [each.spelling for each in node.cursor.translation_unit.get_tokens(extent=first)]
        return AS_TYPE if tokens[:1] == ["__builtin_astype"] else UNEXPOSED, True
    if not may_be_component:
        return CAST, True
    if ours.end != theirs.end:
        return COMPONENT, True
    # All that a macro writes ends where the macro does, so only the types are left to go by.
    if given.pointee:
        is_element = (result.element or result).is_like(given.pointee.element)
        return COMPONENT if is_element else CAST, not is_element
    while operand.kind == "PAREN_EXPR":
        operand = operand.operands[0]
    if result.space or result.count != given.count or not (given.space or operand.kind in _LOADED):
        return COMPONENT, True
    return CAST, bool(given.space)  # a load leaves the address space behind


def _accessed(nodes: list[AstNode]) -> list[AstNode]:
    """Lists the components, and the structs' members whose names might be a component's."""

    def is_member(node: AstNode) -> bool:
        is_designator = node.kind == "MEMBER_REF" and not node.parent.type.size
        return (is_designator or node.kind == "MEMBER_REF_EXPR") and bool(
            _ACCESSOR.fullmatch(node.name)
        )

    return [node for node in nodes if node.kind == COMPONENT or is_member(node)]


def _code(root: AstNode) -> str:
    """Prints a declaration, less its strings and the expressions in types, which the tree lacks."""
    code = without_comments(libclang.printed(root.cursor, is_whole=True))
    while found := _IN_A_TYPE.search(code):
        stop = found.end() + len(";".join(_bracketed(code, found.end())))
        code = code[: found.start()] + code[stop + 1 :]
    return code


def _bracketed(code: str, start: int) -> list[str]:
    """Cuts out the code from `start` to the closing bracket, and splits it at its own `;`."""
    parts, depth = [""], 0
    for character in code[start:]:
        if (depth := depth + (character in "({") - (character in ")}")) < 0:
            break
        if character == ";" and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return parts
