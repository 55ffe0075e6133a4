"""Finds directives, comments and strings in OpenCL C, as a C preprocessor does."""

from __future__ import annotations

import re

_SPLICE = r"\\[ \t]*\n"
_SPLICES = rf"(?:{_SPLICE})*"  # they may fall inside any token
_COMMENT = rf"/{_SPLICES}\*(?:[^*]|\*(?!{_SPLICES}/))*(?:\*{_SPLICES}/|\Z)"
_LINE_COMMENT = rf"/{_SPLICES}/(?:{_SPLICE}|[^\n])*"
# A quote that is not closed takes the rest of its line.
_QUOTED = "|".join(rf"{q}(?:{_SPLICE}|\\{_SPLICES}[^\n]|[^{q}\\\n])*{q}?" for q in "\"'")
_SKIPPED = f"{_COMMENT}|{_LINE_COMMENT}|{_QUOTED}"
_HASH = rf"(?:#|%{_SPLICES}:)"
BLANK = rf"(?:[ \t\f\v]|{_SPLICE}|{_COMMENT})*"
# It also matches comments, strings and continued lines, with no `name`, to step over them.
DIRECTIVE = re.compile(
    rf"^{BLANK}{_HASH}{BLANK}(?P<name>\w(?:{_SPLICES}\w)*)"
    rf"(?P<rest>(?:{_SKIPPED}|{_SPLICE}|[^\n])*)|{_SKIPPED}|{_SPLICE}{BLANK}{_HASH}?",
    re.MULTILINE,
)
_TRIGRAPH = re.compile(r"\?\?[=/']")
_OPERATOR = re.compile(r"(?m)^[ \t\f\v]*(?:#|%:)[ \t\f\v]*define\b.*(?:#|%:)")


def name_of(directive: re.Match[str]) -> str:
    """Such as `ifdef`. Empty for the other things that `DIRECTIVE` matches."""
    return without_splices(directive["name"] or "")


def without_splices(text: str) -> str:
    return re.sub(_SPLICE, "", text)


def without_comments(text: str) -> str:
    """Also without strings and characters, and with continued lines joined."""
    return re.sub(_SKIPPED, " ", without_splices(text))


def makes_tokens(code: str) -> bool:
    """Whether a macro uses `##` or `#`, so that the text need not show every name that it uses."""
    return bool(_OPERATOR.search(code))


def has_trigraphs(text: str) -> bool:
    """Whether it has one that could start a directive, or end a comment or a string elsewhere.

    Compilers differ on whether they replace trigraphs.
    """
    return bool(_TRIGRAPH.search(text))
