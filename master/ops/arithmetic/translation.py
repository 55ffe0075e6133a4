"""Turns an expression in OpenCL C into an `Expression`. clang parses it, and gives the types."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from ...analysis.frontend import parser
from ...analysis.frontend.libclang import place_of
from ...analysis.frontend.syntax import AS_TYPE, CAST, AstNode
from ...analysis.frontend.tree import Tree
from ..tensor.codegen import c_type
from ..tensor.expressions import BOOL, CALL, HALF, Expression, applied, cast, scalar
from ..tensor.operations import OPERATIONS
from ..user.survey import LOCK

MOST_CHARACTERS, DEEPEST = 4000, 128
_SINGLE = np.dtype(np.float32)
_OPERATORS = {
    **{"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "%": "fmod"},
    **{"&": "and", "|": "or", "^": "xor", "<<": "left_shift", ">>": "right_shift"},
    **{"<": "less", "<=": "less_equal", "==": "equal", "!=": "not_equal"},
}
_MIRRORED, _LOGICAL = {">": "<", ">=": "<="}, {"&&": "and", "||": "or"}
_MIXING, _NUMBERS = "clspan_", "char uchar short ushort int uint long ulong float double"
_RENAMED = {"pow": "power", "min": "minimum", "max": "maximum"}
# OPERATIONS has these names too, but gives other results than OpenCL does.
_UNLIKE = "remainder", "sign", "divide"
# Their answers would depend on how the work is cut up.
_OF_WORK_ITEMS = re.compile(r"get_|\w*group_")
_GIVES_TRUTH = re.compile(r"is\w+|signbit")


@functools.lru_cache(256)
def translate(
    text: str, operands: tuple[tuple[str, Expression], ...], real: np.dtype[Any]
) -> Expression:
    """Takes each name's value. A floating-point literal with no suffix has the type `real`."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"an expression has at most {MOST_CHARACTERS} characters, not {len(text)}")
    if found := re.search(r"[#;{}\0]|%:|<%|%>|\?\?", text):
        raise ValueError(f"evaluate() takes one expression, which cannot hold {found[0]!r}")
    if "//" in text:
        raise ValueError("// starts a comment in OpenCL C; write a / b, or floor(a / b) for floats")
    values = {name: cast(x, _SINGLE) if x.dtype == HALF else x for name, x in operands}
    if odd := [name for name in values if not name.isidentifier()]:
        raise ValueError(f"{odd[0]!r} cannot be an operand's name")
    declared = (f"const {_c_name(value.dtype)} {name},\n" for name, value in values.items())
    source = _mixing(re.findall(r"\b(min|max|clamp)\s*\(", text), values)
    source += f"#line 1\nvoid clspan_f(\n{''.join(declared)}int clspan_end) {{ (\n{text}\n); }}"
    with LOCK:
        unit = parser.parse(source, ["-cl-single-precision-constant"] * (real == _SINGLE))
        for problem in unit.diagnostics:
            if problem.severity >= problem.Error:
                raise ValueError(_explained(problem, text, list(values)))
        *_, function = unit.cursor.get_children()
        root = Tree(unit, 64, (), {}).definition(function)
        assert root
        (whole,) = root.operands[-1].operands
        whole = whole.operands[0] if whole.kind == CAST else whole
        if whole.kind != "PAREN_EXPR":
            raise ValueError("evaluate() takes one expression, whose brackets must match")
        return _Translator(values).value(whole, 0)


def _mixing(names: Iterable[str], taken: Container[str]) -> str:
    """Lets min, max and clamp mix types as `+` does. In OpenCL C, `max(x, 0)` is ambiguous."""
    lines = []
    for name in (each for each in sorted(set(names)) if each not in taken):
        lines.append(f"#define {name} {_MIXING}{name}\n")
        for types in itertools.product(_NUMBERS.split(), repeat=3 if name == "clamp" else 2):
            result = " + ".join(f"({each})0" for each in dict.fromkeys(types))
            head = f"__attribute__((overloadable)) __typeof__({result})"
            lines.append(f"{head} {name}({', '.join(types)});\n")
    return "".join(lines)


def _c_name(dtype: np.dtype[Any]) -> str:
    return "bool" if dtype == BOOL else c_type(dtype)


def _explained(problem: Any, text: str, names: list[str]) -> str:
    line = int(place_of(problem.location).rpartition(":")[2])
    if 0 <= (number := line - 2) < len(names):
        return f"{names[number]} cannot be an operand's name, since OpenCL C reserves it"
    hint = ""
    if "undeclared identifier" in problem.spelling:
        hint = f"; the operands given are: {', '.join(names) or 'none'}"
    elif "'abs'" in problem.spelling:
        hint = "; for floats, OpenCL C has fabs"
    elif "ambiguous" in problem.spelling:
        hint = "; cast its arguments to one type, as in (float)n"
    elif "**" in text:
        hint = "; OpenCL C has pow(a, b) for a ** b"
    return f"cannot evaluate {text!r:.200}: {problem.spelling}{hint}"


