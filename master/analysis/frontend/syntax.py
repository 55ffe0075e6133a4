"""The syntax tree's nodes and types as plain objects, since each question to libclang is slow."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from . import libclang
from .libclang import kind_of

GLOBAL, LOCAL, CONSTANT, GENERIC = 1, 2, 3, 5  # clang's numbers for address spaces
# libclang calls all of these unexposed. A component is a part of a vector, as in `v.xy`.
CAST, COMPONENT, AS_TYPE, UNEXPOSED = "IMPLICIT_CAST", "COMPONENT", "AS_TYPE", "UNEXPOSED_EXPR"
LOOPS = "FOR_STMT", "WHILE_STMT", "DO_STMT"

_LITERALS = (
    "INTEGER_LITERAL FLOATING_LITERAL CHARACTER_LITERAL CXX_UNARY_EXPR CXX_BOOL_LITERAL_EXPR"
)
_INTEGER_RESULT, _FLOAT_RESULT = 1, 2


class Type:
    """A C type. `kind` is integer, bool, float, pointer, array, vector, struct or other."""

    kind = "other"
    name = ""  # as it is written
    size = space = count = 0
    is_const = is_volatile = is_signed = is_double = is_union = False
    is_image = is_sampler = False  # they count as a pointer into a buffer, and as an integer
    is_foreign = False  # an extension of the compiler's, whose layout is not known
    element: Any = None  # a Type: of an array or a vector, or what a pointer points to
    fields: tuple[tuple[str, int, Type], ...] = ()  # name, offset and type

    @property
    def bounds(self) -> tuple[int, int]:
        bits = 1 if self.kind == "bool" else 8 * self.size
        return (-(1 << bits - 1), (1 << bits - 1) - 1) if self.is_signed else (0, (1 << bits) - 1)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("integer", "bool")

    @property
    def pointee(self) -> Any:
        """What it points to. An array counts, as libclang gives a parameter `int x[]` that type."""
        return self.element if self.kind in ("pointer", "array") else None

    @property
    def may_be_global(self) -> bool:
        return self.space in (GLOBAL, GENERIC)

    @property
    def points_to_global(self) -> bool:
        return bool(self.pointee and self.pointee.may_be_global)

    @property
    def points_to_const(self) -> bool:
        return bool(self.pointee and self.pointee.is_const)

    @functools.cached_property
    def members(self) -> list[Type]:
        return [kind for _, _, kind in self.fields] or [self.element] * self.count

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where its members start."""
        given = [offset for _, offset, _ in self.fields]
        return given or [index * self.element.size for index in range(self.count)]

    @functools.cached_property
    def scalars(self) -> int:
        """How many scalars it holds, at any depth."""
        return (
            self.count * self.element.scalars
            if self.count
            else sum(each.scalars for each in self.members) or 1
        )

    @functools.cached_property
    def as_parameter(self) -> Type:
        if self.kind != "array":
            return self
        pointer = Type()
        pointer.kind, pointer.element = "pointer", self.element
        return pointer

    def field_number(self, name: str) -> int | None:
        names = [field[0] for field in self.fields]
        return names.index(name) if name in names and all(map(str.isidentifier, names)) else None

    def offsets_of(self, name: str) -> set[int]:
        """Finds where each member of that name starts, within anonymous structs and unions too."""
        found = {offset for own, offset, _ in self.fields if own == name}
        for own, offset, kind in self.fields:
            if not own.isidentifier():
                found |= {offset + each for each in kind.offsets_of(name)}
        return found

    def is_like(self, other: Type) -> bool:
        """Whether both are laid out alike, and give their bits one meaning."""
        if self.pointee and other.pointee and "pointer" in (self.kind, other.kind):
            return self.kind == other.kind
        ours, theirs = ((t.kind, t.size, t.is_signed, t.is_union, t.count) for t in (self, other))
        if ours != theirs or self.count:
            return ours == theirs and bool(self.element.is_like(other.element))
        return self.offsets == other.offsets and all(map(Type.is_like, self.members, other.members))

    @functools.cached_property
    def solid_bytes(self) -> int:
        """How many of its first bytes a store is sure to write. It may skip padding."""
        if self.kind == "vector":
            return int(self.count * self.element.size)
        if self.kind == "array":
            return self.size if self.element.solid_bytes == self.element.size else 0
        if self.kind == "struct":
            is_full = sum(kind.solid_bytes for kind in self.members) == self.size
            return self.size if is_full and not self.is_union else 0
        return self.size


INT = Type()
INT.kind, INT.size, INT.is_signed = "integer", 4, True


class AstNode:
    """A declaration, statement or expression. `kind` is libclang's name for it."""

    def __init__(self, cursor: Any, kind: str, type: Type, parent: Any) -> None:
        self.cursor, self.kind, self.type = cursor, kind, type
        self.parent: AstNode = parent
        self.operands: list[AstNode] = []
        self.op = ""  # its operator
        self.accessor = ""  # the `xy` of `v.xy`, if it is known
        self.declaration = 0  # identifies what it declares or refers to
        self.referent: Any = None  # a cursor
        self.is_pure = True  # it has no side effect

    @functools.cached_property
    def name(self) -> str:
        return str(self.cursor.spelling)

    @functools.cached_property
    def place(self) -> str:
        """The user's own file and line."""
        return libclang.place_of(self.cursor.location)

    @functools.cached_property
    def constant(self) -> int | float | None:
        """Its value, if the compiler can work that out."""
        library = libclang.library()
        if not (result := library.clang_Cursor_Evaluate(self.cursor)):
            return None
        kind, value = library.clang_EvalResult_getKind(result), None
        if kind == _INTEGER_RESULT:
            value = library.clang_EvalResult_getAsLongLong(result)
        elif kind == _FLOAT_RESULT:
            value = library.clang_EvalResult_getAsDouble(result)
        library.clang_EvalResult_dispose(result)
        return value

    @functools.cached_property
    def parameters(self) -> list[AstNode]:
        return [each for each in self.operands if each.kind == "PARM_DECL"]

    @functools.cached_property
    def is_literal(self) -> bool:
        return self.kind in _LITERALS.split() or (
            self.kind == "DECL_REF_EXPR" and kind_of(self.referent) == "ENUM_CONSTANT_DECL"
        )

    @property
    def callee(self) -> AstNode | None:
        """The name of the function that this call is of. None if it is called through a value."""
        named = self.operands[0]
        while named.kind != "DECL_REF_EXPR" and len(named.operands) == 1:
            named = named.operands[0]
        return named if named.referent and kind_of(named.referent) == "FUNCTION_DECL" else None

    @property
    def assigns(self) -> bool:
        """Whether it is an operator that changes its first operand."""
        is_assignment = self.op == "=" or self.kind == "COMPOUND_ASSIGNMENT_OPERATOR"
        return is_assignment or self.op in ("x++", "x--", "++x", "--x")

    def walk(self) -> Iterator[AstNode]:
        """Yields it and all within it. Reversed, each follows its operands, in source order."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.operands
