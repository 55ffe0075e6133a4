"""Looks at every expression that a kernel can reach, whatever its arguments."""

from __future__ import annotations

import functools

from .libclang import kind_of
from .syntax import AS_TYPE, CAST, COMPONENT, LOCAL, LOOPS, UNEXPOSED, AstNode
from .tree import Tree

GLOBAL_VARIABLE = "it uses a global variable, of which each device would have its own"
_CARRIES_ADDRESS = (
    *(CAST, COMPONENT, "PAREN_EXPR", "CSTYLE_CAST_EXPR", "ARRAY_SUBSCRIPT_EXPR"),
    *("MEMBER_REF_EXPR", "UNARY_OPERATOR", "BINARY_OPERATOR"),
)
# A device without double reads `0.5` as a float, so only a type that is spelt out needs it.
_SPELLS_TYPE = (
    *("VAR_DECL", "PARM_DECL", "DECL_REF_EXPR", "MEMBER_REF_EXPR"),
    *("CSTYLE_CAST_EXPR", "COMPOUND_LITERAL_EXPR"),
)


class Walk:
    """Collects what a kernel may call and write, from all the code that it can reach."""

    def __init__(self, tree: Tree, kernel: AstNode) -> None:
        self.called: set[str] = set()  # the functions that the driver supplies
        self.written: set[str] = set()
        self.why_whole: str | None = None  # unless a trace shows otherwise
        self.uses_double = self.has_loops = False
        self.widest_cast = 1
        self._tree = tree
        self._parameters = {each.declaration: each.name for each in kernel.parameters}
        self.functions = [kernel]
        for function in self.functions:  # grows as it goes
            for node in function.walk():
                self._visit(node)

    def _visit(self, node: AstNode) -> None:
        if node.kind == "DECL_REF_EXPR" and kind_of(node.referent) == "FUNCTION_DECL":
            self._visit_call(node)
        elif node.kind == "DECL_REF_EXPR":
            name = self._parameters.get(node.declaration)
            if name and not _only_loads(node):
                self.written.add(name)
            if node.type.may_be_global and kind_of(node.referent) == "VAR_DECL":
                self.why_whole = self.why_whole or GLOBAL_VARIABLE
        if is_opaque := _is_opaque(node):
            self.why_whole = self.why_whole or (
                "it uses assembly or the compiler's own built-ins, which may be global atomics"
            )
        if is_opaque or _forges_pointer(node):
            self.written.update(self._parameters.values())
        if node.type.is_volatile and node.type.may_be_global:
            self.why_whole = self.why_whole or (
                "it uses volatile global memory, so its work-groups may signal each other"
            )
        is_writable = node.type.points_to_global and not node.type.points_to_const
        if node.kind == "CSTYLE_CAST_EXPR" and is_writable:
            size = node.type.pointee.size
            self.widest_cast = max(self.widest_cast, size if size in (2, 4, 8) else 1)
        self.has_loops |= node.kind in LOOPS
        self.uses_double |= node.type.is_double and node.kind in _SPELLS_TYPE

    def _visit_call(self, node: AstNode) -> None:
        """Starts from the function's name, which may be in parentheses."""
        if definition := self._tree.definition(node.referent):
            if definition not in self.functions:
                self.functions.append(definition)
            return
        self.called.add(name := node.name)
        self.uses_double |= name.startswith("convert_double")
        if "atom" in name or name.startswith("__sync"):
            while node.kind != "CALL_EXPR" and node.parent:
                node = node.parent
            target = next((each.type.pointee for each in node.operands[1:2]), None)
            if not target or target.space != LOCAL:
                self.why_whole = f"it uses global atomics ({name})"


walk_of = functools.lru_cache(maxsize=1024)(Walk)


def _is_opaque(node: AstNode) -> bool:
    """Whether it is assembly, or a built-in that is no call, like `__atomic_fetch_add`."""
    if node.kind == UNEXPOSED and len(node.operands) > 1:
        first = node.operands[0]
        return first.kind != "MEMBER_REF" and first.type.points_to_global
    return "ASM_STMT" in node.kind


def _only_loads(node: AstNode) -> bool:
    """Follows a use of a pointer outwards, until it is plainly a load or a pointer to const."""
    while not node.type.points_to_const:
        outer = node.parent
        if outer.kind not in _CARRIES_ADDRESS:
            return False
        if not (outer.type.may_be_global or outer.type.points_to_global):
            # The implicit conversion of an element to its value.
            return outer.kind in (CAST, COMPONENT) and not (node.type.pointee or outer.type.pointee)
        if outer.kind == "BINARY_OPERATOR" and outer.op not in ("+", "-"):
            return False
        node = outer
    return True


def _forges_pointer(node: AstNode) -> bool:
    """Whether this may make a writable global pointer of something that was not one."""
    pointee = node.type.pointee
    if pointee and pointee.points_to_global and pointee.kind != "array":
        return True
    if not node.type.points_to_global or node.type.points_to_const:
        return False
    if node.kind == "MEMBER_REF_EXPR":
        return node.type.kind != "array"  # a union can turn one pointer into another
    if node.kind not in ("CSTYLE_CAST_EXPR", CAST, AS_TYPE, UNEXPOSED) or not node.operands:
        return False
    operand = node.operands[-1]
    target = operand.type.pointee
    return bool(target.is_const) if target else operand.kind != "INTEGER_LITERAL"
