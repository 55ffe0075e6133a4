"""Converts libclang's cursors to a tree of plain objects."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Collection
from typing import Any

from ...plan.images import Sampler
from ..solve.terms import Sum, number
from . import libclang, unexposed
from .libclang import kind_of
from .syntax import CAST, GLOBAL, AstNode, Type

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
_PASSES_VALUE_ON = "PAREN_EXPR", CAST, "CSTYLE_CAST_EXPR", "CASE_STMT", "DEFAULT_STMT", "LABEL_STMT"
QUALIFIERS = re.compile(
    r"\b(__(global|local|constant|private|generic)|const|volatile|restrict)\b ?"
)


class Tree:
    """Converts the declarations of one translation unit as they are asked for."""

    def __init__(
        self, unit: Any, address_bits: int, broken: Collection[str], samplers: dict[int, Sampler]
    ) -> None:
        """The functions that are named in `broken` count as having no definition."""
        self.address_bits, self._broken = address_bits, broken
        self.samplers = samplers  # by the numbers that stand for them
        self._referenced: set[int] = set()
        self._unit = unit
        self._types: dict[bytes, Type] = {}
        self._declarations: dict[int, list[Any]] = {}  # by their hashes
        self._parts_of_loops = functools.cache(unexposed.parts_of_loops)
        self._definitions: dict[int, AstNode | None] = {}

    def definition(self, declared: Any) -> AstNode | None:
        """Converts the definition of a function or a variable, if the program has one."""
        if (key := self.identity(declared)) not in self._definitions:
            cursor = None if declared.spelling in self._broken else declared.get_definition()
            is_own = cursor is not None and cursor == declared
            found = cursor and (self._convert(cursor) if is_own else self.definition(cursor))
            self._definitions[key] = found
        return self._definitions[key]

    def lanes(self, component: AstNode, count: int) -> list[Sum] | None:
        """Lists the lanes that `.xy` or `.s01` names."""
        name, half = component.accessor, (count + 1) // 2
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

    def is_used(self, node: AstNode) -> bool:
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

    def loop_parts(self, loop: AstNode) -> list[AstNode | None] | None:
        """Finds a `for`'s start, test, step and body, if they can be told apart."""
        if len(loop.operands) == 4:
            return [*loop.operands]
        function = loop
        while function.parent:
            function = function.parent
        return self._parts_of_loops(function).get(loop)

    def identity(self, declaration: Any) -> int:
        """Gives a number that is the same for all the cursors of one declaration."""
        alike = self._declarations.setdefault(declaration.hash, [])
        if declaration not in alike:
            alike.append(declaration)
        return id(alike[alike.index(declaration)])

    def _convert(self, root: Any) -> AstNode:
        library, nodes = libclang.library(), [self._node(root, None)]
        children: list[Any] = []

        def collect(child: Any, *_: object) -> int:
            children.append(child)
            return 1

        visitor = libclang.bindings().callbacks["cursor_visit"](collect)
        for node in nodes:  # grows as it goes
            if node.kind == "VAR_DECL":  # its other children are parts of its type
                initializer = library.clang_Cursor_getVarDeclInitializer(node.cursor)
                children += [initializer] if kind_of(initializer) != "INVALID_FILE" else []
            else:
                library.clang_visitChildren(node.cursor, visitor, None)
            node.operands = [self._node(child, node) for child in children]
            nodes += node.operands
            children.clear()
        for node in reversed(nodes):
            if node.parent and not node.is_pure:
                node.parent.is_pure = False
        unexposed.identify(nodes[0])
        return nodes[0]

    def _node(self, cursor: Any, parent: AstNode | None) -> AstNode:
        cursor._tu, kind = self._unit, kind_of(cursor)
        node = AstNode(cursor, kind, self._type(cursor.type), parent)
        if kind in ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR"):
            node.op = _BINARY.split()[libclang.library().clang_getCursorBinaryOperatorKind(cursor)]
            node.is_pure = kind == "BINARY_OPERATOR" and node.op != "="
        elif kind == "UNARY_OPERATOR":
            node.op = _UNARY.split()[libclang.library().clang_getCursorUnaryOperatorKind(cursor)]
            node.is_pure = not node.op.endswith(("x", "++", "--"))
        elif kind == "DECL_REF_EXPR":
            node.referent = cursor.referenced
            node.declaration = self.identity(node.referent)
            self._referenced.add(node.declaration)
        elif kind in ("VAR_DECL", "PARM_DECL"):
            node.declaration = self.identity(cursor)
        elif kind in ("StmtExpr", "CALL_EXPR"):
            node.is_pure = False
        return node

    def _type(self, written: Any) -> Type:
        if found := self._types.get(key := bytes(written.data)):  # the handle, as clang compares it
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
        if name == "OCLSAMPLER":
            found.kind, found.size, found.is_sampler = "integer", 4, True
        elif name.startswith("OCLIMAGE"):
            found.kind, found.element, found.is_image = "pointer", Type(), True
            found.element.space, found.element.is_const = GLOBAL, name.endswith("RO")
        elif found.kind == "pointer":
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
