"""Calls the functions of libclang that its Python bindings leave out."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

_SUPPRESS_INITIALIZERS, _TERSE_OUTPUT = 6, 17  # of CXPrintingPolicyProperty


def kind_of(cursor_or_type: Any) -> str:
    """Names the kind of a cursor or a type, such as `FOR_STMT` or `POINTER`."""
    return _kind_name(type(cursor_or_type).__name__, cursor_or_type._kind_id)


@functools.cache
def _kind_name(owner: str, number: int) -> str:
    try:
        return str(getattr(bindings(), f"{owner}Kind").from_id(number).name)
    except ValueError:  # one that the Python bindings do not list
        return "UNKNOWN"


def printed(declaration: Any, is_whole: bool) -> str:
    """Prints a declaration with its macros expanded. A whole one has its body or initial value."""
    functions = library()
    policy = functions.clang_getCursorPrintingPolicy(declaration)
    for setting in _SUPPRESS_INITIALIZERS, _TERSE_OUTPUT:
        functions.clang_PrintingPolicy_setProperty(policy, setting, not is_whole)
    text = functions.clang_getCursorPrettyPrinted(declaration, policy)
    functions.clang_PrintingPolicy_dispose(policy)
    return str(functions.clang_getCString(text))


def place_of(location: Any) -> str:
    """Gives the user's own file and line."""
    file, line = bindings()._CXString(), ctypes.c_uint()
    library().clang_getPresumedLocation(location, ctypes.byref(file), ctypes.byref(line), None)
    return f"{library().clang_getCString(file)}:{line.value}"


def bindings() -> Any:
    from clang import cindex

    return cindex


@functools.cache
def library() -> Any:
    """Loads libclang, and declares the functions that the Python bindings leave out."""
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
