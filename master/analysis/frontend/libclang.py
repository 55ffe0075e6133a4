"""What libclang's Python bindings do not tell. Some of it is read from clang's own objects."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from . import parser

CAST, COMPONENT, AS_TYPE, UNEXPOSED = "IMPLICIT_CAST", "COMPONENT", "AS_TYPE", "UNEXPOSED_EXPR"
_SUPPRESS_INITIALIZERS, _TERSE_OUTPUT = 6, 17  # of CXPrintingPolicyProperty


class _ForStmt(ctypes.Structure):
    _fields_ = (
        ("bits", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in ("start", "variable", "test", "step", "body")),
    )


class _ExtVectorElementExpr(ctypes.Structure):
    _fields_ = (
        ("bits", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in ("type", "base", "accessor")),
        ("accessor_location", ctypes.c_uint),
    )


def kind_of(cursor_or_type: Any) -> str:
    return _kind_name(type(cursor_or_type).__name__, cursor_or_type._kind_id)


@functools.cache
def _kind_name(owner: str, number: int) -> str:
    try:
        return str(getattr(bindings(), f"{owner}Kind").from_id(number).name)
    except ValueError:  # one that the Python bindings do not list
        return "UNKNOWN"


def hidden_kind(cursor: Any) -> str:
    """Of an expression that libclang calls unexposed."""
    return _hidden_kinds().get(_statement_class(cursor), UNEXPOSED)


def for_parts(loop: Any) -> list[int | None]:
    """The addresses of its start, test, step and body. Macros may hide these from the text."""
    found = _ForStmt.from_address(loop.data[1])
    return [found.start, found.test, found.step, found.body]


def accessor(component: Any, base: Any) -> str:
    """The `xy` of `v.xy`, after macros. Empty if clang's object is not laid out as expected."""
    found = _ExtVectorElementExpr.from_address(component.data[1])
    if found.base != base.data[1]:
        return ""
    cindex = bindings()
    where = cindex.SourceLocation.from_buffer_copy(component.location)
    where.int_data = found.accessor_location
    tokens = component.translation_unit.get_tokens(
        extent=cindex.SourceRange.from_locations(where, where)
    )
    return next((str(token.spelling) for token in tokens), "")


def printed(declaration: Any) -> str:
    """As clang would write it, with macros expanded, and without a body or an initial value."""
    functions = library()
    policy = functions.clang_getCursorPrintingPolicy(declaration)
    for setting in _SUPPRESS_INITIALIZERS, _TERSE_OUTPUT:
        functions.clang_PrintingPolicy_setProperty(policy, setting, 1)
    text = functions.clang_getCursorPrettyPrinted(declaration, policy)
    functions.clang_PrintingPolicy_dispose(policy)
    return str(functions.clang_getCString(text))


def _statement_class(cursor: Any) -> int:
    """The first byte of clang's own object for the expression."""
    return ctypes.c_uint8.from_address(cursor.data[1]).value


@functools.cache
def _hidden_kinds() -> dict[int, str]:
    """libclang has one kind for all of these, so their classes are learnt from an example."""
    unit = parser.parse("float f(int2 v) { return as_float(v[0]) + v.x; }", ())
    *_, function = unit.cursor.get_children()
    hidden = (each for each in function.walk_preorder() if kind_of(each) == UNEXPOSED)
    classes = dict.fromkeys(map(_statement_class, hidden))
    assert len(classes) == 3
    return dict(zip(classes, [AS_TYPE, CAST, COMPONENT]))


def bindings() -> Any:
    from clang import cindex

    return cindex


@functools.cache
def library() -> Any:
    """With the functions that the Python bindings leave out."""
    cindex, handle = bindings(), ctypes.c_void_p
    for name, result, *parameters in [
        ("getCursorBinaryOperatorKind", ctypes.c_int, cindex.Cursor),
        ("getCursorUnaryOperatorKind", ctypes.c_int, cindex.Cursor),
        ("getPresumedLocation", None, cindex.SourceLocation, handle, handle, handle),
        ("Cursor_getVarDeclInitializer", cindex.Cursor, cindex.Cursor),
        ("Cursor_hasAttrs", ctypes.c_uint, cindex.Cursor),
        ("getCursorPrintingPolicy", handle, cindex.Cursor),
        ("PrintingPolicy_setProperty", None, handle, ctypes.c_int, ctypes.c_uint),
        ("PrintingPolicy_dispose", None, handle),
        ("getCursorPrettyPrinted", cindex._CXString, cindex.Cursor, handle),
        ("Cursor_Evaluate", handle, cindex.Cursor),
        ("EvalResult_getKind", ctypes.c_int, handle),
        ("EvalResult_getAsLongLong", ctypes.c_longlong, handle),
        ("EvalResult_getAsDouble", ctypes.c_double, handle),
        ("EvalResult_dispose", None, handle),
    ]:
        function = getattr(cindex.conf.lib, f"clang_{name}")
        function.restype, function.argtypes = result, parameters
    return cindex.conf.lib
