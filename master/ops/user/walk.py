"""Looks at every expression that a kernel can reach, in libclang's tree."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_GLOBAL, _LOCAL, _GENERIC = 1, 2, 5  # clang's numbers for address spaces
_IMPLICIT = "UNEXPOSED_EXPR"  # conversions, and also the components of vectors
_CARRIES_ADDRESS = (
    *(_IMPLICIT, "PAREN_EXPR", "CSTYLE_CAST_EXPR", "ARRAY_SUBSCRIPT_EXPR"),
    *("MEMBER_REF_EXPR", "UNARY_OPERATOR", "BINARY_OPERATOR"),
)
# A device without double reads `0.5` as a float, so only a type that is spelt out needs it.
_SPELLS_TYPE = (
    *("VAR_DECL", "PARM_DECL", "DECL_REF_EXPR", "MEMBER_REF_EXPR"),
    *("CSTYLE_CAST_EXPR", "COMPOUND_LITERAL_EXPR"),
)


class _Type(NamedTuple):
    space: int = 0
    is_const: bool = False
    is_volatile: bool = False
    is_array: bool = False
    is_double: bool = False
    pointee: Any = None  # a _Type, if this is a pointer or an array

    @property
    def may_be_global(self) -> bool:
        return self.space in (_GLOBAL, _GENERIC)

    @property
    def points_to_global(self) -> bool:
        return bool(self.pointee and self.pointee.may_be_global)

    @property
    def points_to_const(self) -> bool:
        return bool(self.pointee and self.pointee.is_const)


class _Node(NamedTuple):
    cursor: Any
    kind: str
    type: _Type
    parent: Any  # a _Node, or None
    operands: list[Any]  # cursors


class Walk:
    def __init__(self, kernel: Any) -> None:
        self.called: set[str] = set()  # the functions that the driver supplies
        self.written: set[str] = set()
        self.why_whole: str | None = None
        self.uses_double = False
        self.widest_cast = 1
        self._parameters = {each.hash: each.spelling for each in kernel.get_arguments()}
        self._types: dict[str, _Type] = {"": _Type()}  # statements have none
        self._pending, self._seen = [kernel], [kernel]
        while self._pending:
            for node in self._nodes(self._pending.pop()):
                self._visit(node)

    def _visit(self, node: _Node) -> None:
        if node.kind == "DECL_REF_EXPR" and _kind(node.cursor.referenced) == "FUNCTION_DECL":
            self._visit_call(node)
        elif node.kind == "DECL_REF_EXPR":
            name = self._parameters.get(node.cursor.referenced.hash)
            if name and not self._only_loads(node):
                self.written.add(name)
        if is_opaque := self._is_opaque(node):
            self.why_whole = self.why_whole or (
                "it uses assembly or the compiler's own built-ins, which may be global atomics"
            )
        if is_opaque or self._forges_pointer(node):
            self.written.update(self._parameters.values())
        if node.type.is_volatile and node.type.may_be_global:
            self.why_whole = self.why_whole or (
                "it uses volatile global memory, so its work-groups may signal each other"
            )
        is_writable = node.type.points_to_global and not node.type.points_to_const
        if node.kind == "CSTYLE_CAST_EXPR" and is_writable:
            size = node.cursor.type.get_canonical().get_pointee().get_size()
            self.widest_cast = max(self.widest_cast, size if size in (2, 4, 8) else 1)
        self.uses_double |= node.type.is_double and node.kind in _SPELLS_TYPE

    def _visit_call(self, node: _Node) -> None:
        """Starts from the function's name, which may be in parentheses."""
        name = node.cursor.spelling
        if definition := node.cursor.referenced.get_definition():
            if definition not in self._seen:
                self._seen.append(definition)
                self._pending.append(definition)
            return
        self.called.add(name)
        self.uses_double |= name.startswith("convert_double")
        if "atom" in name or name.startswith("__sync"):
            while node.kind != "CALL_EXPR" and node.parent:
                node = node.parent
            targets = (self._type(each.type).pointee for each in node.cursor.get_arguments())
            if not (target := next(targets, None)) or target.space != _LOCAL:
                self.why_whole = f"it uses global atomics ({name})"

    def _is_opaque(self, node: _Node) -> bool:
        """`__atomic_fetch_add(p, ...)` and its kin are not calls: they have no kind in libclang."""
        if node.kind == _IMPLICIT and len(node.operands) > 1:
            first = node.operands[0]
            return _kind(first) != "MEMBER_REF" and self._type(first.type).points_to_global
        return "ASM_STMT" in node.kind

    def _only_loads(self, node: _Node) -> bool:
        """Follows a use of a pointer outwards, until it is plainly a load or a pointer to const."""
        while not node.type.points_to_const:
            outer = node.parent
            if outer.kind not in _CARRIES_ADDRESS:
                return False
            if not (outer.type.may_be_global or outer.type.points_to_global):
                # The implicit conversion of an element to its value.
                return outer.kind == _IMPLICIT and not (node.type.pointee or outer.type.pointee)
            if outer.kind == "BINARY_OPERATOR" and not self._is_pointer_arithmetic(outer):
                return False
            node = outer
        return True

    def _is_pointer_arithmetic(self, node: _Node) -> bool:
        """An assignment of pointers has two pointer operands; `p + n` has one."""
        pointers = sum(bool(self._type(each.type).pointee) for each in node.operands)
        return bool(node.type.pointee) and pointers == 1

    def _forges_pointer(self, node: _Node) -> bool:
        """Whether this may make a writable global pointer of something that was not one."""
        pointee = node.type.pointee
        if pointee and pointee.points_to_global and not pointee.is_array:
            return True
        if not node.type.points_to_global or node.type.points_to_const:
            return False
        if node.kind == "MEMBER_REF_EXPR":
            return not node.type.is_array  # a union can turn one pointer into another
        if node.kind not in ("CSTYLE_CAST_EXPR", _IMPLICIT) or not node.operands:
            return False
        operand = node.operands[-1]
        target = self._type(operand.type).pointee
        return target.is_const if target else _kind(operand) != "INTEGER_LITERAL"

    def _nodes(self, function: Any) -> Iterator[_Node]:
        pending: list[tuple[Any, _Node | None]] = [(function, None)]
        while pending:
            cursor, parent = pending.pop()
            operands = list(cursor.get_children())
            node = _Node(cursor, _kind(cursor), self._type(cursor.type), parent, operands)
            yield node
            pending += ((operand, node) for operand in operands)

    def _type(self, clang_type: Any) -> _Type:
        canonical = clang_type.get_canonical()
        spelling = canonical.spelling
        if spelling in self._types:
            return self._types[spelling]
        is_function = bool(canonical.get_result().spelling)
        found = _Type(
            canonical.get_address_space(),
            canonical.is_const_qualified(),
            canonical.is_volatile_qualified(),
            _kind(canonical).endswith("ARRAY"),
            not is_function and bool(re.search(r"\bdouble\b", spelling)),
        )
        pointee: _Type | None
        if found.is_array:
            # libclang gives a parameter `int x[]`, and every use of it, the type as written.
            # It also moves the elements' qualifiers to the array.
            pointee = self._type(canonical.element_type)._replace(
                space=found.space, is_const=found.is_const, is_volatile=found.is_volatile
            )
        else:
            target = canonical.get_pointee()
            pointee = self._type(target) if target.spelling else None
        self._types[spelling] = found._replace(pointee=pointee)
        return self._types[spelling]


def _kind(cursor_or_type: Any) -> str:
    try:
        return str(cursor_or_type.kind.name)
    except ValueError:  # one that the Python bindings do not list
        return "UNKNOWN"
