"""Asks a driver which branches of `#if` it takes: only it knows its own macros."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator

from .directives import DIRECTIVE, name_of, vocabulary, without_comments, without_splices

_PROBE_KERNEL = "clspan_branches"
_BRANCHES_IN_A_NAME = 100  # C promises macros 127 parameters
_OPENERS = ("if", "ifdef", "ifndef")
_BRANCHES = (*_OPENERS, "elif", "elifdef", "elifndef", "else")
_CONDITIONALS = (*_BRANCHES, "endif")
_KNOWN = (*_CONDITIONALS, "define", "undef", "line", "pragma")
_MACRO_PRAGMA = re.compile(r"_macro\b|\bEXTENSION\b")


@functools.lru_cache(maxsize=64)
def probe(text: str, answer: str | None = None) -> str | None:
    """Adds kernels to the text, whose names say which branches were taken.

        #ifdef A              #ifdef A
        int a;        gives   #define CLSPAN_BRANCH_0 1
        #endif                #endif
                              kernel void clspan_branches_0_1(void) {}    (or _0, if A is not set)

    Returns None if there are no branches. Each condition keeps its line number, which hangs on the
    `#line` directives that are reached: those that `answer` reaches, or by default all.
    Raises ValueError if the conditions cannot be asked apart from the rest.
    """
    words = vocabulary(text)
    if words.may_be_in_condition("__COUNTER__"):
        raise ValueError("the code would count otherwise without its conditions")
    # Leaving out the code saves compiling it again, where it cannot change any macro.
    has_code = "_Pragma" in words or "__pragma" in words
    has_code |= any(name not in _KNOWN for _, name, _ in _directives(text, answer))
    has_lines = words.may_be_in_condition("__LINE__")
    parts: list[str] = []
    marker, position, line = _Marker(has_lines), 0, 1
    for match, name, is_reached in _directives(text, answer):
        passed, directive = text[position : match.start()], match[0]
        position, line = match.end(), line + passed.count("\n") + directive.count("\n")
        if name in _CONDITIONALS:
            directive = marker.marked(match, line)
        elif (name == "line" or name.isdigit()) and is_reached and has_lines:
            line = int(name if name.isdigit() else without_comments(match["rest"]).split()[0]) - 1
        elif name == "line" and not (has_lines or has_code):
            directive = ""
        elif name == "pragma" and not has_code:
            is_needed = _MACRO_PRAGMA.search(without_splices(directive))
            directive = directive if is_needed else _blank(directive)
        parts += passed if has_code else _blank(passed), directive
    if not marker.flags:
        return None
    start = "".join(f"#define {flag} 0\n" for flag in marker.flags) + "#line 1\n"
    end = text[position:] if has_code else ""
    question = "".join([start, *parts, end, "\n\n", _kernels(marker.flags)])
    # Programs that differ only in their code then ask the same, which a device answers once.
    return question if has_lines or has_code else re.sub(r"\n{3,}", "\n\n", question)


class _Marker:
    """Rewrites conditional directives, in order, so that each branch sets a flag of its own."""

    def __init__(self, keeps_lines: bool) -> None:
        self.flags: list[str] = []
        self._keeps_lines = keeps_lines
        self._nested: list[int] = []  # for each open `#if`, how many `#endif`s it now needs

    def marked(self, match: re.Match[str], last_line: int) -> str:
        name, directive = name_of(match), match[0]
        if name in _OPENERS:
            self._nested.append(1)
        elif name == "elif":  # a `#line` would have no effect in a skipped branch before it
            condition = match["rest"]
            directive = f"#else{self._at(last_line - len(_blank(condition)))}\n#if {condition}"
            self._nested[-1] += 1
        if name == "endif":
            directive = "\n".join(["#endif"] * self._nested.pop())
        else:
            self.flags.append(flag := f"CLSPAN_BRANCH_{len(self.flags)}")
            directive += f"\n#undef {flag}\n#define {flag} 1"
        is_numbered = match.string.startswith("\n#line ", match.end())
        return directive if is_numbered else directive + self._at(last_line + 1)

    def _at(self, line: int) -> str:
        return f"\n#line {line}" if self._keeps_lines else ""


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
    """Reads a built probe's answer: a 1 for each branch taken, and a 0 for each other."""
    found = (re.fullmatch(rf"{_PROBE_KERNEL}_(\d+)_([01]+)", name) for name in kernel_names)
    return "".join(bits for _, bits in sorted((int(m[1]), m[2]) for m in found if m))


@functools.lru_cache(maxsize=64)
def keep_taken(text: str, answer: str) -> str:
    """Removes the conditionals, and the branches that a driver with this answer does not take.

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
    """Yields each directive, its name, and whether the text just before it is compiled."""
    taken, is_reached = iter(answer or ""), [True]
    for match in DIRECTIVE.finditer(text):
        if name := name_of(match):
            is_closing = name in _CONDITIONALS and name not in _OPENERS
            if is_closing and len(is_reached) == 1:
                raise ValueError(f"#{name} has no #if")
            yield match, name, is_reached[-1]
            if is_closing:
                is_reached.pop()
            if name in _BRANCHES:
                is_reached.append(next(taken, "1") == "1")


def _blank(text: str) -> str:
    return "\n" * text.count("\n")
