"""libclang's syntax tree as plain objects, since each question to libclang takes microseconds."""

from __future__ import annotations

import copy
import ctypes
import functools
import re
from collections.abc import Iterator
from typing import Any

from ..solve.terms import Sum, number
from . import libclang
from .libclang import CAST, UNEXPOSED, kind_of

GLOBAL, LOCAL, CONSTANT, GENERIC = 1, 2, 3, 5  # clang's numbers for address spaces

_SIGNED = ["CHAR_S", "SCHAR", "SHORT", "INT", "LONG", "LONGLONG"]
_KINDS = {
    **dict.fromkeys(
        [*_SIGNED, *["CHAR_U", "UCHAR", "USHORT", "UINT", "ULONG", "ULONGLONG"]], "integer"
    ),
    **dict.fromkeys(["CONSTANTARRAY", "INCOMPLETEARRAY"], "array"),
    **{"BOOL": "bool", "FLOAT": "float", "DOUBLE": "float", "POINTER": "pointer"},
    **{"EXTVECTOR": "vector", "RECORD": "struct"},
}
_FOREIGN = "VECTOR", "COMPLEX", "INT128", "UINT128", "LONGDOUBLE", "FLOAT128", "UNKNOWN"
# In the order of CXBinaryOperatorKind and CXUnaryOperatorKind.
_BINARY = (
    "? .* ->* * / % + - << >> <=> < > <= >= == != & ^ | && || = *= /= %= += -= <<= >>= &= ^= |= ,"
)
_UNARY = "? x++ x-- ++x --x & * + - ~ ! real imaginary extension await"
_LITERALS = (
    "INTEGER_LITERAL FLOATING_LITERAL CHARACTER_LITERAL CXX_UNARY_EXPR CXX_BOOL_LITERAL_EXPR"
)
_PASSES_VALUE_ON = "PAREN_EXPR", CAST, "CSTYLE_CAST_EXPR", "CASE_STMT", "DEFAULT_STMT", "LABEL_STMT"
QUALIFIERS = re.compile(
    r"\b(__(global|local|constant|private|generic)|const|volatile|restrict)\b ?"
)
_INTEGER_RESULT, _FLOAT_RESULT = 1, 2


class Type:
    """`kind` is integer, bool, float, pointer, array, vector, struct or other."""

    kind = "other"
    name = ""  # as it is written
    size = space = count = 0
    is_const = is_volatile = is_signed = is_double = is_union = False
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
        """libclang gives a parameter `int x[]`, and every use of it, the type as written."""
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
        """Of its members."""
        given = [offset for _, offset, _ in self.fields]
        return given or [index * self.element.size for index in range(self.count)]

    @functools.cached_property
    def scalars(self) -> int:
        """How many it holds, at any depth."""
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


class Node:
    def __init__(self, cursor: Any, kind: str, type: Type, parent: Any) -> None:
        self.cursor, self.kind, self.type = cursor, kind, type
        self.parent: Node = parent
        self.operands: list[Node] = []
        self.op = ""
        self.declaration = 0  # identifies what it declares or refers to
        self.referent: Any = None  # a cursor
        self.is_pure = True  # it has no side effect

    @functools.cached_property
    def name(self) -> str:
        return str(self.cursor.spelling)

    @functools.cached_property
    def place(self) -> str:
        """The user's own file and line."""
        library, (file, line) = (
            libclang.library(),
            (libclang.bindings()._CXString(), ctypes.c_uint()),
        )
        where = self.cursor.location
        library.clang_getPresumedLocation(where, ctypes.byref(file), ctypes.byref(line), None)
        return f"{library.clang_getCString(file)}:{line.value}"

    @functools.cached_property
    def constant(self) -> int | float | None:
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
    def parameters(self) -> list[Node]:
        return [each for each in self.operands if each.kind == "PARM_DECL"]

    @functools.cached_property
    def is_literal(self) -> bool:
        return self.kind in _LITERALS.split() or (
            self.kind == "DECL_REF_EXPR" and kind_of(self.referent) == "ENUM_CONSTANT_DECL"
        )

    def walk(self) -> Iterator[Node]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.operands


