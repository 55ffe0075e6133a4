"""What a kernel's source says about splitting it. Whatever is not proven is assumed the worst."""

from __future__ import annotations

import re
import shlex
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...plan.ndrange import RANGE_FUNCTIONS
from ...plan.tasks import Source
from . import frontend
from .source import conditions, without_comments

_DTYPES = {
    **{"char": "i1", "short": "i2", "int": "i4", "long": "i8"},
    **{"uchar": "u1", "ushort": "u2", "uint": "u4", "ulong": "u8"},
    **{"half": "f2", "float": "f4", "double": "f8"},
}
_CLANG_NAMES = {"CHAR_S": "char", "SCHAR": "char", "LONGLONG": "long", "ULONGLONG": "ulong"}
_DRIVER_MACRO = re.compile(r"_|cl_|cles_|CL_|FP_|POCL|LLVM|CLANG|VC4|MESA")
_BEYOND_THE_TREE = re.compile(
    r"\b(asm|__asm\w*|__(sync|atomic|c11|opencl_atomic|nvvm|builtin)_\w+)"
)
_ERROR = 3


class ValueType(NamedTuple):
    """A scalar or vector type, or with no `scalar` anything else. `size` is 0 if unknown."""

    scalar: np.dtype[Any] | None = None
    lanes: int = 1
    size: int = 0

    @classmethod
    def named(cls, name: str) -> ValueType | None:
        match = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", name.replace("unsigned ", "u"))
        if not match or match[1] not in _DTYPES:
            return None
        scalar, lanes = np.dtype(_DTYPES[match[1]]), int(match[2] or 1)
        return cls(scalar, lanes, scalar.itemsize * (lanes + (lanes == 3)))


class Parameter(NamedTuple):
    name: str
    type_name: str
    space: str  # "global", "constant", "local", or "private" for a value
    is_const: bool
    value: ValueType = ValueType()  # of the pointee, for a pointer
    may_write: bool = True


class Facts(NamedTuple):
    parameters: list[Parameter]
    range_functions: frozenset[str]  # those that it may call
    why_whole: str | None


class Analysis:
    def __init__(self, source: Source) -> None:
        options = shlex.split(source.options)
        self._code = without_comments(source.text) + " " + source.options
        self._unit = frontend.parse(source.text, options)
        self._parsed = bool(self._unit) and all(d.severity < _ERROR for d in self._unit.diagnostics)
        self._faithful = self._parsed and self._is_same_everywhere(source.text)
        self._lock = threading.Lock()  # libclang's trees are not safe to share

    def facts(self, kernel: str, reported: Sequence[Sequence[Any]]) -> Facts:
        """`reported` is the driver's account of the parameters."""
        parameters = [Parameter(*fields) for fields in reported]
        with self._lock:
            function = self._definition(kernel, [parameter.name for parameter in parameters])
            declared = list(function.get_arguments()) if function else [None] * len(parameters)
            parameters = [p._replace(value=_value_type(p, d)) for p, d in zip(parameters, declared)]
            if function and self._faithful:
                walk = _Walk(function)
                written, called, why_whole = walk.written, walk.called, walk.why_whole
            else:
                written, called, why_whole = None, self._mentioned(), self._hazard_in_text()
        parameters = [
            p._replace(may_write=p.space == "global" and (written is None or p.name in written))
            for p in parameters
        ]
        return Facts(parameters, frozenset(RANGE_FUNCTIONS).intersection(called), why_whole)

    def _definition(self, kernel: str, names: list[str]) -> Any:
        for cursor in self._unit.cursor.get_children() if self._parsed else ():
            if cursor.spelling == kernel and cursor.kind.name == "FUNCTION_DECL":
                function = cursor.get_definition()
                if function and [each.spelling for each in function.get_arguments()] == names:
                    return function
        return None

    def _is_same_everywhere(self, text: str) -> bool:
        """Whether a driver's preprocessor keeps the same code as ours did."""
        if _BEYOND_THE_TREE.search(self._code):
            return False
        macros: dict[str, str] = {}
        for name, body in re.findall(r"(?:#\s*define\s+|-D\s*)(\w+)([^\n]*)", self._code):
            macros[name] = f"{macros.get(name, '')} {body}"
        pending, seen = [without_comments(conditions(text))], set()
        while pending:
            for word in set(re.findall(r"\b[A-Za-z_]\w*|##", pending.pop())) - seen:
                seen.add(word)
                is_guard = word in macros and not word.startswith(("cl_", "__OPENCL"))
                if word in frontend.PLACEHOLDERS or word == "##":
                    return False
                if _DRIVER_MACRO.match(word) and not is_guard:
                    return False
                pending.append(macros.get(word, ""))
        return True

    def _mentioned(self) -> set[str]:
        pastes = "##" in self._code
        return {name for name in RANGE_FUNCTIONS if pastes or name in self._code}

    def _hazard_in_text(self) -> str | None:
        code = re.sub(r"\bcl_\w+", "", self._code)  # such as cl_khr_global_int32_base_atomics
        if hazard := re.search(
            r"\w*atom(ic)?_\w*|\bvolatile\b|##", code
        ) or _BEYOND_THE_TREE.search(code):
            return (
                "the master cannot read the source as the drivers do, "
                f"and `{hazard[0]}` in it may mean global atomics"
            )
        return None


