"""Asks a driver which branches of `#if` it takes: only it knows its own macros."""

from __future__ import annotations

import functools

from ...plan.tasks import Source
from .source import DIRECTIVE

PROBE_KERNEL = "clspan_probe"
_OPENERS = ("if", "ifdef", "ifndef")
_BRANCHES = (*_OPENERS, "elif", "elifdef", "elifndef", "else")


@functools.lru_cache(maxsize=64)
def probe(source: Source) -> Source | None:
    """The source's directives alone, and a kernel whose parameter's name is the answer.

    The name is `b`, then a 1 for each branch taken and a 0 for each other. None if there are none.
    """
    lines: list[str] = []
    flags: list[str] = []
    for match in DIRECTIVE.finditer(source.text):
        name = match["name"]
        restores_macro = name == "pragma" and "_macro" in match["rest"]
        if name in (*_BRANCHES, "endif", "define", "undef") or restores_macro:
            lines.append(match[0])
        if name in _BRANCHES:
            flags.append(flag := f"CLSPAN_BRANCH_{len(flags)}")
            lines += f"#undef {flag}", f"#define {flag} 1"
    if not flags:
        return None
    bits = [flag.lower() for flag in flags]
    listed = ",".join(bits)
    lines = [
        *(f"#define {flag} 0" for flag in flags),
        *lines,
        *(f"#undef {word}" for word in ("__kernel", "void", "int")),
        f"#define CLSPAN_PASTE({listed}) b##{'##'.join(bits)}",
        f"#define CLSPAN_EXPAND({listed}) CLSPAN_PASTE({listed})",
        f"__kernel void {PROBE_KERNEL}(int CLSPAN_EXPAND({','.join(flags)})) {{}}\n",
    ]
    return Source("\n".join(lines), source.options)


def keep_taken(text: str, answer: str) -> str:
    """What a driver that gave the probe this answer compiles, with no conditionals left.

    Every line keeps its number.
    """
    taken, is_live = iter(answer[1:]), [True]
    kept: list[str] = []
    position = 0
    for match in DIRECTIVE.finditer(text):
        name = match["name"]
        if name in _BRANCHES or name == "endif":
            passed = text[position : match.start()]
            kept += (
                passed if is_live[-1] else "\n" * passed.count("\n"),
                "\n" * match[0].count("\n"),
            )
            position = match.end()
            if name not in _OPENERS:
                is_live.pop()
            if name != "endif":
                is_live.append(next(taken) == "1")
    return "".join([*kept, text[position:]])