class Tree:
    """Converts the declarations of one translation unit as they are asked for."""

    def __init__(self, unit: Any, address_bits: int) -> None:
        self.address_bits = address_bits
        self._referenced: set[int] = set()
        self._unit = unit
        self._types: dict[int, Type] = {}
        self._definitions: dict[int, Node | None] = {}

    def definition(self, declared: Any) -> Node | None:
        if (key := declared.data[0]) not in self._definitions:
            cursor = declared.get_definition()
            is_own = cursor is not None and cursor.data[0] == key
            found = cursor and (self._convert(cursor) if is_own else self.definition(cursor))
            self._definitions[key] = found
        return self._definitions[key]

    def lanes(self, component: Node, count: int) -> list[Sum] | None:
        """The lanes that `.xy` or `.s01` names."""
        name, half = (
            libclang.accessor(component.cursor, component.operands[0].cursor),
            (count + 1) // 2,
        )
        halves = {
            "lo": (0, half),
            "hi": (half, 2 * half),
            "even": (0, count, 2),
            "odd": (1, 2 * half, 2),
        }
        if name in halves:
            lanes = list(range(*halves[name]))
        elif re.fullmatch(r"[sS][\da-fA-F]+", name):
            lanes = [int(digit, 16) for digit in name[1:]]
        elif re.fullmatch(r"[xyzw]+|[rgba]+", name):
            lanes = ["xyzwrgba".index(letter) % 4 for letter in name]
        else:
            return None
        fits = max(lanes) < count and len(lanes) == (component.type.count or 1)
        return list(map(number, lanes)) if fits else None

    def is_used(self, node: Node) -> bool:
        """Whether anything may depend on an expression's value."""
        outer = node.parent
        is_first, is_last = node is outer.operands[0], node is outer.operands[-1]
        if outer.op == "," and is_first:
            return False
        is_arm = outer.kind == "CONDITIONAL_OPERATOR" or outer.op in (",", "&&", "||")
        if (is_arm and not is_first) or outer.kind in _PASSES_VALUE_ON:
            return self.is_used(outer)
        if outer.kind == "COMPOUND_STMT":
            return is_last and outer.parent.kind == "StmtExpr" and self.is_used(outer.parent)
        if outer.kind == "VAR_DECL":
            return outer.declaration in self._referenced
        if outer.kind == "FOR_STMT":
            return not (parts := self.loop_parts(outer)) or node is parts[1]
        tests = {"IF_STMT": is_first, "WHILE_STMT": is_first, "DO_STMT": is_last}
        return tests.get(outer.kind, True)

    def loop_parts(self, loop: Node) -> list[Node | None] | None:
        """A `for`'s start, test, step and body. libclang leaves out the empty ones unmarked."""
        if len(loop.operands) == 4:
            return [*loop.operands]
        children = {each.cursor.data[1]: each for each in loop.operands}
        parts = [children.pop(address, None) for address in libclang.for_parts(loop.cursor)]
        return None if children else parts

    def _convert(self, root: Any) -> Node:
        library, nodes = libclang.library(), [self._node(root, None)]
        children: list[Any] = []

        def collect(child: Any, *_: object) -> int:
            children.append(child)
            return 1

        visitor = libclang.bindings().callbacks["cursor_visit"](collect)
        for node in nodes:  # grows as it goes
            if node.kind == "VAR_DECL":  # its other children are parts of its type
                initializer = library.clang_Cursor_getVarDeclInitializer(node.cursor)
                children += [initializer] if initializer.data[1] else []
            else:
                library.clang_visitChildren(node.cursor, visitor, None)
            node.operands = [self._node(child, node) for child in children]
            nodes += node.operands
            children.clear()
        for node in reversed(nodes):
            if node.parent and not node.is_pure:
                node.parent.is_pure = False
        return nodes[0]

    def _node(self, cursor: Any, parent: Node | None) -> Node:
        cursor._tu, kind = self._unit, kind_of(cursor)
        if kind == UNEXPOSED:
            kind = libclang.hidden_kind(cursor)
        node = Node(cursor, kind, self._type(cursor.type), parent)
        if kind in ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR"):
            node.op = _BINARY.split()[libclang.library().clang_getCursorBinaryOperatorKind(cursor)]
            node.is_pure = kind == "BINARY_OPERATOR" and node.op != "="
        elif kind == "UNARY_OPERATOR":
            node.op = _UNARY.split()[libclang.library().clang_getCursorUnaryOperatorKind(cursor)]
            node.is_pure = not node.op.endswith(("x", "++", "--"))
        elif kind == "DECL_REF_EXPR":
            node.referent = cursor.referenced
            node.declaration = node.referent.data[0]
            self._referenced.add(node.declaration)
        elif kind in ("VAR_DECL", "PARM_DECL"):
            node.declaration = cursor.data[0]
        elif kind in ("StmtExpr", "CALL_EXPR"):
            node.is_pure = False
        return node

    def _type(self, written: Any) -> Type:
        if found := self._types.get(key := written.data[0]):
            return found
        clang, found = written.get_canonical(), Type()
        self._types[key] = found  # first, as a struct may point to itself
        name = kind_of(clang)
        if name == "INVALID":
            return found
        found.name = QUALIFIERS.sub("", written.spelling)
        found.space = clang.get_address_space()
        found.is_foreign = name in _FOREIGN
        if name in (*_KINDS, "ENUM", "HALF", "ATOMIC"):  # asking of some others crashes libclang
            found.size = max(clang.get_size(), 0)
        found.is_const, found.is_volatile = (
            clang.is_const_qualified(),
            clang.is_volatile_qualified(),
        )
        if name == "ENUM":
            name = kind_of(clang.get_declaration().enum_type.get_canonical())
        found.kind, found.is_signed = _KINDS.get(name, "other"), name in _SIGNED
        if found.kind == "pointer":
            found.element = self._type(clang.get_pointee())
        elif found.kind in ("array", "vector"):
            found.count = 0 if name == "INCOMPLETEARRAY" else clang.element_count
            found.element = element = copy.copy(self._type(clang.element_type))
            # libclang moves the elements' qualifiers to the array.
            element.space, element.is_const = found.space, found.is_const
            element.is_volatile = found.is_volatile
        elif found.kind == "struct":
            found.is_union = kind_of(clang.get_declaration()) == "UNION_DECL"
            found.fields = tuple(
                (field.spelling, field.get_field_offsetof() // 8, self._type(field.type))
                for field in clang.get_fields()
            )
        found.is_double = name == "DOUBLE" or bool(found.element and found.element.is_double)
        return found