def _value_type(parameter: Parameter, declaration: Any) -> ValueType:
    if named := ValueType.named(parameter.type_name.rstrip("* ")):
        return named
    if not declaration:
        return ValueType()
    kind = declaration.type.get_canonical()
    if parameter.space != "private":
        kind = kind.get_pointee()
    lanes, size = 1, max(kind.get_size(), 0)
    if kind.kind.name == "EXTVECTOR":
        kind, lanes = kind.element_type, kind.element_count
    elif kind.kind.name == "ENUM":
        return ValueType(np.dtype("i4"), 1, 4)
    name = _CLANG_NAMES.get(kind.kind.name, kind.kind.name.lower())
    return (
        ValueType(np.dtype(_DTYPES[name]), lanes, size) if name in _DTYPES else ValueType(size=size)
    )


class _Node(NamedTuple):
    cursor: Any
    kind: str
    type: str  # canonical, such as "const __global float *__private"
    parent: Any  # a _Node, or None

    @property
    def pointee(self) -> str | None:
        return self.type.rpartition("*")[0] if "*" in self.type else None


class _Walk:
    """Looks at every expression that a kernel can reach."""

    def __init__(self, kernel: Any) -> None:
        self.called: set[str] = set()
        self.written: set[str] | None = set()  # None if any pointer may be written through
        self.why_whole: str | None = None
        self._pending, self._seen = [kernel], {kernel.get_usr()}
        self._parameters = {argument.hash for argument in kernel.get_arguments()}
        while self._pending:
            for node in _nodes(self._pending.pop()):
                self._visit(node)

    def _visit(self, node: _Node) -> None:
        if node.kind == "CALL_EXPR":
            self._visit_call(node)
        elif node.kind == "DECL_REF_EXPR" and node.pointee and self.written is not None:
            if node.cursor.referenced.hash in self._parameters and not _only_loads(node):
                self.written.add(node.cursor.spelling)
        if _forges_pointer(node):
            self.written = None
        if not node.pointee and "volatile" in node.type and "__global" in node.type:
            self.why_whole = self.why_whole or (
                "it uses volatile global memory, so its work-groups may signal each other"
            )

    def _visit_call(self, node: _Node) -> None:
        name, callee = node.cursor.spelling, node.cursor.referenced
        if callee and (definition := callee.get_definition()):
            if definition.get_usr() not in self._seen:
                self._seen.add(definition.get_usr())
                self._pending.append(definition)
            return
        self.called.add(name)
        if name.startswith("atom"):
            target = next(node.cursor.get_arguments(), None)
            if not target or "__local" not in target.type.get_canonical().spelling:
                self.why_whole = f"it uses global atomics ({name})"


def _nodes(function: Any) -> Iterator[_Node]:
    pending = [(function, None)]
    while pending:
        cursor, parent = pending.pop()
        try:
            kind = cursor.kind.name
        except ValueError:  # a kind that the Python bindings do not list
            kind = "UNKNOWN"
        node = _Node(cursor, kind, cursor.type.get_canonical().spelling, parent)
        yield node
        pending += ((child, node) for child in cursor.get_children())


def _only_loads(node: _Node) -> bool:
    """Follows a use of a pointer outwards, until it is plainly a load or a pointer to const."""
    if node.parent.kind not in ("UNEXPOSED_EXPR", "PAREN_EXPR"):
        return _points_to_const(node) and node.parent.type.count("*") == 1  # as in p++
    while not _points_to_const(node):
        outer = node.parent
        if outer.kind == "UNEXPOSED_EXPR" and not node.pointee and "__global" not in outer.type:
            return True  # the implicit conversion of an element to its value
        if "__global" not in outer.type or outer.kind not in _CARRIES_ADDRESS:
            return False
        if outer.kind == "BINARY_OPERATOR" and not _is_pointer_arithmetic(outer):
            return False
        node = outer
    return True


_CARRIES_ADDRESS = (
    *("UNEXPOSED_EXPR", "PAREN_EXPR", "CSTYLE_CAST_EXPR", "ARRAY_SUBSCRIPT_EXPR"),
    *("MEMBER_REF_EXPR", "UNARY_OPERATOR", "BINARY_OPERATOR"),
)


def _is_pointer_arithmetic(node: _Node) -> bool:
    """An assignment of pointers has two pointer operands; `p + n` has one."""
    operands = [child.type.get_canonical().spelling for child in node.cursor.get_children()]
    return bool(node.pointee) and sum("*" in spelling for spelling in operands) == 1


def _points_to_const(node: _Node) -> bool:
    return bool(node.pointee and node.type.count("*") == 1 and node.type.startswith("const "))


def _forges_pointer(node: _Node) -> bool:
    """Whether this may make a writable global pointer of something that was not one."""
    outer = node.parent
    if node.type.count("*") > 1 and "__global" in node.type and "(" not in node.type:
        return True
    if node.kind == "MEMBER_REF_EXPR" and node.pointee:
        return True  # a union can turn one pointer into another
    if not outer or outer.kind not in ("CSTYLE_CAST_EXPR", "UNEXPOSED_EXPR"):
        return False
    if not outer.pointee or "(" in outer.type or node.kind in ("TYPE_REF", "INTEGER_LITERAL"):
        return False
    is_writable = "__global" in outer.pointee or "__generic" in outer.pointee
    is_address = bool(node.pointee) or "[" in node.type
    was_writable = is_address and not node.type.startswith("const ")
    return is_writable and not _points_to_const(outer) and not was_writable
