"""Asks a driver which branches of `#if` it takes: only it knows its own macros."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator

from .directives import DIRECTIVE, makes_tokens, name_of, without_comments, without_splices

_PROBE_KERNEL = "clspan_branches"
_BRANCHES_IN_A_NAME = 100  # C promises macros 127 parameters
_OPENERS = ("if", "ifdef", "ifndef")
_BRANCHES = (*_OPENERS, "elif", "elifdef", "elifndef", "else")
_CONDITIONALS = (*_BRANCHES, "endif")
_KNOWN = (*_CONDITIONALS, "define", "undef", "line", "pragma", "error", "warning")
_MACRO_PRAGMA = re.compile(r"_macro\b|\bEXTENSION\b")


@functools.lru_cache(maxsize=64)
def probe(text: str, answer: str | None = None) -> str | None:
    """The text with added kernels, whose names say which branches were taken.

    It is None if there are no branches. Each condition keeps its line number, which hangs on the
    `#line` directives that are reached: those that `answer` reaches, or by default all.
    Raises ValueError if a condition's line number may matter, and cannot be told.
    """
    code = without_comments(text)
    is_obscure = makes_tokens(code)
    # Leaving out the code saves compiling it again, where it cannot change any macro.
    has_code = is_obscure or bool(re.search(r"\b(_+[Pp]ragma|__COUNTER__)\b", code))
    has_code |= any(name not in _KNOWN for _, name, _ in _directives(text, answer))
    has_lines = is_obscure or "__LINE__" in code
    parts: list[str] = []
    flags: list[str] = []
    nested: list[int] = []  # for each open `#if`, how many `#endif`s it now needs
    position, line = 0, 1

    def at(number: int) -> str:
        return f"\n#line {number}" if has_lines else ""

    for match, name, is_reached in _directives(text, answer):
        passed, directive = text[position : match.start()], match[0]
        parts.append(passed if has_code else _blank(passed))
        position, line = match.end(), line + passed.count("\n") + directive.count("\n")
        if name in _OPENERS:
            nested.append(1)
        elif name == "elif":  # a `#line` has no effect in the skipped branch before it
            condition = match["rest"]
            directive = f"#else{at(line - len(_blank(condition)))}\n#if {condition}"
            nested[-1] += 1
        elif name == "endif":
            directive = "\n".join(["#endif"] * nested.pop())
        elif (name == "line" or name.isdigit()) and is_reached and has_lines:
            given = name if name.isdigit() else without_comments(match["rest"]).split()[0]
            line = int(given) - 1
        elif name == "pragma" and not (
            has_code or _MACRO_PRAGMA.search(without_splices(directive))
        ):
            directive = _blank(directive)
        if name in _BRANCHES:
            flags.append(flag := f"CLSPAN_BRANCH_{len(flags)}")
            directive += f"\n#undef {flag}\n#define {flag} 1"
        if name in _CONDITIONALS and not text.startswith("\n#line ", position):
            directive += at(line + 1)
        parts.append(directive)
    if not flags:
        return None
    start = "".join(f"#define {flag} 0\n" for flag in flags) + "#line 1\n"
    return "".join([start, *parts, text[position:] if has_code else "", "\n\n", _kernels(flags)])


def _kernels(flags: list[str]) -> str:
    lines = [f"#undef {word}" for word in ("__kernel", "void")]
    for number, first in enumerate(range(0, len(flags), _BRANCHES_IN_A_NAME)):
        listed = ",".join(flags[first : first + _BRANCHES_IN_A_NAME])
        bits, paste = listed.lower(), f"CLSPAN_PASTE_{number}"
        lines += [
            f"#define {paste}({bits}) {_PROBE_KERNEL}_{number}_##{bits.replace(',', '##')}",
            f"#define CLSPAN_EXPAND_{number}({bits}) {paste}({bits})",
            f"__kernel void CLSPAN_EXPAND_{number}({listed})(void) {{}}\n",
        ]
    return "\n".join(lines)


def answer_in(kernel_names: Iterable[str]) -> str:
    """From a built probe: `b`, then a 1 for each branch taken and a 0 for each other."""
    found = (re.fullmatch(rf"{_PROBE_KERNEL}_(\d+)_([01]+)", name) for name in kernel_names)
    return "b" + "".join(bits for _, bits in sorted((int(m[1]), m[2]) for m in found if m))


@functools.lru_cache(maxsize=64)
def keep_taken(text: str, answer: str) -> str:
    """What a driver that gave the probe this answer compiles, with no conditionals left.

    Every line keeps its number.
    """
    kept: list[str] = []
    position = 0
    for match, name, is_reached in _directives(text, answer):
        if name in _CONDITIONALS:
            passed = text[position : match.start()]
            kept += passed if is_reached else _blank(passed), _blank(match[0])
            position = match.end()
    return "".join([*kept, text[position:]])


def _directives(text: str, answer: str | None) -> Iterator[tuple[re.Match[str], str, bool]]:
    """Each directive, its name, and whether the text just before it is compiled."""
    taken, is_reached = iter((answer or "")[1:]), [True]
    for match in DIRECTIVE.finditer(text):
        if name := name_of(match):
            yield match, name, is_reached[-1]
            if name in _CONDITIONALS and name not in _OPENERS:
                is_reached.pop()
            if name in _BRANCHES:
                is_reached.append(next(taken, "1") == "1")


def _blank(text: str) -> str:
    return "\n" * text.count("\n")
