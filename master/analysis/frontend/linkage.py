"""Finds code that a kernel may reach by other ways than a call that the master can follow."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from . import libclang, parser
from .directives import without_comments
from .libclang import kind_of
from .syntax import CAST, CONSTANT, GLOBAL, AstNode
from .tree import Tree

_REDIRECTION = re.compile(r"\b(asm|alias|weakref|ifunc)\s*\(")
# Other names that start with an underscore may ask the hardware which work-group this is.
_PORTABLE_BUILT_IN = re.compile(r"[a-z]\w*|__builtin_(?!amdgcn)\w+|__sync_\w+")


def hidden_code(tree: Tree, declared: Sequence[Any], functions: Iterable[AstNode]) -> str | None:
    """Says how the `functions` may reach such code. `declared` is the program's own functions."""
    nodes = [node for function in functions for node in function.walk()]
    inner = (node.cursor for node in nodes if node.kind in ("VAR_DECL", "FUNCTION_DECL"))
    prototypes = set()
    for declaration in [*declared, *inner]:
        if kind_of(declaration) == "FUNCTION_DECL":
            prototypes.add(tree.identity(declaration))
        if how := _REDIRECTION.search(_attributes(declaration)):
            return f"{declaration.spelling} is declared with `{how[1]}`, which may reach any code"
    for node in nodes:
        if node.kind != "DECL_REF_EXPR":
            continue
        if kind_of(referent := node.referent) == "FUNCTION_DECL":
            is_own = tree.identity(referent.canonical) in prototypes
            is_standard = not is_own and _PORTABLE_BUILT_IN.fullmatch(node.name)
            is_missing = not is_standard and not tree.definition(referent)
        else:
            is_missing = node.type.space in (CONSTANT, GLOBAL) and not referent.get_definition()
        if is_missing:
            return f"{node.name} is defined neither in the source nor by OpenCL"
    return _unsure_call(tree, nodes)


def _unsure_call(tree: Tree, nodes: list[AstNode]) -> str | None:
    """Says if a call may mean either the program's function or a built-in of that name.

    The program's function hides the built-ins from clang. Drivers choose among them all by the
    arguments' types, so only an exact match is certain.
    """
    converting = {
        call.name
        for call in nodes
        if call.kind == "CALL_EXPR" and any(map(_is_converted, call.operands[1:]))
        if (callee := call.cursor.referenced) and tree.definition(callee)
    }
    if converting and (shadowed := parser.built_ins_among(converting)):
        return f"a call of {min(shadowed)} may mean the program's function or the built-in one"
    return None


def _is_converted(argument: AstNode) -> bool:
    given = argument
    while given.kind == CAST:
        given = given.operands[-1]
    return not (given.type.pointee or given.type.is_like(argument.type))


def _attributes(declaration: Any) -> str:
    """Prints a declaration with its macros expanded, if it has any attributes."""
    if not libclang.library().clang_Cursor_hasAttrs(declaration):
        return ""
    printed = without_comments(libclang.printed(declaration, is_whole=False))
    return re.sub(rf"\b{re.escape(declaration.spelling)}\b", "", printed, count=1)
