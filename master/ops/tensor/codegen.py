"""Writes an expression as OpenCL C, in the macros that kernels/tensor_operands.cl describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .expressions import BOOL, CALL, HALF, Expression, Terms, flattened
from .operations import OPERATIONS

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_LARGEST_LITERAL = 3.4e38  # VC4CL has no infinity


def c_type(dtype: np.dtype[Any]) -> str:
    """The type in which kernels hold such numbers. Of a half float, they hold the bits."""
    if dtype.kind == "f" and dtype != HALF:
        return "double" if dtype.itemsize == 8 else "float"
    return "u" * (dtype.kind != "i") + _INTEGERS[dtype.itemsize]


def macros(terms: Terms, lanes: int, real: np.dtype[Any]) -> str:
    """Defines the macros for a kernel that evaluates the terms on so many lanes at once."""
    parameters = []
    for number, (operation, dtype, _) in enumerate(terms):
        name = f"x{number}"
        if operation == "scalar":
            parameters.append(f"{c_type(dtype)} {name},")
        elif operation in ("load", "take"):
            parameters.append(f"global const {c_type(dtype)} *{name}, STEPS({name}),")
            parameters += [f"int {name}_length, int {name}_step,"] * (operation == "take")
    lines, value = _statements(terms, lanes, [f"x{number}" for number in range(len(terms))])
    types = {c_type(term.dtype) for term in terms} - {c_type(real)}
    result = c_type(terms[-1].dtype)
    defined = {
        "LANES": lanes,
        "OPERANDS": " ".join(parameters),
        "EVALUATE": " \\\n    ".join([*lines, f"const RESULT value = {value};"]),
        "ELEMENT": result,
        "RESULT": _with_lanes(result, lanes),
        "OTHER_TYPES": " ".join(f"DEFINE_ACCESS({name})" for name in sorted(types)),
    }
    for operation, dtype, _ in terms:
        if operation == "power" and dtype.kind != "f":
            defined["HAS_INTEGER_POWER"] = 1
        elif operation == "floor_divide" and dtype.kind == "f":
            defined["HAS_FLOORED_QUOTIENT"] = 1
        elif dtype == HALF:
            defined["HAS_HALF"] = 1
    text = "".join(f"#define {name} {body}\n" for name, body in defined.items())
    return "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * ("double" in types) + text


def combination(operation: str, dtype: np.dtype[Any], lanes: int) -> str:
    """Defines how a reduction joins two partial results: of whole vectors, and of single lanes."""
    name = c_type(dtype)
    return "".join(
        f"#define {macro}(a, b) ({_code(operation, dtype).format('a', 'b', T=kind)})\n"
        for macro, kind in (("COMBINE", _with_lanes(name, lanes)), ("COMBINE_LANES", name))
    )


def curve_macro(curve: Expression, lanes: int) -> str:
    """Defines CURVE, which returns a function of the vector `variable`. Its numbers are fixed."""
    terms, leaves = flattened(curve)
    literals = [
        _literal(np.frombuffer(leaf, term.dtype)[0]) if term.operation == "scalar" else ""
        for term, leaf in zip(terms, leaves)
    ]
    lines, value = _statements(terms, lanes, literals)
    return "#define CURVE " + " \\\n    ".join([*lines, f"return {value};"]) + "\n"


def _literal(number: Any) -> str:
    limited = min(max(float(number), -_LARGEST_LITERAL), _LARGEST_LITERAL)
    return repr(limited) + ("" if number.dtype == np.float64 else "f")


def _with_lanes(name: str, lanes: int) -> str:
    return name if lanes == 1 else f"{name}{lanes}"


def _code(operation: str, dtype: np.dtype[Any]) -> str:
    rule = OPERATIONS[operation]
    return rule.integer_code if rule.integer_code and dtype.kind != "f" else rule.code


def _statements(terms: Terms, lanes: int, names: Sequence[str]) -> tuple[list[str], str]:
    """Declares a constant for each term. Also returns the last one, as it is to be stored.

    In vectors, a truth value is what OpenCL's comparisons give: 0 or -1, in a signed integer as
    wide as the numbers compared. So conditions on numbers of one width need no conversion.
    """
    lines: list[str] = []
    types: list[str] = []

    def mask(dtype: np.dtype[Any]) -> str:
        return "uchar" if lanes == 1 else f"{_INTEGERS[dtype.itemsize]}{lanes}"

    def converted(number: int, wanted: str) -> str:
        if lanes == 1:
            return f"({wanted})t{number}"
        if terms[number].dtype != BOOL:
            return f"convert_{wanted}(t{number})"
        # Oclgrind gets the plain negation of a comparison wrong.
        return f"convert_{wanted}(convert_uchar{lanes}(t{number}) & (uchar{lanes})1)"

    for (operation, dtype, inputs), name in zip(terms, names):
        element = c_type(dtype)
        kind = stored = _with_lanes(element, lanes)
        if operation in OPERATIONS:
            numbers = [n for n in inputs if terms[n].dtype != BOOL]
            truth = mask(terms[numbers[0]].dtype) if numbers else types[inputs[0]]
            given = [
                f"t{n}" if n in numbers or types[n] == truth else f"convert_{truth}(t{n})"
                for n in inputs
            ]
            code = _code(operation, terms[inputs[-1]].dtype).format(*given, T=types[inputs[-1]])
            kind = truth if dtype == BOOL else kind
        elif operation.startswith(CALL):
            code = f"{operation.removeprefix(CALL)}({', '.join(f't{n}' for n in inputs)})"
        elif operation == "cast" and HALF in (dtype, terms[inputs[0]].dtype):
            code = f"{'to_half' if dtype == HALF else 'from_half'}(t{inputs[0]})"
        elif operation == "cast" and dtype == BOOL:
            code, kind = f"t{inputs[0]} != ({types[inputs[0]]})0", mask(terms[inputs[0]].dtype)
        elif operation == "cast":
            code = converted(inputs[0], kind)
        else:
            if operation == "take":
                index = f"(int)t{inputs[0]}" + ".s0" * (lanes > 1)
                code = f"READ({element}, {name}, PICK({name}, {index}))"
            elif operation == "load":
                code = f"READ({element}, {name}, 0)"
            else:
                code = f"({kind})({name})" if operation == "scalar" else "variable"
            if dtype == BOOL:
                code, kind = f"{code} != ({stored})0", mask(dtype)
        lines.append(f"const {kind} t{len(lines)} = {code};")
        types.append(kind)
    last = len(terms) - 1
    return lines, converted(last, stored) if terms[last].dtype == BOOL else f"t{last}"