class _Translator:
    """Where C gives the `int` 0 or 1, this gives a boolean, until arithmetic needs a number."""

    def __init__(self, operands: dict[str, Expression]) -> None:
        self._operands = operands

    def value(self, node: AstNode, depth: int) -> Expression:
        if depth > DEEPEST:
            raise ValueError(f"an expression nests at most {DEEPEST} deep; evaluate it in parts")
        dtype, kind = _dtype(node), node.kind
        if kind == "DECL_REF_EXPR" and node.name in self._operands:
            return self._operands[node.name]
        if node.is_literal and node.constant is not None:
            return scalar(node.constant, dtype)
        if kind == "CALL_EXPR":
            return self._call(node, depth)
        given = [self.value(x, depth + 1) for x in node.operands if x.kind != "TYPE_REF"]
        if kind == "PAREN_EXPR" or (kind == CAST and given[0].dtype == BOOL and dtype.kind != "f"):
            return given[0]
        if kind in (CAST, "CSTYLE_CAST_EXPR"):
            return _converted(given[0], dtype)
        if kind == AS_TYPE:
            bits = _converted(given[0], _dtype(node.operands[0]))
            return Expression(f"{CALL}as_{c_type(dtype)}", dtype, (bits,))
        if kind == "CONDITIONAL_OPERATOR" and len(given) == 3:
            return applied("where", cast(given[0], BOOL), *(cast(x, dtype) for x in given[1:]))
        if kind == "UNARY_OPERATOR" and node.op in ("+", "-", "~", "!"):
            return _unary(node.op, given[0], dtype)
        if kind == "BINARY_OPERATOR" and node.op in (*_OPERATORS, *_MIRRORED, *_LOGICAL):
            return _binary(node.op, given, _dtype(node.operands[0]))
        raise ValueError(f"evaluate() cannot take {node.op or node.name or 'this expression'!r}")

    def _call(self, node: AstNode, depth: int) -> Expression:
        name, dtype = node.name, _dtype(node)
        if _OF_WORK_ITEMS.match(name) or name == "clspan_f":
            raise ValueError(f"evaluate() cannot call {name}; write a kernel with cluster.program")
        given = [
            _converted(self.value(each, depth + 1), _dtype(each)) for each in node.operands[1:]
        ]
        if name.startswith(_MIXING):
            name, given = name.removeprefix(_MIXING), [_converted(each, dtype) for each in given]
        if name in ("pow", "pown") and given[1].number == 2:
            return applied("multiply", given[0], given[0])
        plain = re.sub(r"^(native|half)_", "", name)  # which may be as exact as a driver likes
        rule = OPERATIONS.get(plain := _RENAMED.get(plain, plain))
        is_alike = all(each.dtype == dtype for each in given)
        if rule and is_alike and dtype.kind in rule.kinds and plain not in _UNLIKE:
            return applied(plain, *given)
        result = Expression(CALL + name, dtype, tuple(given))
        return cast(result, BOOL) if _GIVES_TRUTH.fullmatch(name) else result


def _dtype(node: AstNode) -> np.dtype[Any]:
    kind = node.type.kind
    if kind not in ("bool", "integer", "float"):
        raise ValueError(f"evaluate() works on single numbers, not on {node.type.name or 'this'}")
    letter = "f" if kind == "float" else "i" if node.type.is_signed else "u"
    return BOOL if kind == "bool" else np.dtype(f"{letter}{node.type.size}")


def _converted(value: Expression, dtype: np.dtype[Any]) -> Expression:
    is_literal = value.operation == "scalar" and isinstance(value.leaf, bytes)
    return scalar(value.number, dtype) if is_literal else cast(value, dtype)


def _unary(symbol: str, value: Expression, dtype: np.dtype[Any]) -> Expression:
    if symbol == "!":
        return applied("xor", cast(value, BOOL), scalar(True, BOOL))
    value = cast(value, dtype)
    return value if symbol == "+" else applied("negative" if symbol == "-" else "invert", value)


def _binary(symbol: str, given: list[Expression], dtype: np.dtype[Any]) -> Expression:
    """`dtype` is what C converts the operands to."""
    if symbol in _MIRRORED:
        symbol, given = _MIRRORED[symbol], given[::-1]
    if symbol in _LOGICAL or (symbol in "&|^" and all(each.dtype == BOOL for each in given)):
        dtype = BOOL
    name = _LOGICAL.get(symbol) or _OPERATORS[symbol]
    return applied(name, *(_converted(each, dtype) for each in given))
