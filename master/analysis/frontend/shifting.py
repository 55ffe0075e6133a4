"""Rewrites kernels so that a pointer may be given a block that starts inside its array.

    kernel void f(global T *p) {
becomes
    kernel void f(global T *clspan_p, uint clspan_origin_p) { global T *p = clspan_p - origin;

Lines keep their numbers.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ...plan.tasks import ALIGNMENT
from .directives import without_comments

# Pragmas on floating point must stay first in their block.
_OPENING = re.compile(
    rb"\{(?P<pragma>(?:\s|//.*\n|/\*(?:[^*]|\*(?!/))*\*/)*#\s*pragma\s+(?:OPENCL|STDC|clang\s+fp)\b.*\n)*"
)

# They come before the program, whose macros may give `char` or `int` other meanings.
_TYPES = """typedef __global char *clspan_global; typedef __constant char *clspan_constant;
typedef unsigned int clspan_uint; typedef size_t clspan_size;
"""

Edit = tuple[int, int, str]  # start, stop, and what replaces that


def shifted(text: str, kernels: Mapping[str, tuple[Any, list[str]]]) -> tuple[str, set[str]]:
    """Rewrites the `kernels`, each given as its definition and its parameters' spaces.

    Returns the new text, and the kernels that could be rewritten. All are done at once, so that
    a program needs only one more build.
    """
    encoded, code = text.encode(), without_comments(text)
    edits = {
        name: found
        for name, (function, spaces) in kernels.items()
        # A call or a prototype would still have the old parameters.
        if len(re.findall(rf"\b{re.escape(name)}\s*\(", code)) == 1
        and (found := _edits(encoded, function, spaces))
    }
    for start, stop, new in sorted((e for each in edits.values() for e in each), reverse=True):
        encoded = encoded[:start] + new.encode() + encoded[stop:]
    return _TYPES + encoded.decode(), set(edits)


def _edits(text: bytes, function: Any, spaces: list[str]) -> list[Edit] | None:
    """Lists the edits to one kernel. Returns None if a macro writes a part that must change."""
    edits: list[Edit] = []
    declarations = ""
    for parameter, space in zip(function.get_arguments(), spaces):
        if space in ("global", "constant"):
            name, start, end = parameter.spelling, parameter.location.offset, parameter.extent.end
            stop = start + len(name.encode())
            if not (name and re.compile(re.escape(name.encode()) + rb"\b").match(text, start)):
                return None
            given, origin = f"clspan_{name}", f"clspan_origin_{name}"
            edits.append((start, stop, given))
            edits.append((end.offset, end.offset, f", clspan_uint {origin}"))
            declarations += (
                f" __typeof__({given}) {name} = (__typeof__({given}))"
                f"((clspan_{space}){given} - (clspan_size){origin} * {ALIGNMENT});"
            )
    *_, body = function.get_children()
    brace = body.extent.start.offset
    if not (opening := _OPENING.match(text, brace)):
        return None
    if opening["pragma"] and text[opening.end() :].lstrip(b" \t").startswith(b"#"):
        if b"__LINE__" in text:
            return None
        declarations += "\n"  # a directive must start its line
    return [*edits, (opening.end(), opening.end(), declarations)]
