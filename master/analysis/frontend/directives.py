"""Finds directives, comments and strings in OpenCL C, as a C preprocessor does."""

from __future__ import annotations

import functools
import re

_SPLICE = r"\\[ \t]*\n"
_SPLICES = rf"(?:{_SPLICE})*"  # they may fall inside any token
_COMMENT = rf"/{_SPLICES}\*(?:[^*]|\*(?!{_SPLICES}/))*(?:\*{_SPLICES}/|\Z)"
_LINE_COMMENT = rf"/{_SPLICES}/(?:{_SPLICE}|[^\n])*"
# A quote that is not closed takes the rest of its line.
_QUOTED = "|".join(rf"{q}(?:{_SPLICE}|\\{_SPLICES}[^\n]|[^{q}\\\n])*{q}?" for q in "\"'")
_HASH = rf"(?:#|%{_SPLICES}:)"
_SKIPPED = f"{_COMMENT}|{_LINE_COMMENT}|{_QUOTED}"
# Where such a directive is reached, its text is not made into tokens, so `/*` starts no comment.
_MESSAGE = rf"^[ \t]*{_HASH}[ \t]*(?:warning|error)\b(?:{_SPLICE}|[^\n])*"
BLANK = rf"(?:[ \t\f\v]|{_SPLICE}|{_COMMENT})*"
# To step over them, it also matches comments, strings, messages and splices, with no `name`.
DIRECTIVE = re.compile(
    rf"{_MESSAGE}|^{BLANK}{_HASH}{BLANK}(?P<name>\w(?:{_SPLICES}\w)*)"
    rf"(?P<rest>(?:{_SKIPPED}|{_SPLICE}|[^\n])*)|{_SKIPPED}|{_SPLICE}{BLANK}{_HASH}?",
    re.MULTILINE,
)
# A comment, a string, a splice, a word or number, `->`, or any other character but a blank.
TOKEN = re.compile(rf"{_SKIPPED}|{_SPLICE}|\w+|->|[^ \t\n\f\v]", re.ASCII)
_DEFINITION = re.compile(r"(?m)^[ \t\f\v]*(?:#|%:)[ \t\f\v]*define[ \t]+(\w+)(.*)")
_CONDITION = re.compile(r"(?m)^[ \t\f\v]*(?:#|%:)[ \t\f\v]*(?:el)?if\b(.*)")
_PASTE = re.compile("##|%:%:")


def name_of(directive: re.Match[str]) -> str:
    """Gives a directive's name, such as `ifdef`, or "" for `DIRECTIVE`'s other matches."""
    return without_splices(directive["name"] or "")


def without_splices(text: str) -> str:
    return re.sub(_SPLICE, "", text)


def without_comments(text: str) -> str:
    """Removes comments, strings and characters, and joins continued lines."""
    return re.sub(f"(?m){_MESSAGE}|{_SKIPPED}", " ", without_splices(text))


def is_ambiguous(text: str) -> bool:
    """Whether the master cannot be sure where directives, comments and strings start and end.

    Compilers differ on whether they replace trigraphs. A `/*` in a message starts a comment only
    in a branch that is skipped.
    """
    if re.search(r"\?\?/[ \t]*[\n\"'\\]", text):
        return True
    if re.search(r"\?\?[=/']", text) and re.search(r"\?\?", without_comments(text)):
        return True
    messages = (match[0] for match in re.finditer(f"(?m){_MESSAGE}", text))
    return any(each.rfind("/*") > each.rfind("*/") for each in messages)


class Vocabulary:
    """The names that a text may use: those that it spells, and those that `##` can make of them."""

    def __init__(self, text: str) -> None:
        self.code = without_comments(text)
        self.words = frozenset(re.findall(r"\w+", self.code, re.ASCII))
        self._definitions: list[tuple[str, str]] = _DEFINITION.findall(self.code)
        bodies = [body for _, body in self._definitions]
        self.pastes = any(map(_PASTE.search, bodies))
        self.quotes = any(re.search("#|%:", _PASTE.sub("", body)) for body in bodies)

    def __contains__(self, name: str) -> bool:
        if name in self.words or not self.pastes:
            return name in self.words
        ends = {0}  # of the name's beginnings that words can spell
        for start in range(len(name)):
            if start in ends:
                stops = range(start + 1, len(name) + 1)
                ends.update(stop for stop in stops if name[start:stop] in self.words)
        return len(name) in ends

    @functools.cached_property
    def redefined(self) -> frozenset[str]:
        """The names that it defines or undefines as macros."""
        return frozenset(re.findall(r"(?:#|%:)[ \t\f\v]*(?:define|undef)\s+(\w+)", self.code))

    def may_be_in_condition(self, name: str) -> bool:
        """Whether an `#if` may expand that name, by way of any macros."""
        if name not in self:
            return False
        bodies: dict[str, str] = {}
        for macro, body in self._definitions:
            bodies[macro] = f"{bodies.get(macro, '')} {body}"
        pending = _CONDITION.findall(self.code)
        while pending:
            words = re.findall(r"\w+", text := pending.pop())
            if name in words or _PASTE.search(text):
                return True
            pending += (bodies.pop(word) for word in words if word in bodies)
        return False


vocabulary = functools.lru_cache(maxsize=64)(Vocabulary)
